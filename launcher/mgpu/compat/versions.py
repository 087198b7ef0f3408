"""The releases of TensorFlow, Keras and NCCL that mgpu works with. Free of all three."""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from mgpu.errors import InputError

_OLDEST_NCCL = Version("2.23")
"""It has added `ncclCommInitRankScalable`, with which nccl4py opens a communicator."""


def installed_version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def is_installed(package: str, releases: str) -> bool:
    """Whether the installed release is among these, which are written as pip takes them."""
    version = installed_version(package)
    return version is not None and SpecifierSet(releases).contains(version, prereleases=True)


def require_working_nccl() -> None:
    """The system's own NCCL has no version that pip knows, and is checked by its first call."""
    library = installed_version("nvidia-nccl-cu12")
    if library and Version(library) < _OLDEST_NCCL:
        raise InputError(
            f"nccl4py {installed_version('nccl4py')} cannot work with NCCL {library}. "
            f"Install nvidia-nccl-cu12 {_OLDEST_NCCL} or later, as `pip install '.[cuda]'` does."
        )
