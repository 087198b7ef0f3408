"""Compiles the null GPU: one library under every name, with each CUDA function that TensorFlow may call."""

import contextlib
import functools
import hashlib
import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import platformdirs

SOURCE = Path(__file__).with_name("source")
DRIVER = "libcuda.so.1"
_OTHER_NAMES = (
    "cudart.so.12 cublas.so.12 cublasLt.so.12 cudnn.so.9 cufft.so.11 cusolver.so.11 cusparse.so.12 "
    "nvidia-ml.so.1 nccl.so.2"
)
_PREFIXES = "cu[A-Z]|cuda[A-Z]|__cuda|cublas|cudnn|cufft|cusolver|cusparse|nccl|nvml"
_NVML_NOT_SUPPORTED = 3

_HEAD = """
.section .note.GNU-stack,""
.data
.globl function_count, function_names
function_count: .long {count}
function_names: .asciz {names}
.text
"""

_ENTRY = """
.globl {name}
.type {name},@function
{name}:
    mov counts(%rip), %r11
    add ${offset}, %r11
    mov $1, %r10
    lock xadd %r10, (%r11)
    inc %r10
    cmp failing_count(%rip), %r11
    jne 1f
    cmp failing_call(%rip), %r10
    je fail
1:  {body}
"""
"""Counts the call and fails if that was asked for. It is assembly so as to pass on any arguments."""


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def _body(name: str, implemented: set[str]) -> str:
    if name in implemented:
        return f"jmp do_{name}"
    status = _NVML_NOT_SUPPORTED if name.startswith("nvml") and "Init" not in name else 0
    return f"mov ${status}, %eax; ret"


def _compile(tensorflow: Path, folder: Path) -> None:
    include = tensorflow / "include/third_party/gpus/cuda/include"
    code, entries = folder / "code.o", folder / "entries.s"
    _output("cc", "-O2", "-fPIC", "-w", "-I", include, "-r", *sorted(SOURCE.glob("*.c")), "-o", code)
    implemented = set(re.findall(r" T do_(\w+)", _output("nm", code)))
    wanted = _output("nm", "-D", "--defined-only", tensorflow / "libtensorflow_framework.so.2")
    names = sorted(implemented | set(re.findall(rf" T ((?:{_PREFIXES})\w+)", wanted)))
    text = _HEAD.format(count=len(names), names=", ".join(f'"{name}"' for name in names))
    for index, name in enumerate(names):
        text += _ENTRY.format(name=name, offset=8 * index, body=_body(name, implemented))
    entries.write_text(text)
    _output("cc", "-shared", "-Wl,-Bsymbolic", f"-Wl,-soname,{DRIVER}", code, entries, "-o", folder / DRIVER)
    for name in _OTHER_NAMES.split():
        (folder / f"lib{name}").symlink_to(DRIVER)
    (folder / "names").write_text("\n".join(names))


@functools.cache
def libraries() -> Path:
    """Their folder, which is cached. Its file `names` lists the functions in the order of their counts."""
    tensorflow = Path(find_spec("tensorflow").origin).parent
    inputs = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(SOURCE.iterdir())])
    inputs += str((tensorflow / "libtensorflow_framework.so.2").stat().st_size).encode()
    cache = platformdirs.user_cache_path("null-gpu", ensure_exists=True)
    folder = cache / hashlib.sha256(inputs).hexdigest()[:16]
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch, "libraries")
            built.mkdir()
            _compile(tensorflow, built)
            with contextlib.suppress(OSError):  # Another process was faster.
                built.rename(folder)
    return folder
