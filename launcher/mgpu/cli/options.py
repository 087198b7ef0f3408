"""The options that `launch` and `plan` share, turned into a recipe and devices."""

from dataclasses import dataclass

from mgpu.cluster import devices
from mgpu.errors import InputError, near_miss
from mgpu.job import Device
from mgpu.plan.hardware import Hardware, nearest_instance
from mgpu.recipe.load import Recipe, find, load
from mgpu.units import parse_size


def layout_overrides(text: str) -> list[str]:
    known, pins = ["data", "stages", "vocab", "microbatches"], {}
    for entry in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, entry.partition("="))
        if key not in known:
            raise InputError(f"--layout has no key {key}. {near_miss(key, known)}")
        if key in pins or not value.isdecimal() or int(value) < 1:
            raise InputError(f"--layout needs {key} once, as a whole number from 1: for example {key}=2.")
        pins[key] = int(value)
    return [f"parallel.{key}={value}" for key, value in pins.items()]


@dataclass(frozen=True)
class Options:
    recipe: str
    gpus: int | None
    cpus: int | None
    memory: str | None
    layout: str | None
    overrides: tuple[str, ...]

    def __post_init__(self) -> None:
        if self.gpus and self.cpus:
            raise InputError("--gpus and --cpus exclude each other. Give one of them.")

    @property
    def cap(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)

    def load(self) -> Recipe:
        return load(find(self.recipe), [*self.overrides, *layout_overrides(self.layout or "")])

    def devices(self) -> tuple[list[Device], Hardware, str]:
        """The devices at hand: for the ranks, for the planner, and in words."""
        gpus = [] if self.cpus else devices.take_gpus(self.gpus or len(devices.visible_gpus()))
        if gpus:
            found = devices.gpu_devices(gpus, self.cap)
            bfloat16 = all(gpu.capability >= 8 for gpu in gpus)
            hardware = Hardware(
                len(gpus), found[0].memory, bfloat16, nearest_instance(gpus[0].name, bfloat16)
            )
            return found, hardware, f"{len(gpus)} x {' / '.join(dict.fromkeys(gpu.name for gpu in gpus))}"
        found, cores = devices.cpu_devices(self.cpus or 1, self.cap), tuple(devices.cores())
        hardware = Hardware(len(found), found[0].memory, devices.cpu_has_bfloat16(), cores=cores)
        words = f"{_counted(len(found), 'CPU rank')} on {_counted(len(cores), 'core')}"
        return found, hardware, words if self.cpus else f"no GPU found, so {words}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
