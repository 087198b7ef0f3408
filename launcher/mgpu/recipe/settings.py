"""Every setting that is common to all models, declared once."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

STORED = {"stored": True}
"""The validation context for a run's own recipe, whose files need not exist any more."""


class Written(str):
    """Text from a recipe file, which remembers the folder that a path in it is relative to."""

    folder: Path


def written_in(value: object) -> Path:
    """The folder of the recipe file that holds `value`, or else the working directory."""
    return value.folder if isinstance(value, Written) else Path()


def _path(value: Any) -> Path:
    if not isinstance(value, str | Path):
        raise ValueError("should be a path. Put quotes around one that reads as a number or a date")
    return (written_in(value) / os.path.expanduser(value)).absolute()


def _existing(path: Path, info: ValidationInfo) -> Path:
    if info.context == STORED:
        return path
    if not path.exists():
        raise ValueError(
            f"there is no file {path}. Paths in a recipe are relative to that recipe, "
            "and paths in --set to the working directory"
        )
    if not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a pipe or a device, but is read more than once. Save it as a file")
    return path


def _file(path: Path) -> Path:
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a file")
    return path


def _executable(path: Path, info: ValidationInfo) -> Path:
    if not os.access(path, os.X_OK) and info.context != STORED:
        raise ValueError(f"{path} is not executable. Run chmod +x on it")
    return path


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


AnyPath = Annotated[Path, BeforeValidator(_path)]
InputPath = Annotated[AnyPath, AfterValidator(_existing)]
InputFile = Annotated[InputPath, AfterValidator(_file)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[Natural, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[Amount, Field(gt=0)]
Fraction = Annotated[Amount, Field(lt=1)]

Precision = Literal["float32", "bfloat16", "float16"]
Recompute = Literal["none", "time", "attention", "block"]
Shard = Literal["optimizer", "weights"]
Offload = Literal["none", "optimizer"]
Schedule = Literal["constant", "exponential", "staircase", "inverse_sqrt", "cosine", "plateau"]
Xla = Literal["none", "kernels", "blocks"]


class Settings(BaseModel):
    """A section of a recipe. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ModelSettings(Settings):
    """The base of a recipe's `model` section, to which each model adds its keys."""

    name: str
    """A bundled model, such as `nematus`, or your own as `module:function`."""
    import_from: AnyPath | None = None
    """The folder of your own module, unless it is installed. By default that of the recipe that names it."""


class DataSettings(Settings):
    """The base of a recipe's `data` section, to which each model adds its keys."""

    files: ClassVar[tuple[str, ...]] = ("train", "valid")
    """The keys that a resume compares by their files' contents, so that files may move."""
    scoring: ClassVar[tuple[str, ...]] = ()
    """The keys that change only how outputs are scored, which a resume may change."""

    train: Any = None
    """The training data. Without it, the model's built-in sample serves every split."""
    valid: Any = None
    """The validation data."""


class Sampling(Settings):
    """Options of `mgpu generate` for a model that draws its output."""

    temperature: Amount = 1.0
    """Lower is more predictable. 0 takes the likeliest each time."""
    seed: Annotated[Natural, Field(lt=2**32)] = 1
    """The same seed gives the same output."""


class Train(Settings):
    """The `train` section of a recipe: batches, optimizer, validation and checkpoints."""

    batch_size: Count = 80
    """Examples per update, over all devices. A short last batch is kept."""
    seed: Annotated[Natural, Field(lt=2**32)] = 1
    """Fixes the initial weights, the data order and the dropout masks."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` is bfloat16 if fast, else float16 if fast and sound, else float32. A resume keeps it."""
    init_from: AnyPath | None = None
    """A run whose best weights (or latest, if it never validated) and vocabulary start this one."""
    optimizer: Literal["adam", "sgd", "nesterov"] = "adam"
    """Adam uses betas 0.9 and 0.999 and epsilon 1e-8. `nesterov` is SGD with a momentum of 0.9."""
    learning_rate: Positive = 1e-4
    """The peak rate."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises linearly to its peak."""
    schedule: Schedule = "constant"
    """How the rate falls after the warm-up."""
    decay_steps: Count = 100_000
    """`cosine` ends after this many steps. `exponential` falls over them, and `staircase` after them."""
    decay_rate: Fraction = 0.5
    """The factor by which `exponential`, `staircase` and `plateau` fall."""
    decay_patience: Count = 10
    """`plateau` falls after this many validations in a row that do not improve."""
    min_learning_rate: Amount = 0.0
    """The rate that the schedule falls towards."""
    clip_norm: Amount = 1.0
    """Limit on the gradient's global norm; 0 for none."""
    grad_norm_clip_to_zero: Amount = 0.0
    """A gradient whose norm reaches this counts as zero; 0 for no limit."""
    max_steps: Count = 10_000_000
    """Training ends at this step."""
    max_epochs: Count = 5000
    """Training ends after this many passes over the data."""
    validate_every: Count | Literal["epoch"] = 10_000
    """Steps between validations, or `epoch`."""
    validate_by: str | None = None
    """What picks the best checkpoint: `loss`, `script`, or a metric of the model, such as `bleu` or `wer`.
    By default the script if there is one, else the loss."""
    valid_script: Annotated[InputFile, AfterValidator(_executable)] | None = None
    """Run at each validation on a file of the model's outputs. It prints a score first; higher is better."""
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

    @property
    def criterion(self) -> str:
        return self.validate_by or ("script" if self.valid_script else "loss")


PLACEMENT = ("data", "stages", "vocab", "microbatches")
"""The keys of `parallel` that `--layout` sets."""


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
    """Redo forward work instead of storing it: each `block`, `attention`'s scores, or steps along `time`."""
    shard: Shard | None = None
    """What the copies divide among them: the `optimizer`'s state, or the `weights` and gradients too."""
    offload: Offload | None = None
    """Whether the `optimizer`'s state and its master weights lie in the host's memory."""
    loss_chunk: Count | None = None
    """The most tokens whose logits exist at once."""
    xla: Xla | None = None
    """What XLA compiles: point-wise `kernels` (default on CPU), whole `blocks` (on GPU), or `none`."""
