"""A cell's process. The quick tests run a short script in place of training."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from lightning_rl.studies import cell_process, executors
from tests.runs import finish, spawn
from tests.studies.plans import BRIEF, written

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SAVES_ON_SIGTERM = """
import os, signal, sys, time

def save(*_):
    print("saved")
    sys.exit(143)

signal.signal(signal.SIGTERM, save)
{before}
open("ready", "w").close()
for _ in range(6000):
    time.sleep(0.01)
"""


@pytest.fixture
def run_instead(monkeypatch):
    monkeypatch.setattr(cell_process, "PROGRAM", "instead")
    monkeypatch.syspath_prepend(Path.cwd())
    return Path("instead.py").write_text


def wait_for_handler(*_):
    while not Path("ready").exists():
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("ending", "status", "starts"),
    [
        ("os._exit(143 if first else 0)", 0, 2),
        ("first and os.kill(os.getpid(), 15)", 0, 2),
        ("os._exit(143)", 143, 3),
        ("os._exit(1)", 1, 1),
    ],
    ids=["saved", "still starting", "every time", "failed"],
)
def test_a_cell_that_a_signal_stopped_is_resumed(ending, status, starts, run_instead, monkeypatch):
    monkeypatch.setattr(cell_process, "MAX_RESTARTS", 2)
    run_instead(f"import os; first = not os.fstat(1).st_size; os.write(1, b'.'); {ending}")
    executor = executors.Local(1)
    executor.start(Path(), None)
    while (found := executor.status(Path())) is None:
        time.sleep(0.01)
    assert (found, Path("cell.log").read_text()) == (status, "." * starts)


@pytest.mark.parametrize(
    "before", ["", "sys.platform = 'win32'; os.kill = lambda *_: os._exit(15)"], ids=["", "Windows"]
)
def test_closing_an_executor_lets_its_cells_save(before, run_instead):
    run_instead(SAVES_ON_SIGTERM.format(before=before))
    executor = executors.Local(1)
    executor.start(Path(), None)
    wait_for_handler()
    executor.close()
    assert Path("cell.log").read_text() == "saved\n"


def test_a_cancelled_ray_task_lets_its_cell_save(run_instead, monkeypatch):
    run_instead(SAVES_ON_SIGTERM.format(before=""))
    monkeypatch.setattr(
        cell_process.CellProcess,
        "status",
        lambda _: wait_for_handler() or signal.default_int_handler(2, None),
    )
    with pytest.raises(KeyboardInterrupt):
        executors._run_on_worker(Path(), 1)
    assert Path("cell.log").read_text() == "saved\n"


def test_a_cell_starts_with_its_imports_done_and_ends_as_a_program_does(run_instead, monkeypatch):
    executors.Local.prepare()
    monkeypatch.setenv("SET_LATER", "yes")
    run_instead(
        "import atexit, os, sys; atexit.register(print, 'ended')\n"
        "print('lightning' in sys.modules, os.environ['SET_LATER'], os.getenv('PYTHONSAFEPATH'))"
    )
    executor = executors.Local(1)
    executor.start(Path(), None)
    while executor.status(Path()) is None:
        time.sleep(0.01)
    assert Path("cell.log").read_text() == "True yes None\nended\n"


def test_a_name_outside_ascii_is_written_and_printed_in_an_ascii_locale():
    Path("größe.yaml").write_text("model: A2C")
    script = f"""
from pathlib import Path
from lightning_rl.cli.printing import print_any_text
from lightning_rl.studies.cell import read_variant, write_cell
from lightning_rl.studies.plan import plan_study
(cell,) = plan_study({ {"variants": {"学習": {"base": ["größe.yaml"]}}}!a}, Path("s.yaml"))
write_cell(cell, cell.folder)
print_any_text()
print(read_variant(cell.folder), cell.folder)
"""
    environment = {**os.environ, **ASCII_LOCALE}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert printed.decode() == "学習 学習/größe/seed_0\n"
    assert Path("学習/größe/seed_0/cell.yaml").exists()


@pytest.mark.slow
def test_studies_searches_and_reports_take_any_name_in_an_ascii_locale():
    def run(*words):
        return finish(spawn(*words, env=ASCII_LOCALE, encoding="utf-8"))

    assert "report 'süß'" in run("study", *written(set=BRIEF, variants={"größe": None}), "süß")
    Path("süß/leer").mkdir()
    Path("süß/leer/config.yaml").write_text(yaml.safe_dump({"seed_everything": 1}))
    Path("süß/leer/evaluations.csv").touch()
    assert "| größe |" in run("report", "süß", "--output", "süß/bild")
    assert "süß/leer" in Path("süß/bild/summary.md").read_text("utf-8")
    search = written(set=BRIEF, trials=1, search={"model.gamma": [0.5]})
    assert "ähnlich/best.yaml" in run("tune", *search, "ähnlich")
    assert Path("süß/größe/seed_0/last.ckpt").exists() and Path("ähnlich/optuna.db").exists()
