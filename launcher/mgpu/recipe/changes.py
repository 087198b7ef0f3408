"""How a launch's recipe differs from that of its run, and which differences a resume cannot take."""

import json
from pathlib import Path
from typing import Any

from mgpu.recipe.load import Recipe, Sections
from mgpu.recipe.overrides import flat

_FIXED = ("train.batch_size", "train.seed", "train.optimizer")

Changes = dict[str, tuple[Any, Any]]
"""The old and the new value of each key."""


def changes(stored: Sections, recipe: Recipe) -> Changes:
    """A key that the run does not know is no change."""
    old, new = flat(stored), flat(recipe.sections())
    return {key: (old[key], value) for key, value in new.items() if old.get(key, value) != value}


def forbidden(changed: Changes, recipe: Recipe) -> Changes:
    """Files are compared by their contents, and not here."""
    free = ["model.import_from", *(f"data.{key}" for key in recipe.data.files + recipe.data.scoring)]
    found = {
        key: values
        for key, values in changed.items()
        if key in _FIXED or (key.startswith(("model.", "data.")) and key not in free)
    }
    # A resume loads no base, so naming another one would do nothing. The base may have moved, or be gone.
    old, new = changed.get("train.init_from", (None, None))
    if new and (not old or (Path(str(old)).exists() and Path(str(old)).resolve() != Path(new).resolve())):
        found["train.init_from"] = old, new
    return found


def spelled(value: Any) -> str:
    """As `--set` would take it, and with nothing that could steer a terminal."""
    if isinstance(value, str) and value.isprintable():
        return value
    return json.dumps(value, default=str)


def described(changed: Changes) -> str:
    return ", ".join(f"{key} ({spelled(old)} to {spelled(new)})" for key, (old, new) in changed.items())
