"""Building Horovod's last release, from 2023, against today's TensorFlow."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from mgpu.cluster import mpi
from mgpu.errors import MgpuError
from mgpu.files import cache_path
from mgpu.limits import core_count

_RELEASE = "horovod==0.28.1"
_NEEDS = ["setuptools", "wheel", "cffi", "cloudpickle", "packaging", "psutil", "pyyaml"]
_CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
_CAPABILITIES = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST", "75,80,86,89,90")
_PIP = [sys.executable, "-m", "pip"]

_PATCHES = [
    # Horovod's XLA ops need headers that have moved. mgpu keeps collectives outside XLA anyway.
    ("horovod/tensorflow/CMakeLists.txt", 'tensorflow/xla_mpi_ops.cc")', 'tensorflow/mpi_ops.cc")'),
    # TensorFlow no longer exports this function.
    (
        "horovod/tensorflow/mpi_ops.cc",
        "#endif // HAVE_GPU\n",
        "GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}\n#endif // HAVE_GPU\n",
    ),
    # Current CUDA headers need C++17.
    ("horovod/common/ops/cuda/CMakeLists.txt", "CMAKE_CUDA_STANDARD 11", "CMAKE_CUDA_STANDARD 17"),
]


def _nccl_folder() -> Path | None:
    """NCCL from the `cuda` extra, if there is also a CUDA compiler to build against it."""
    folder = Path(sysconfig.get_path("purelib"), "nvidia", "nccl")
    return folder if folder.is_dir() and (_CUDA / "bin" / "nvcc").exists() else None


def _site_mpi() -> list[str]:
    """The folder with the programs of the MPI that takes the wheel's place, if there is one."""
    return [str(Path(mpi.program()).parent)] if os.environ.get(mpi.SITE) else []


def _environment(nccl: Path | None, scratch: Path) -> dict[str, str]:
    settings = {f"HOROVOD_WITH_{part}": "1" for part in ("TENSORFLOW", "MPI")}
    settings |= {f"HOROVOD_WITHOUT_{part}": "1" for part in ("GLOO", "PYTORCH", "MXNET")}
    # CMake takes the first MPI on the path.
    settings["PATH"] = os.pathsep.join([*_site_mpi(), sysconfig.get_path("scripts"), *os.get_exec_path()])
    settings["MAKEFLAGS"] = f"-j{core_count()}"
    if nccl:
        (scratch / "libnccl.so").symlink_to(nccl / "lib" / "libnccl.so.2")  # The name that CMake looks for.
        settings |= {
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_CUDA_HOME": str(_CUDA),
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_NCCL_INCLUDE": str(nccl / "include"),
            "HOROVOD_NCCL_LIB": str(scratch),
            "LDFLAGS": f"-Wl,-rpath,{nccl / 'lib'}",
            "HOROVOD_BUILD_CUDA_CC_LIST": _CAPABILITIES,
        }
    return dict(os.environ) | settings


def install(tell: Callable[[str], None]) -> None:
    nccl = _nccl_folder()
    # The wheel's run path points into this environment, so it is cached for this environment alone.
    cuda = (nccl, _CUDA.resolve(), _CAPABILITIES) if nccl else None
    target = (sys.prefix, sys.version, version("tensorflow"), cuda)
    wheels = cache_path("horovod", _RELEASE, _PATCHES, *target, *_site_mpi())
    log = wheels.with_suffix(".log")

    def run(*command: str | Path, environment: dict[str, str] | None = None) -> None:
        with log.open("a") as file:
            if subprocess.run(command, env=environment, stdout=file, stderr=file).returncode:
                ending = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
                raise MgpuError(
                    f"{ending}\nHorovod could not be built. It needs a C++ compiler, make and cmake. "
                    f"The whole log is {log}."
                )

    run(*_PIP, "install", *_NEEDS)
    if not any(wheels.glob("*.whl")):
        tell(f"Building Horovod for {'CUDA and NCCL' if nccl else 'MPI on the host'}. This takes minutes.")
        with tempfile.TemporaryDirectory() as folder:
            scratch, plain = Path(folder), ["--no-deps", "--no-build-isolation"]
            run(*_PIP, "download", *plain, "--no-binary", "horovod", "--dest", scratch, _RELEASE)
            shutil.unpack_archive(next(scratch.glob("*.tar.gz")), scratch / "source")
            source = next((scratch / "source").iterdir())
            for name, old, new in _PATCHES:
                (source / name).write_text((source / name).read_text().replace(old, new, 1))
            environment = _environment(nccl, scratch)
            run(*_PIP, "wheel", *plain, "--wheel-dir", wheels, source, environment=environment)
    run(*_PIP, "install", "--no-deps", "--force-reinstall", next(wheels.glob("*.whl")))
    check = f"import horovod.tensorflow as h; assert h.mpi_built() and bool(h.nccl_built()) is {bool(nccl)}"
    run(sys.executable, "-c", check)
    tell("Horovod is installed, and imports.")
