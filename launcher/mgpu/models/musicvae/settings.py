"""The recipe keys of MusicVAE, under the original tool's names."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from mgpu.recipe.settings import Amount, Count, DataSettings, Fraction, InputPath, ModelSettings, Sampling

Sizes = Annotated[tuple[Count, ...], Field(min_length=1)]


class Model(ModelSettings):
    """The `model` section of a MusicVAE recipe."""

    z_size: Count = 512
    """Width of the latent vector."""
    enc_rnn_size: Sizes = (1024,)
    """Width of each layer in the two-way encoders of bars and of the piece."""
    dec_rnn_size: Sizes = (1024, 1024)
    """Width of each layer in the conductor and in each instrument's decoder."""
    free_bits: Amount = 256.0
    """Divergence from the prior that costs an example nothing."""
    max_beta: Amount = 0.2
    """The weight of the divergence beyond that."""
    beta_rate: Fraction = 0.0
    """After n updates the weight is `max_beta` x (1 - `beta_rate` ^ n). Validation uses `max_beta`."""


class Data(DataSettings):
    """The `data` section of a MusicVAE recipe."""

    train: InputPath | None = None
    """A folder of MIDI files, or a TFRecord of NoteSequences."""
    valid: InputPath | None = None
    """The same, for validation."""
    max_tensors_per_notesequence: Count | None = 5
    """The most windows of 16 bars from one piece, or null for all."""


class Generation(Sampling):
    """Writes MIDI files and prints their names: new pieces, or the way between two MIDI FILES."""

    temperature: Amount = 0.5
    """Lower is more predictable. 0 takes the likeliest each time."""
    num_outputs: Count = 5
    """Files to write."""
    output_dir: Path = Path("generated")
    """Where they go. Nothing there is overwritten."""
