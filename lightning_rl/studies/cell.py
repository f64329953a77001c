"""One cell in a process of its own: `python -m lightning_rl.studies.cell FOLDER`."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from lightning_rl.errors import InputError, RunError
from lightning_rl.runs.atomic import write_text, writing
from lightning_rl.runs.run_folder import FORMAT, lock_folder
from lightning_rl.settings import layers
from lightning_rl.settings.config_file import dump_yaml
from lightning_rl.studies.plan import Cell

SETTINGS = "cell.yaml"
NAMES = "cell.json"
LOG = "cell.log"
_HANDOVER_SECONDS = 120


def write_cell(cell: Cell, folder: Path) -> None:
    """Put into a cell's folder all that a worker needs."""
    write_text(folder / SETTINGS, dump_yaml(layers.merge(cell.assignments)))
    write_text(folder / NAMES, json.dumps({"format": FORMAT, "variant": cell.variant}) + "\n")


def start_cell(folder: Path, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    """Start a cell. It saves and stops when its standard input closes, so it is never orphaned."""
    with writing(folder / LOG), (folder / LOG).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-m", __name__, str(folder)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, **environment},
            start_new_session=True,
        )


def failure_of(folder: Path, status: int) -> str:
    """Why a cell ended with a status other than 0."""
    log = folder / LOG
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    cause = lines[-1] if lines and status > 0 else f"killed (status {status})"
    return f"{cause.removeprefix('error: ')[:300]} See {log}"


def run_cell(folder: Path) -> None:
    """Train the cell in this process."""
    # The process that had this cell before may still be saving it.
    if os.environ.get("LOCAL_RANK", "0") == "0":
        lock_folder(folder, "run_dir", _HANDOVER_SECONDS).release()

    from lightning_rl.training.command_line import Job

    Job([*layers.from_file(folder / SETTINGS), layers.Assignment("run_dir", str(folder))]).fit()


def _stop_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        run_cell(Path(sys.argv[1]))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
