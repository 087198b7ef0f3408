"""The options of a user's own Nematus training, from its shell script or a model's config JSON."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mgpu.errors import InputError
from mgpu.models.nematus.options import FILES, KEYS, NEGATED, RENAMED
from mgpu.models.nematus.shell import UNKNOWN, Script
from mgpu.recipe.syntax import read_settings

RUNNING = "only running the script would tell"
_PROGRAM = re.compile(r"(.*/)?(train|nmt)\.py|nematus\.train", re.DOTALL)


@dataclass(frozen=True)
class Option:
    """One option of a Nematus training, as the user wrote it."""

    spelling: str
    values: list[Any]
    """`[True]` for a bare flag."""

    def __str__(self) -> str:
        return " ".join([self.spelling, *(str(value) for value in self.values if value is not True)])


@dataclass
class Original:
    """The options of a Nematus training, and what could not be read of them."""

    options: dict[str, Option] = field(default_factory=dict)
    """Each goes by its latest name."""
    lost: list[str] = field(default_factory=list)
    folder: Path = Path()
    """Where the script's `cd` has led."""


def read(path: Path) -> Original:
    original = _config(path) if path.suffix.lower() == ".json" else _script(path)
    if not original.options.keys() & {"model_type", *KEYS, *(names[0] for names in FILES.values())}:
        raise InputError(
            f"{path} holds no Nematus settings. Give the script that calls train.py or nmt.py "
            "with its options, or the .json beside a trained model."
        )
    return original


def _config(path: Path) -> Original:
    try:
        config = json.loads(read_settings(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    # A dictionary is a JSON object too, and may well hold the word "patience".
    if not isinstance(config, dict) or config.keys() & {"eos", "<EOS>"}:
        return Original()
    given = {name: value if isinstance(value, list) else [value] for name, value in config.items()}
    options = [Option(name, values) for name, values in given.items() if values not in ([], [None])]
    return Original({RENAMED.get(option.spelling, option.spelling): option for option in options})


def _script(path: Path) -> Original:
    script = Script(path)
    calls = [
        c for c in script.commands if "--dictionaries" in c.words or any(map(_PROGRAM.fullmatch, c.words))
    ]
    calls = [call for call in calls if any(word.startswith("--") for word in call.words)]
    if not calls:
        return Original()
    lost = [f"{name}: the script includes this file, which could not be read" for name in script.unread]
    if len(calls) > 1:
        lost.append(f"The script trains {len(calls)} times: only the first command was read")
    words = calls[0].words
    start = next((i + 1 for i, word in enumerate(words) if _PROGRAM.fullmatch(word)), 0)
    groups: list[list[str]] = [[""]]
    for word in words[start:]:
        if word.startswith("--"):
            groups.append(word[2:].split("=", 1))
        else:
            groups[-1].append(word)
    lost += [f"{word}: {RUNNING}" for word in groups[0] if start and UNKNOWN in word]
    options = {}
    for spelling, *values in groups[1:]:
        # As in `--dim 512 "$@"`: what follows an option's own values would be further options.
        own = 2 if spelling.endswith(("datasets", "dictionaries")) else 0 if _is_flag(spelling) else 1
        while len(values) > own and values[-1].startswith(UNKNOWN):
            lost.append(f"{values.pop()}: {RUNNING}")
        name = NEGATED.get(spelling) or RENAMED.get(spelling, spelling)
        options[name] = Option(spelling, [*values] or [True])
    return Original(options, lost, calls[0].folder)


def _is_flag(spelling: str) -> bool:
    return bool(re.fullmatch(r"(no|tie|use|rnn_use)_.*|.*_normali[sz]ation", spelling))
