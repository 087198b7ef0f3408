"""Memory sizes and counts, as users write and read them."""

import re

from mgpu.errors import InputError

MIB, GIB = 1 << 20, 1 << 30


def parse_size(text: str) -> int:
    """`11GiB` and `11G` are binary, as in Slurm and Docker. `11 GB` is decimal."""
    size = 0.0
    if match := re.fullmatch(r"(\d{0,20}\.?\d{1,20})\s*(?:b?|([kmgt])(i?b?))", text.strip().lower()):
        size = float(match[1]) * (1000 if match[3] == "b" else 1024) ** " kmgt".index(match[2] or " ")
    if size < 16 * MIB:
        raise InputError(f"{text!r} is not a memory size of at least 16MiB. Write it like 11GiB or 1500MiB.")
    return int(size)


def size(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    return f"{count / MIB:.{0 if count >= 10 * MIB else 1}f} MiB"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
