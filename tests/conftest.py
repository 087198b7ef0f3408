import itertools
import os
from pathlib import Path
from typing import get_args

import mpi4py
import pytest

from mgpu.plan.cache import rates_path
from mgpu.plan.profile import Rates
from mgpu.recipe.settings import Precision

pytest.register_assert_rewrite("helpers", "worlds")


mpi4py.rc.initialize = False  # Some tests import the engine, but only the ranks that they start use MPI.


def pytest_addoption(parser):
    parser.addoption(
        "--matrix", action="store_true", help="compare every layout with one device, not a sample"
    )
    parser.addoption("--slow", action="store_true", help="run the files that are otherwise left out")
    parser.addoption("--brief", action="store_true", help="launch each script once, not under two layouts")


SLOW = [
    "clusters",
    "drawn_models",
    "equality",
    "faults",
    "fine_tuning",
    "gpu",
    "gpu_inference",
    "gpu_plans",
    "planner",
    "relaunch",
    "scoring",
    "script_restarts",
    "scripts",
    "trained",
    "transfers",
]
"""These files run with `--slow`, or when they are named. They would take the suite past ten minutes."""


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if item.get_closest_marker("matrix") and not config.getoption("matrix"):
            return False
        is_slow = item.path.stem.removeprefix("test_") in SLOW
        return config.args_source == config.ArgsSource.ARGS or is_slow == config.getoption("slow")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """A cache of the suite's own, no GPUs, and the test models importable in ranks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MGPU_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        _fix_rates()
        yield


def _fix_rates():
    """The planner would otherwise time this machine, and tests would meet other layouts on other machines."""
    rates = Rates(
        calls=3.2e-5,
        operations=6.4e-7,
        kernels=9.4e-6,
        flops=4.1e-12,
        matrix_elements=2.1e-10,
        kernel_elements=3e-10,
        bytes=2.3e-11,
        transfers=4e-4,
        transfer_bytes=5.7e-11,
    )
    for cores, precision in itertools.product(range(1, os.cpu_count() + 1), get_args(Precision)):
        rates_path(cores, precision).write_text(rates.model_dump_json())


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data is not in ../shared/data")
    return folder
