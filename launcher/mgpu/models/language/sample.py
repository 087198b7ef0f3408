"""Python's help pages, as the built-in text of the language models."""

import pydoc_data.topics
from collections.abc import Sequence
from pathlib import Path

from mgpu.model import Split

SOURCE = Path(pydoc_data.topics.__file__)


def pages() -> str:
    return "\n\n".join(pydoc_data.topics.topics.values())


def paragraphs(text: str) -> list[str]:
    """Each once, so that none is in both splits."""
    return list(dict.fromkeys(text.split("\n\n")))


def write(folder: Path, lines: Sequence[str]) -> dict[Split, Path]:
    """The first twentieth validates."""
    held_out = len(lines) // 20
    for split, part in (("train", lines[held_out:]), ("valid", lines[:held_out])):
        (folder / split).write_text("".join(f"{line}\n" for line in part), encoding="utf-8")
    return {"train": folder / "train", "valid": folder / "valid"}
