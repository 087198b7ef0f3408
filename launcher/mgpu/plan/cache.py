"""Profiles, rates and plans, each kept only for as long as all that it was made from stays the same."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

import mgpu
from mgpu.data.prepared import Prepared
from mgpu.errors import InputError, MgpuError
from mgpu.files import cache_path, write_whole
from mgpu.plan.hardware import Hardware
from mgpu.plan.inputs import Inputs, file_stamp
from mgpu.plan.problem import Problem
from mgpu.plan.profile import Profile, Rates
from mgpu.plan.profiler import ProfileRequest
from mgpu.recipe.load import Recipe
from mgpu.recipe.settings import Precision
from mgpu.worker.device_setup import fast_kernels

Entry = TypeVar("Entry", bound=BaseModel)

_PACKAGE = Path(mgpu.__file__).parent


class Survey(BaseModel):
    """A model's profile, with the files and variables that tracing it read."""

    profile: Profile
    inputs: Inputs

    def own_modules(self) -> list[Path]:
        """The Python files that the model loaded, apart from mgpu's and the installed packages'."""
        installed = [_PACKAGE, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
        prefixes = tuple(f"{folder}{os.sep}" for folder in installed)
        names = (name for name in self.inputs.files if name.endswith(".py") and not name.startswith(prefixes))
        return sorted(filter(Path.is_file, map(Path, names)))


def read(path: Path, kind: type[Entry]) -> Entry | None:
    """None if the entry is missing or damaged."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _own_code() -> list[str]:
    return [file_stamp(path) for path in sorted(_PACKAGE.rglob("*.py"))]


def plan_path(problem: Problem, hardware: Hardware) -> Path:
    """The search sees nothing but these two, and the problem holds the whole profile and the rates."""
    return cache_path("plans", _own_code(), repr(problem), repr(hardware))


def rates_path(cores: int, precision: str) -> Path:
    """Where this processor's rates lie, as timed on that many cores."""
    processor = sorted(set(re.findall(r"(?m)^(?:model name|CPU part).*", Path("/proc/cpuinfo").read_text())))
    kernels = version("tensorflow"), fast_kernels()
    return cache_path("rates", _own_code(), platform.node(), processor, kernels, cores, precision)


def surveyed(
    recipe: Recipe, data: Prepared, precision: Precision, fuse: bool, cores: list[int], timed: bool
) -> tuple[Survey, Rates | None]:
    """The model's survey and, if `timed`, the rates of those cores."""
    sections = recipe.sections()
    # The same name can mean another module in another environment, or under another search path.
    task = sys.modules[type(recipe.task()).__module__]
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search_path = [os.path.abspath(entry) for entry in entries if entry]
    origin = sys.prefix, _PACKAGE, task.__file__, search_path
    path = cache_path("profiles", origin, sections["model"], sections["data"], data.digest, precision, fuse)
    survey = read(path, Survey)
    if survey and not survey.inputs.unchanged():
        survey = None
    timings = rates_path(len(cores), precision) if timed else None
    if timings and not read(timings, Rates):
        timings.unlink(missing_ok=True)
    if not survey or (timings and not timings.exists()):
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            profile, log = Path(scratch, "profile"), Path(scratch, "inputs")
            request = ProfileRequest(
                recipe=sections,
                data=data.folder,
                precision=precision,
                fuse=fuse,
                cores=cores,
                profile=path if survey else profile,
                rates=timings,
            )
            _run_survey(request, log)
            if not survey:
                traced = Profile.model_validate_json(profile.read_bytes())
                survey = Survey(profile=traced, inputs=Inputs.from_log(log))
                write_whole(path, survey.model_dump_json())
    return survey, read(timings, Rates) if timings else None


def _run_survey(request: ProfileRequest, log: Path) -> None:
    command = [sys.executable, "-P", "-m", "mgpu.plan.inputs", str(log)]
    # Tracing imports the engine, and so MPI. In a task of srun, starting MPI would wait for the other tasks.
    environment = os.environ | {"MPI4PY_RC_INITIALIZE": "false"}
    text = request.model_dump_json()
    result = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
    if result.returncode == InputError.exit_status:
        raise InputError(result.stdout.strip())
    if result.returncode:
        raise MgpuError(f"The model could not be traced:\n{result.stderr[-3000:]}")
