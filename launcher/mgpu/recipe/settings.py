"""Every setting that is common to all models, declared once."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Written(str):
    """Text from a recipe file, which remembers the folder that a path in it is relative to."""

    folder: Path


def _path(value: Any) -> Path:
    if not isinstance(value, str | Path):
        raise ValueError("should be a path")
    folder = value.folder if isinstance(value, Written) else Path()
    return (folder / Path(value).expanduser()).absolute()


def _file(value: Any) -> Path:
    path = _path(value)
    if not path.is_file():
        raise ValueError(
            f"there is no file {path}. Paths in a recipe are relative to that recipe, "
            "and paths in --set to the working directory"
        )
    return path


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


AnyPath = Annotated[Path, BeforeValidator(_path)]
InputFile = Annotated[Path, BeforeValidator(_file)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[Natural, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Amount, Field(gt=0)]
Fraction = Annotated[Amount, Field(lt=1)]

Precision = Literal["float32", "bfloat16", "float16"]
Recompute = Literal["none", "time", "block"]
Xla = Literal["none", "kernels", "blocks"]


class Settings(BaseModel):
    """A section of a recipe. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ModelSettings(Settings):
    name: str
    """A bundled model (`nematus`, `lstm_lm`)."""


class DataSettings(Settings):
    train: Any = None
    """The training data. Without it, the model's built-in sample serves every split."""


class Train(Settings):
    batch_size: Count = 80
    """Examples per update, over all devices. A short last batch is kept."""
    seed: Annotated[Natural, Field(lt=2**32)] = 1
    """Fixes the initial weights, the data order and the dropout masks."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` is bfloat16 on devices with instructions for it, else float32. A resume keeps it."""
    init_from: AnyPath | None = None
    """A run whose best weights (or latest, if it never validated) start this one."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """Adam uses betas 0.9 and 0.999 and epsilon 1e-8."""
    learning_rate: Positive = 1e-4
    """The peak rate."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises linearly to its peak."""
    schedule: Literal["constant", "exponential", "inverse_sqrt", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    decay_steps: Count = 100_000
    """`cosine` ends after this many steps. `exponential` falls by `decay_rate` over them."""
    decay_rate: Fraction = 0.5
    """See `decay_steps`."""
    min_learning_rate: Amount = 0.0
    """The rate that the schedule falls towards."""
    clip_norm: Amount = 1.0
    """Limit on the gradient's global norm; 0 for none."""
    max_steps: Count = 10_000_000
    """Training ends at this step."""
    max_epochs: Count = 5000
    """Training ends after this many passes over the data."""
    validate_every: Count = 10_000
    """Steps between validations."""
    patience: Natural = 10
    """Validations in a row that may fail to improve. One more ends training."""
    checkpoint_every: Count = 30_000
    """Steps between checkpoints."""
    checkpoint_minutes: Positive = 30.0
    """The longest time between checkpoints."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints are kept, besides the best."""
    samples: Natural = 0
    """How many outputs to print after training, if the model can."""


class Parallel(Settings):
    """Pins for the planner. None of these changes the mathematics."""

    data: Count | None = None
    """Copies of the model, which share each batch."""
    stages: Count | None = None
    """Devices that one copy is spread over."""
    vocab: Count | None = None
    """Devices that share each vocabulary table. Divides `data`."""
    microbatches: Count | None = None
    """Pieces that a copy's share of the longest batch is cut into."""
    split: Literal["rows", "time"] | None = None
    """Which way a pipeline cuts its micro-batches. `time` needs a one-way model."""
    recompute: Recompute | None = None
    """Redo forward work instead of storing it: each whole `block`, or recurrences along `time`."""
    loss_chunk: Count | None = None
    """The most tokens whose logits exist at once."""
    xla: Xla | None = None
    """What XLA compiles: point-wise `kernels` (default on CPU), whole `blocks` (on GPU), or `none`."""
