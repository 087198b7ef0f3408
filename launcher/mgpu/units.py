"""Memory sizes, as users write and read them."""

import re

from pydantic import ByteSize, TypeAdapter, ValidationError

from mgpu.errors import InputError

MIB, GIB = 1 << 20, 1 << 30


def parse_size(text: str) -> int:
    """`11GiB` and `11G` are binary, as in Slurm and Docker. `11 GB` is decimal."""
    try:
        size = TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)([kmgt])$", r"\1iB", text.strip()))
    except ValidationError:
        size = ByteSize(0)
    if size < 16 * MIB:
        raise InputError(f"{text!r} is not a memory size of at least 16MiB. Write it like 11GiB or 1500MiB.")
    return int(size)


def size(count: float) -> str:
    return (
        f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / MIB:.{0 if count >= 10 * MIB else 1}f} MiB"
    )
