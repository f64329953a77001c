"""One cell in a process of its own: `python -m lightning_rl.studies.cell FOLDER`."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil

from lightning_rl.config import merging
from lightning_rl.config.config_file import dump_yaml
from lightning_rl.errors import InputError, RunError
from lightning_rl.process_state import forget_safe_path, safe_path_for_children
from lightning_rl.storage.atomic import write_text, writing
from lightning_rl.storage.run_folder import FORMAT, RunFolder, lock_folder, refuse_links_out
from lightning_rl.studies.plan import Cell

SETTINGS = "cell.yaml"
NAMES = "cell.json"
LOG = "cell.log"
MAX_RESTARTS = 10
_HANDOVER_SECONDS = 120
_COMMAND = (sys.executable, "-m", __name__)
# A cell that has saved exits with 128 + N. One that was still starting dies of the signal.
_INTERRUPTED = {status for n in (signal.SIGINT, signal.SIGTERM) for status in (128 + n, -n)}


def write_cell(cell: Cell, folder: Path) -> None:
    """Put into a cell's folder all that a worker needs."""
    refuse_links_out(folder)
    write_text(folder / SETTINGS, dump_yaml(merging.merge(cell.assignments)))
    write_variant(folder, cell.variant)


def write_variant(folder: Path, variant: str | None) -> None:
    """Record the name that legends give this run."""
    write_text(folder / NAMES, json.dumps({"format": FORMAT, "variant": variant}) + "\n")


def read_variant(folder: Path) -> str | None:
    """The name that legends give this run, if it is a cell of a variant."""
    try:
        return json.loads((folder / NAMES).read_text(encoding="utf-8"))["variant"]
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / NAMES} is damaged. Delete it to go on.") from error


class CellProcess:
    """A running cell. It saves and stops when its standard input closes, so is never orphaned."""

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        with safe_path_for_children():
            self._folder, self._environment = folder, {**os.environ, **environment}
        self._restarts = 0
        self._process = self._start()

    def status(self) -> int | None:
        """The exit status, or None while it runs. A cell that someone else stopped is resumed."""
        status = self._process.poll()
        if status is not None:
            self.ask_to_stop()  # to close the pipe
        if status in _INTERRUPTED and self._restarts < MAX_RESTARTS:
            self._restarts += 1
            self._process = self._start()
            return None
        return status

    def ask_to_stop(self) -> None:
        """Have it save and stop, without waiting for that."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def stop(self) -> None:
        """Have it save and stop, and wait until it has."""
        self.ask_to_stop()
        self._process.wait()

    def _start(self) -> "subprocess.Popen[bytes]":
        with writing(self._folder / LOG), (self._folder / LOG).open("ab") as log:
            return subprocess.Popen(
                [*_COMMAND, str(self._folder)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )


def has_failed(folder: Path, status: int) -> bool:
    """Whether a cell's process ended in any way but at the run's end or its `max_time`."""
    return bool(status) or RunFolder(folder).record().get("status") not in ("finished", "stopped")


def failure_of(folder: Path, status: int) -> str:
    """Why a cell `has_failed`."""
    if not status:
        return f"Its process ended before the run did, as after os._exit(0). See {folder / LOG}"
    log = folder / LOG
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    cause = lines[-1] if lines and status > 0 else f"killed (status {status})"
    return f"{cause.removeprefix('error: ')[:300]} See {log}"


def run_cell(folder: Path) -> None:
    """Train the cell in this process."""
    # The process that had this cell before may still be saving it.
    if _is_first_rank():
        lock_folder(folder, "run_dir", _HANDOVER_SECONDS).release()

    from lightning_rl.training.command_line import Job

    Job([*merging.from_file(folder / SETTINGS), merging.Assignment("run_dir", str(folder))]).fit()


def stop_with_parent() -> None:
    """Send this process SIGTERM once its input closes or, on a later rank, the first has ended."""
    # On Windows, loading a library or starting a process hangs while a thread is reading the
    # standard input. So the pipe moves to a descriptor that nothing else knows.
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    wait = (lambda: os.read(pipe, 1)) if _is_first_rank() else psutil.Process(os.getppid()).wait
    threading.Thread(target=_terminate_after, args=[wait], daemon=True).start()


def _terminate_after(wait: Callable[[], object]) -> None:
    wait()
    if sys.platform == "win32":  # where `os.kill` ends a process without running its handler
        signal.raise_signal(signal.SIGTERM)
    else:  # this also wakes the main thread from a system call
        os.kill(os.getpid(), signal.SIGTERM)


def _is_first_rank() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


if __name__ == "__main__":
    stop_with_parent()
    forget_safe_path()
    try:
        run_cell(Path(sys.argv[1]))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
