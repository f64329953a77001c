import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side
for name in ("DISPLAY", "WAYLAND_DISPLAY", "SLURM_JOB_ID"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
