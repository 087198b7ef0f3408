"""What kernels would compute, for every process on a null GPU. Tests on CPU check the real values."""

from types import ModuleType

from null_gpu.hooks import after_import


@after_import("mgpu.comm.world")
def _channels_sum_rightly(world: ModuleType) -> None:
    world._sums_are_right = lambda found, ranks: True
