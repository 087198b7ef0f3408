"""Decoding's stop, for processes on a null GPU, where no hypothesis is ever seen to end."""

from null_gpu import after_import


@after_import("mgpu.models.nematus.beam")
def _search_takes_four_steps(beam):
    beam._goes_on = lambda time, *_: time < 4
