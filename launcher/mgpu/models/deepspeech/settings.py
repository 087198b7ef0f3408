"""The recipe keys of DeepSpeech, under the original tool's names."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from mgpu.recipe.settings import (
    Count,
    DataSettings,
    Fraction,
    InputFile,
    InputPath,
    ModelSettings,
    Positive,
    Settings,
)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Tables = Annotated[tuple[InputPath, ...], Field(min_length=1), BeforeValidator(_listed)]


class Model(ModelSettings):
    """The `model` section of a DeepSpeech recipe."""

    n_hidden: Count = 2048
    """Width of every layer."""
    relu_clip: Positive = 20.0
    """The largest value of a dense layer's output."""
    dropout_rate: Fraction = 0.05
    """The rate after the first dense layer."""
    dropout_rate2: Fraction | None = None
    """After the second. By default `dropout_rate`."""
    dropout_rate3: Fraction | None = None
    """After the third. By default `dropout_rate`."""
    dropout_rate6: Fraction | None = None
    """After the dense layer that follows the LSTM. By default `dropout_rate`."""


class Data(DataSettings):
    """The `data` section of a DeepSpeech recipe."""

    files = (*DataSettings.files, "alphabet_config_path")
    scoring: ClassVar[tuple[str, ...]] = ("fold_case", "fold_punctuation")

    train: Tables | None = None
    """A CSV of `wav_filename` and `transcript`, a Common Voice TSV, a LibriSpeech folder, or a list."""
    valid: Tables | None = None
    """The same, for validation."""
    alphabet_config_path: InputFile | None = None
    """One character a line. By default a space, a to z and the apostrophe."""
    fold_case: bool = True
    """A letter that the alphabet has only in the other case becomes that one."""
    fold_punctuation: bool = False
    """Leave out the punctuation that the alphabet lacks, and straighten apostrophes."""
    extend_vocabulary: bool = False
    """Add the training transcripts' other characters to the alphabet, or to the base's."""
    max_seconds: Positive = 60.0
    """Longer clips are skipped, but WER and CER count them."""
    order: Literal["shortest first", "shuffled"] = "shortest first"
    """Of the clips in each epoch."""


class Decoding(Settings):
    """Transcribes audio files, folders of them, or the clips of a CSV or TSV: one line for each."""

    beam_width: Annotated[Count, Field(le=65536)] = 32
    """Prefixes that the search keeps. 1 is greedy decoding."""
    words: InputFile | None = None
    """A text file. The search then spells only the words in it."""


class Evaluation(Decoding):
    """Scores the transcripts of the clips in FILES, which are like those of data.valid."""

    fold_punctuation: bool | None = None
    """In place of the run's data.fold_punctuation."""
