"""The devices that a plan is for, and the table of GPU machines."""

import functools
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ValidationError

from mgpu.errors import InputError, near_miss
from mgpu.limits import total_memory
from mgpu.plan.gpu_memory import GpuMemory, cuda_reserve
from mgpu.plan.problem import Problem
from mgpu.plan.profile import Rates
from mgpu.recipe.load import parse_yaml
from mgpu.recipe.settings import Count, Positive, Precision, Settings
from mgpu.units import parse_size

Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]

# What a GPU's published peaks shrink to is assumed. A launch is fitted to replays on an H100, and the host's
# time for a step, a call and a transfer to TensorFlow's GPU runtime (docs/gpu.md).
_ATTAINED = 0.6
_LAUNCH_SECONDS = 2e-6
_STEP_SECONDS, _CALL_SECONDS, _TRANSFER_SECONDS = 6e-4, 1.5e-5, 1.5e-4
_OPERATIONS_PER_LAUNCH = 10
_OFFLOADABLE = 1 / 3


class Instance(Settings):
    """A kind of GPU machine, by its published figures."""

    gpus: Count
    gpu: str
    capability: Positive = 8.0
    """CUDA's compute capability, which decides how much memory is left to CUDA and NCCL."""
    memory: Size
    usable: Size | None = None
    """What TensorFlow can allocate, where that is known."""
    host_memory: Size | None = None
    """That of the whole machine. Without it, the planner offloads nothing."""
    tflops: tuple[Positive, Positive | None, Positive | None]
    memory_gbps: Positive
    link_gbps: Positive
    note: str = ""

    def rates(self, precision: Precision) -> Rates:
        peaks = dict(zip(("float32", "float16", "bfloat16"), self.tflops, strict=True))
        byte, itemsize = 1e-9 / (_ATTAINED * self.memory_gbps), 4 if precision == "float32" else 2
        return Rates(
            step=_STEP_SECONDS,
            calls=_CALL_SECONDS,
            operations=_LAUNCH_SECONDS / _OPERATIONS_PER_LAUNCH,
            kernels=2 * _LAUNCH_SECONDS,
            flops=1e-12 / (_ATTAINED * (peaks[precision] or self.tflops[0])),
            matrix_elements=byte * itemsize,
            kernel_elements=byte * itemsize,
            bytes=byte / 2,
            transfers=_TRANSFER_SECONDS,
            transfer_bytes=1e-9 / (_ATTAINED * self.link_gbps),
        )


@dataclass(frozen=True)
class Hardware:
    """What the planner knows of the devices: their number, memory, speed and hosts."""

    count: int
    memory: int
    """The limit of each device's allocator. On GPUs, a plan has one of its own, from `gpu_memory`."""
    bfloat16: bool
    """Whether the devices have instructions for bfloat16."""
    gpu: Instance | None = None
    """Where its speed is extrapolated from. None for this machine's processor, which is timed."""
    cores: tuple[int, ...] = ()
    """The cores that CPU ranks share."""
    hosts: tuple[int, ...] = ()
    """The devices on each host, if there are several."""
    network_gbps: float = 0
    """GB/s from one host to the others."""
    float16: bool = False
    """Whether the devices are faster in float16 than in float32."""
    gpu_memory: GpuMemory | None = None
    host_memory: int = field(default_factory=total_memory)
    """That of each host. Other hosts are taken to have as much as this one."""

    @property
    def offloadable(self) -> float:
        """The bytes of its host's memory that a device may offload to. The rest is for the processes
        themselves, for checkpoints on their way to the disk, and for a script's own copy."""
        return _OFFLOADABLE * self.host_memory / max(self.hosts, default=self.count)

    @property
    def cores_a_rank(self) -> int:
        return max(len(self.cores) // self.count, 1)

    def problem(self, timed: Rates | None, **workload: Any) -> Problem:
        """Planning a workload on these devices. A processor's rates are `timed`, and a GPU's extrapolated."""
        rates = self.gpu.rates(workload["precision"]) if self.gpu else timed
        assert rates is not None
        cores = None if self.gpu else len(self.cores)
        workload.update(hosts=self.hosts, network_gbps=self.network_gbps, host_memory=self.offloadable)
        return Problem(rates=rates, devices=self.count, memory=self.memory, cores=cores, **workload)

    def with_gpu_memory(self, gpu_memory: GpuMemory) -> Self:
        return replace(self, gpu_memory=gpu_memory, memory=gpu_memory.unplanned_limit(self.count))

    def with_fixed_limit(self) -> Self:
        """For a script, whose ranks get their allocator's limit before there is a plan."""
        return self.with_gpu_memory(replace(self.gpu_memory, cap=self.memory)) if self.gpu_memory else self

    def with_larger_reserve(self) -> Self:
        """Leaves NCCL more, after it ran out of memory."""
        assert self.gpu_memory is not None
        return self.with_gpu_memory(self.gpu_memory.with_larger_reserve())

    def fastest_precision(self, float16_is_sound: bool) -> Precision:
        if self.bfloat16:
            return "bfloat16"
        return "float16" if self.float16 and float16_is_sound else "float32"


@functools.cache
def instances() -> dict[str, Instance]:
    path = Path(__file__).with_name("instances.yaml")
    return {name: Instance(**entry) for name, entry in parse_yaml(path.read_bytes(), path).items()}


def find_instance(name: str) -> Instance:
    """An instance from the table, or from the user's file of that name."""
    if Path(name).is_file():
        try:
            return Instance.model_validate(parse_yaml(Path(name).read_bytes(), name))
        except ValidationError as error:
            mistakes = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise InputError(f"{name} does not describe an instance. {'; '.join(mistakes)}.") from None
    if name not in instances():
        raise InputError(f"Unknown instance {name}. {near_miss(name, instances())} Or give a YAML file.")
    return instances()[name]


def of_instance(instance: Instance) -> Hardware:
    free = instance.usable + cuda_reserve(instance.capability) if instance.usable else instance.memory
    _, float16, bfloat16 = (peak is not None for peak in instance.tflops)
    hardware = Hardware(
        instance.gpus, free, bfloat16, instance, float16=float16, host_memory=instance.host_memory or 0
    )
    return hardware.with_gpu_memory(GpuMemory.of(free, instance.capability))


def nearest_instance(gpu_name: str, capability: float) -> Instance:
    """The table's machine with that GPU, else one of the nearest generation."""
    words = re.split(r"\W+", gpu_name)
    table = [instance for instance in instances().values() if not instance.note]
    named = [instance for instance in table if instance.gpu in words]
    return min(reversed(named or table), key=lambda instance: abs(instance.capability - capability))
