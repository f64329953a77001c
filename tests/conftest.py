import gc
import os
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side
_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))  # for child processes
for name in ("DISPLAY", "WAYLAND_DISPLAY", "SLURM_JOB_ID"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


def pytest_collection_finish():
    """The libraries' objects live to the end, so no garbage collection needs to visit them."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, help="repeat each selected test with this many seeds")
    parser.addoption("--first-seed", type=int, default=0, help="the first of those seeds")


def pytest_generate_tests(metafunc):
    if count := metafunc.config.getoption("seeds"):
        first = metafunc.config.getoption("first_seed")
        metafunc.parametrize("run_seed", range(first, first + count), indirect=True)


@pytest.fixture(autouse=True)
def run_seed(request, monkeypatch):
    """The seed of every Trainer that is given none: 0, or each of `--seeds` in turn."""
    if hasattr(request, "param"):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(request.param))
    return getattr(request, "param", 0)
