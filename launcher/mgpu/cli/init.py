"""`mgpu init`: a recipe to edit, from a shipped one or from the settings of a Nematus training."""

import itertools
import shlex
import sys
from pathlib import Path

from mgpu.cli.console import say
from mgpu.errors import InputError
from mgpu.files import write_whole
from mgpu.models.nematus.import_config import import_config
from mgpu.recipe.load import find, load
from mgpu.recipe.template import one_line, render

GUIDE = "Keys that are commented out show their default. Paths are relative to this file."


def init(source: str, out: Path) -> None:
    path = find(source)
    if path.suffix.lower() in (".yaml", ".yml"):
        recipe, notes = load(path), list[str]()
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        header = [line[1:].strip() for line in itertools.takewhile(lambda line: line[:1] == "#", lines)]
    else:
        recipe, notes = import_config(path)
        header = [f"The Nematus settings of {path.name}.", *notes]
    header += ["", GUIDE]
    if out == Path("-"):
        sys.stdout.write(render(recipe, header, None))
    else:
        _create(out, render(recipe, header, out.parent))
        notes += [f"Wrote {out}. Edit it, then run: mgpu launch {shlex.quote(str(out))}"]
    for note in notes:
        say(one_line(note))


def _create(out: Path, text: str) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        out.touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"{out} exists already. Name a new file with --out, or remove it.") from None
    try:
        write_whole(out, text)
    except OSError:  # Half a recipe would train another model.
        out.unlink()
        raise
