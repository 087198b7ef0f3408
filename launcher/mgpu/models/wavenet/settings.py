"""The recipe keys of WaveNet, under the original tool's names."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from mgpu.recipe.settings import Count, DataSettings, InputPath, ModelSettings, Natural, Positive, Sampling


class Model(ModelSettings):
    """The `model` section of a WaveNet recipe."""

    nb_filters: Count = 256
    """Width of every block."""
    nb_output_bins: Annotated[Count, Field(ge=2, le=65536)] = 256
    """Levels that a sample is rounded to."""
    dilation_depth: Annotated[Natural, Field(le=16)] = 9
    """A stack has blocks with dilations 1, 2, 4 and so on, up to 2 to this power."""
    nb_stacks: Count = 1
    """Stacks of blocks."""
    use_bias: bool = False
    """Biases in the blocks."""
    use_skip_connections: bool = True
    """Predict from the sum of all blocks' outputs, not from the last block alone."""
    share_skip_weights: bool = False
    """One matrix serves a block's residual and skip outputs, as in the 2016 version."""
    train_only_in_receptive_field: bool = True
    """Score only the samples that have a whole receptive field before them."""

    @property
    def dilations(self) -> list[int]:
        return [2**power for power in range(self.dilation_depth + 1)] * self.nb_stacks

    @property
    def receptive_field(self) -> int:
        return 1 + sum(self.dilations)


class Data(DataSettings):
    """The `data` section of a WaveNet recipe."""

    train: InputPath | None = None
    """A folder of `.wav`, `.flac` or `.mp3` files, or one file."""
    valid: InputPath | None = None
    """The same, for validation."""
    desired_sample_rate: Count = 4410
    """Audio is resampled to this rate."""
    use_ulaw: bool = True
    """Compand by the mu-law before rounding."""
    fragment_length: Count | None = None
    """Samples in an example. By default the receptive field and 128 more."""
    fragment_stride: Count = 128
    """Samples from the start of one example to the next."""


class Generation(Sampling):
    """Writes wav files and prints their names. Each continues one of FILES, or else starts from silence."""

    seconds: Annotated[Positive, Field(le=3600)] = 1.0
    """Length of the new sound."""
    num_outputs: Annotated[Count, Field(le=1024)] = 1
    """Files to write, for each of FILES."""
    output_dir: Path = Path("generated")
    """Where they go. Nothing there is overwritten."""
