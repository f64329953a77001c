import pytest

from lightning_rl.studies import executors, running, tuning
from tests.studies.plans import InProcess


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(executors, "Local", InProcess)
    for module in (running, tuning):
        monkeypatch.setattr(module, "POLL_SECONDS", 0)
