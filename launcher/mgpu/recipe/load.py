"""Reading a recipe: its bases, the overrides, and the check of every key."""

import io
import os
import pkgutil
import reprlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import ValidationError
from ruamel.yaml import YAML

from mgpu.errors import InputError, near_miss
from mgpu.model import Task
from mgpu.recipe.settings import DataSettings, ModelSettings, Parallel, Settings, Train, Written, written_in
from mgpu.recipe.syntax import DEEPEST, parse_yaml, read_settings

SHIPPED = Path(__file__).with_name("shipped")
BUNDLED = {
    "nematus": "mgpu.models.nematus.task:Nematus",
    "lstm_lm": "mgpu.models.lstm_lm.task:LstmLm",
    "chatbot_rnn": "mgpu.models.chatbot.task:Chatbot",
    "deepspeech": "mgpu.models.deepspeech.task:DeepSpeech",
    "musicvae": "mgpu.models.musicvae.task:MusicVae",
    "wavenet": "mgpu.models.wavenet.task:WaveNet",
}
SECTIONS = ("model", "data", "train", "parallel")

Sections = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Recipe:
    """All the checked settings of a training, by section."""

    model: ModelSettings
    data: DataSettings
    train: Train
    parallel: Parallel

    def task(self) -> Task:
        return _builder(self.model)(model=self.model, data=self.data)

    def sections(self) -> Sections:
        """Every setting as plain data, with absolute paths."""
        return {name: getattr(self, name).model_dump(mode="json") for name in SECTIONS}


def load(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    return overridden(read(path), overrides)


def split_override(override: str) -> tuple[str, str]:
    """The key, and the text of its value."""
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"--set {override} has no value. Write --set {override}=VALUE.")
    return key.strip(), text


def overridden(sections: Sections, overrides: Sequence[str]) -> Recipe:
    for override in overrides:
        key, text = split_override(override)
        section, dot, name = key.partition(".")
        if not dot:
            section, name = "", section
        sections.setdefault(section, {})[name] = parse_yaml(text, f"--set {key}")
    return check(sections)


def find(name: str, folder: Path = Path()) -> Path:
    """A recipe file relative to `folder`, or else the shipped recipe of that name."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.yaml")}
    if os.path.isfile(path := folder / os.path.expanduser(name)):
        return path
    if name in shipped:
        return shipped[name]
    hint = near_miss(Path(name).stem, shipped)
    raise InputError(f"There is no recipe file {path} and no shipped recipe of that name. {hint}")


def to_yaml(sections: Sections) -> str:
    text = io.StringIO()
    YAML().dump(sections, text)
    return text.getvalue()


def check(sections: Sections, context: object = None) -> Recipe:
    """Validates plain data, reporting all of its mistakes together."""
    model = _named(sections.get("model", {}))
    if model.import_from:
        sections = sections | {"model": sections["model"] | {"import_from": model.import_from}}
    kinds: dict[str, type[Settings]] = {**_declared(model), "train": Train, "parallel": Parallel}
    known = [f"{section}.{name}" for section, kind in kinds.items() for name in kind.model_fields]
    mistakes = []
    for section, values in sections.items():
        for name in values:
            key = f"{section}.{name}".lstrip(".")
            if key not in known:
                moved = [other for other in known if other.endswith(f".{name}")]
                hint = f"Did you mean {' or '.join(moved)}?" if moved else near_miss(key, known)
                mistakes.append(f"Unknown key {key}. {hint}")
    checked: dict[str, Any] = {}
    for section, kind in kinds.items():
        values = {key: value for key, value in sections.get(section, {}).items() if key in kind.model_fields}
        try:
            checked[section] = kind.model_validate(values, context=context)
        except ValidationError as error:
            mistakes += explain(error, section)
    if mistakes:
        raise InputError("\n".join(mistakes))
    recipe = Recipe(**checked)
    _check_validation(recipe)
    return recipe


def explain(error: ValidationError, *section: str) -> list[str]:
    def line(detail: Any) -> str:
        key = ".".join([*section, *map(str, detail["loc"][:1])])
        if detail["type"] == "value_error":
            return f"{key}: {detail['ctx']['error']}."
        return f"{key}: {detail['msg']}, but it is {reprlib.repr(detail['input'])}."

    return [*map(line, error.errors())]


def _check_validation(recipe: Recipe) -> None:
    train, metrics = recipe.train, recipe.task().metrics
    if train.valid_script and not metrics:
        raise InputError(f"train.valid_script: {recipe.model.name} writes no text for a script to score.")
    known = ["loss", *metrics, "script"] if train.valid_script else ["loss", *metrics]
    if train.criterion not in known:
        raise InputError(
            f"train.validate_by: this recipe has no {train.criterion}. {near_miss(train.criterion, known)}"
        )


def _named(section: dict[str, Any]) -> ModelSettings:
    """Which model it is, and where its code lies."""
    name, folder = section.get("name"), section.get("import_from")
    if not isinstance(name, str):
        raise InputError(f"The recipe needs model.name. Choose from: {', '.join(BUNDLED)}.")
    if name in BUNDLED:  # No folder is searched then, so opening someone's run imports nothing of theirs.
        return ModelSettings(name=name)
    if ":" not in name:
        raise InputError(f"Unknown model.name {name}. {near_miss(name, BUNDLED)}")
    try:
        return ModelSettings(name=name, import_from=folder or written_in(name))
    except ValidationError as error:
        raise InputError("\n".join(explain(error, "model"))) from None


def _builder(model: ModelSettings) -> Callable[..., Task]:
    if model.name in BUNDLED:
        return pkgutil.resolve_name(BUNDLED[model.name])
    if str(model.import_from) not in sys.path:
        sys.path.append(str(model.import_from))  # Last, so that a keras.py there does not stand in for Keras.
    try:
        return pkgutil.resolve_name(model.name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"model.name {model.name} cannot be imported: {error}. "
            f"Modules are sought on PYTHONPATH, among installed packages, and then in {model.import_from}."
        ) from None


def _declared(model: ModelSettings) -> dict[str, type[Settings]]:
    """The classes of the model's own two sections."""
    builder = _builder(model)
    function = builder.__init__ if isinstance(builder, type) else builder  # type: ignore[misc]
    hints = get_type_hints(function) if callable(builder) else {}
    for section, base in (("model", ModelSettings), ("data", DataSettings)):
        if not (isinstance(hints.get(section), type) and issubclass(hints[section], base)):
            raise InputError(
                f"model.name {model.name} should take an argument `{section}` "
                f"that is annotated with {base.__name__} or a subclass of it."
            )
    return {"model": hints["model"], "data": hints["data"]}


def read(path: Path, children: tuple[Path, ...] = ()) -> Sections:
    """The values of a file over those of its bases, not yet checked."""
    if path.resolve() in children:
        raise InputError(f"{path} extends itself. Remove one `extends` from the loop.")
    if len(children) > DEEPEST:
        raise InputError(f"{children[0]} extends a chain of over {DEEPEST} recipes.")
    content = parse_yaml(read_settings(path), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} should be a YAML mapping with the sections {', '.join(SECTIONS)}.")
    base = content.pop("extends", None)
    if not isinstance(base, str | None):
        raise InputError(f"{path}: `extends` should name one recipe, not {reprlib.repr(base)}.")
    sections = read(find(base, path.parent), (*children, path.resolve())) if base else {}
    for section, values in content.items():
        if section not in SECTIONS:
            hint = near_miss(str(section), [*SECTIONS, "extends"])
            raise InputError(f"{path}: unknown section {section}. {hint}")
        if not isinstance(values, dict | None):
            raise InputError(f"{path}: the section {section} should hold `key: value` lines.")
        for key, value in (values or {}).items():
            sections.setdefault(section, {})[key] = _written(value, path.parent)
    return sections


def _written(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_written(item, folder) for item in value]
    if isinstance(value, dict):
        return {key: _written(item, folder) for key, item in value.items()}
    if isinstance(value, str):
        value = Written(value)
        value.folder = folder
    return value
