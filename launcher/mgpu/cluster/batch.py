"""Writing a Slurm job script in which the user's text stays text."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from mgpu.errors import InputError

Directive = tuple[str, str | None]
"""An option of sbatch, and its value."""


class Code(str):
    """A word that the shell is meant to expand."""


def parse(text: str) -> Directive:
    found = re.fullmatch(r"(--[a-z][\w-]*)(?:[= ](.*))?|(-[A-Za-z]) ?(.+)?", text, re.DOTALL | re.ASCII)
    if not found:
        raise InputError(f"--sbatch takes one option of sbatch, such as --sbatch=--mem=64G, not {text!r}.")
    return (found[1], found[2]) if found[1] else (found[3], found[4])


def _directive(option: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {option}"
    if not value.isprintable():
        raise InputError(
            f"A job script cannot carry {value!r} for {option}. Leave out the control characters."
        )
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):  # sbatch has its own rules, and expands nothing.
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {option}{'=' if option.startswith('--') else ''}{value}"


def _word(text: str) -> str:
    """Always on one line: sbatch reads #PBS and #BSUB lines also inside a shell's quotes."""
    if isinstance(text, Code):
        return text
    if text.isprintable():
        return shlex.quote(text)
    escapes = {"\n": r"\n", "\t": r"\t", "\\": r"\\", "'": r"\'"}
    parts = (
        escapes.get(c, c if c.isprintable() else "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)))
        for c in text
    )
    return f"$'{''.join(parts)}'"


def script(
    directives: Sequence[Directive], folder: Path, setup: Sequence[str], command: Sequence[Sequence[str]]
) -> str:
    """`setup` is shell code, and `command` the words of each line of one command."""
    lines = [
        "#!/bin/bash",
        *(_directive(*directive) for directive in directives),
        "",
        "set -e",
        f"cd {_word(str(folder))}",
        *setup,
        "",
        "# With exec, Slurm's signals reach mgpu. It takes its nodes and GPUs from the allocation.",
        "exec " + " \\\n  ".join(" ".join(map(_word, words)) for words in command),
    ]
    return "\n".join(lines) + "\n"
