"""Which `--set` keys stay with a run from one launch to the next, and which must be given again."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mgpu.errors import InputError
from mgpu.recipe.load import (
    BUNDLED,
    SECTIONS,
    SHIPPED,
    Recipe,
    Sections,
    find,
    overridden,
    read,
    split_override,
)
from mgpu.recipe.settings import PLACEMENT
from mgpu.recipe.syntax import parse_yaml, read_settings

Overrides = dict[str, str | None]
"""For each overridden key, what the recipe said of it then, so that an edit shows. None if unknown."""

_CODE_KEYS = ("model.name", "model.import_from", "train.valid_script")
_DEVICE_KEYS = [f"parallel.{axis}" for axis in PLACEMENT]
"""These suit the devices of one launch, and the next may have others."""
_LIMITS = ("train.max_steps", "train.max_epochs", "train.patience")


@dataclass(frozen=True)
class Earlier:
    """What a run remembers of the last launch that trained it."""

    file: Path
    sections: Sections
    overrides: Overrides | None
    """None in a run that did not record them."""


@dataclass(frozen=True)
class Resolved:
    """A recipe with all its overrides applied, and where those came from."""

    recipe: Recipe
    overrides: Overrides = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)
    """The values that came from the run, and not from this launch."""


def flat(sections: Sections) -> dict[str, Any]:
    return {f"{section}.{key}": value for section, part in sections.items() for key, value in part.items()}


def named_code(values: dict[str, Any]) -> dict[str, str]:
    """Those of the flat `values` that would run code, and what they name."""
    named = {key: str(values[key]) for key in _CODE_KEYS if values.get(key)}
    return {key: code for key, code in named.items() if not (key == "model.name" and code in BUNDLED)}


def ask_again(code: dict[str, str], origin: str) -> InputError:
    return InputError(
        f"{origin}, and would run code from {' and '.join(code.values())}. "
        f"If you trust that, give {' and '.join(code)} again with --set."
    )


def lineage(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A recipe file and then its bases, each with its flat values. Nothing is checked or imported."""
    seen = set()
    while path.resolve() not in seen and isinstance(content := parse_yaml(read_settings(path), path), dict):
        seen.add(path.resolve())
        yield path, flat({name: content[name] for name in SECTIONS if isinstance(content.get(name), dict)})
        if base := content.get("extends"):
            path = find(str(base), path.parent)


def resolve(path: Path, given: Sequence[str], earlier: Earlier | None) -> Resolved:
    """The recipe at `path` under the `given` overrides, and those of earlier launches that still hold."""
    sections = read(path)
    written, named = flat(sections), [split_override(override)[0] for override in given]

    def said(key: str) -> str:
        return json.dumps(written[key], default=str) if key in written else ""

    overrides: Overrides = {key: said(key) for key in named if key not in _DEVICE_KEYS}
    if earlier is None:
        return Resolved(overridden(sections, given), overrides)
    if path.resolve() == earlier.file.resolve():
        # The run's own recipe has the overrides in it, and says nothing of the user's recipe.
        return Resolved(overridden(sections, given), dict.fromkeys(overrides) | (earlier.overrides or {}))

    stored = flat(earlier.sections)
    before = _inferred(path, given, earlier) if earlier.overrides is None else earlier.overrides
    kept = {
        key: stored[key]
        for key, then in before.items()
        if key in stored and key not in named and then in (None, said(key))
    }
    if code := named_code(kept):
        raise ask_again(code, f"The run in {earlier.file.parent} was launched with --set")
    for key, value in kept.items():
        overrides[key] = said(key)
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    try:
        return Resolved(overridden(sections, given), overrides, kept)
    except InputError as error:
        if not kept:
            raise
        raise InputError(f"{error}\nThe run keeps {', '.join(kept)} from an earlier --set.") from None


def _inferred(path: Path, given: Sequence[str], earlier: Earlier) -> Overrides:
    """The overrides of a run that did not record them: where it differs from a recipe that was not edited."""
    recipe, stored = overridden(read(path), given), flat(earlier.sections)
    new, written = flat(recipe.sections()), flat(read(path))
    if stored.get("model.name") != new["model.name"]:
        return dict.fromkeys(named_code({"model.name": stored.get("model.name")}))
    movable = [*_CODE_KEYS, "train.init_from", *(f"data.{key}" for key in recipe.data.files)]
    settled = {*_DEVICE_KEYS, *(split_override(override)[0] for override in given)}
    settled |= {key for key in movable if written.get(key)}
    if new["train.precision"] == "auto":
        settled.add("train.precision")
    differing = [key for key in new if key not in settled and stored.get(key, new[key]) != new[key]]

    launched = earlier.file.stat().st_mtime
    edited = {
        key
        for file, values in lineage(path)
        if file.parent != SHIPPED and file.stat().st_mtime > launched
        for key in values
    }
    if unclear := [key for key in differing if key in edited and key not in _LIMITS]:
        values = ", ".join(f"{key} ({stored[key]} in the run, {new[key]} in the recipe)" for key in unclear)
        raise InputError(
            f"The run in {earlier.file.parent} did not record which keys were given with --set. "
            f"Give the value that you want with --set, this once, for {values}."
        )
    return {key: None for key in differing if key not in edited}
