"""YAML as plain data, within limits that keep a stray or ballooning file from stalling a command."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.reader import ReaderError

from mgpu.errors import InputError

MOST_BYTES = 1 << 20
_MOST_VALUES = 10_000
DEEPEST = 20


def read_settings(path: Path) -> bytes:
    """A file that people write by hand. A corpus named in its place is not read to its end."""
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is over {MOST_BYTES >> 20} MiB, which is too large for a file of settings.")
    return content


def parse_yaml(text: str | bytes, origin: object) -> Any:
    try:
        _check_size(text, origin)
        return YAML(typ="safe", pure=True).load(text)
    except ReaderError as error:
        before = text[: error.position]
        line = 1 + (before.count("\n") if isinstance(before, str) else before.count(b"\n"))
        raise InputError(f"{origin}, line {line} is not UTF-8 text: {error.reason}.") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        raise InputError(f"{where} is not valid YAML: {getattr(error, 'problem', error)}.") from None
    except (ValueError, TypeError, LookupError, AssertionError) as error:  # As from the date 2024-13-01.
        raise InputError(f"{origin} has a value that is not valid YAML: {error}. Quote it.") from None


def _check_size(text: str | bytes, origin: object) -> None:
    """Counts each alias as what it stands for, without building that."""
    values = letters = 0
    unfinished: list[tuple[str | None, int, int]] = []
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.AliasEvent):
            more = anchored.get(event.anchor, (0, 0))
            values, letters = values + more[0], letters + more[1]
        elif isinstance(event, events.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            values, letters = values + 1, letters + len(event.value)
        elif isinstance(event, events.CollectionStartEvent):
            anchored[event.anchor] = _MOST_VALUES, 0  # An alias inside what it names has no end.
            unfinished.append((event.anchor, values, letters))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, *before = unfinished.pop()
            anchored[anchor] = values - before[0], letters - before[1]
        where = f"{origin}, line {event.start_mark.line + 1}"
        if len(unfinished) > DEEPEST:
            raise InputError(f"{where} is nested over {DEEPEST} levels deep.")
        if values > _MOST_VALUES or letters > MOST_BYTES:
            raise InputError(
                f"{where} passes the limit of {_MOST_VALUES:,} keys and values, or {MOST_BYTES >> 20} MiB, "
                "counting each alias as what it stands for."
            )
