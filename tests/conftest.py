import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("helpers", "worlds")


def pytest_addoption(parser):
    parser.addoption(
        "--matrix", action="store_true", help="compare every layout with one device, not a sample"
    )


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """A cache of the suite's own, no GPUs, and the test models importable in ranks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MGPU_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data is not in ../shared/data")
    return folder
