"""What the PyTorch peers share: two ranks under mpirun, with a core each, and their rule for timing."""

import os
import statistics

import torch


def join() -> None:
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:23453", rank=rank, world_size=2)


def finish(tokens: int, seconds: list[float]) -> None:
    """Prints tokens/s, from the median of the steps after the first two."""
    if torch.distributed.get_rank() == 0:
        print(tokens / statistics.median(seconds[2:]))
    torch.distributed.destroy_process_group()
