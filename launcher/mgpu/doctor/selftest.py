"""The program of the ranks of `mgpu doctor`: sets up a device, and reports on every kind of transfer."""

import gc
import json
import os
import sys
import traceback

from mgpu.cluster.mpi import own_rank
from mgpu.errors import MgpuError
from mgpu.units import MIB
from mgpu.worker.device_setup import set_up_device
from mgpu.worker.job import Device


def main(transport: str, devices: str) -> None:
    """Prints a line of JSON for each result, and for a failure."""
    gc.disable()
    rank, status = own_rank(), 0
    try:
        device = Device(**json.loads(devices)[rank])
        set_up_device(device)

        from mgpu.comm.measure import measure
        from mgpu.comm.world import World

        world = World(transport)
        for result in measure(world, (256 if device.gpu else 32) * MIB):
            if rank == 0:
                print(json.dumps(result._asdict()), flush=True)
        world.close()
    except Exception as error:
        traceback.print_exc()
        cause = error if isinstance(error, MgpuError) else f"Rank {rank} failed with {error!r}"
        print(json.dumps({"failure": str(cause)}), flush=True)
        status = 1
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
