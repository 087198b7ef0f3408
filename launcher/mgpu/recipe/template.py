"""A recipe as a file to edit: every key under its explanation, and the defaults commented out."""

import io
import json
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from mgpu.recipe.load import SECTIONS, Recipe


def render(recipe: Recipe, header: Sequence[str], folder: Path | None) -> str:
    """Paths are written for a file in `folder`, or absolute where that is not known."""
    lines = [f"# {one_line(line)}".rstrip() for line in header]
    for name in SECTIONS:
        section = getattr(recipe, name)
        lines += ["", f"{name}:"]
        for key, value in section.model_dump().items():
            explanation = textwrap.wrap(type(section).model_fields[key].description or "", 100)
            mark = "" if key in section.model_fields_set else "# "
            lines += [*(f"  ## {line}" for line in explanation), f"  {mark}{key}: {_inline(value, folder)}"]
    return "\n".join(lines) + "\n"


def one_line(text: str) -> str:
    """Spells out whatever could end a comment or steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _inline(value: Any, folder: Path | None) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, sys.maxsize
    # Dumped inside a list, since a scalar alone gets an end-of-document mark.
    yaml.dump([json.loads(json.dumps(value, default=lambda path: _seen_from(folder, path)))], text)
    return text.getvalue().strip()[1:-1]


def _seen_from(folder: Path | None, path: Path) -> str:
    # `..` leaves the folder that a link points to, so only real folders can be compared.
    path = path.parent.resolve() / path.name
    if folder is None or os.path.commonpath([folder.resolve(), path]) == path.anchor:
        return str(path)
    relative = os.path.relpath(path, folder.resolve())
    return str(path) if relative.startswith("~") else relative
