"""One cell in a process of its own, which on Linux is forked from one that has done the imports."""

import atexit
import contextlib
import multiprocessing
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

from lightning_rl.process_state import main_hidden, safe_path_for_children
from lightning_rl.storage.atomic import writing

LOG = "cell.log"
MAX_RESTARTS = 10
PROGRAM = "lightning_rl.studies.cell"
"""The module that is run with the cell's folder. Lightning starts further ranks the same way."""

# A cell that has saved exits with 128 + N. One that was still starting dies of the signal.
_INTERRUPTED = {status for n in (signal.SIGINT, signal.SIGTERM) for status in (128 + n, -n)}


def start_importing() -> str:
    """Start the process that cells are forked from, and return multiprocessing's name for it."""
    if sys.platform != "linux":  # elsewhere a fork after torch's import is unsafe, or impossible
        return "spawn"
    forkserver.set_forkserver_preload(["lightning_rl.studies.preloaded"])
    with safe_path_for_children():
        forkserver.ensure_running()
    return "forkserver"


class CellProcess:
    """A running cell. It saves and stops when its pipe closes, so it is never orphaned."""

    def __init__(self, folder: Path, variables: Mapping[str, str], method: str = "spawn") -> None:
        self._folder, self._variables = folder, {**os.environ, **variables}
        self._context: Any = multiprocessing.get_context(method)
        self._restarts = 0
        self._start()

    def status(self) -> int | None:
        """The exit status, or None while it runs. A cell that someone else stopped is resumed."""
        status: int | None = self._process.exitcode
        if status is not None:
            self.ask_to_stop()  # to close the pipe
        if status in _INTERRUPTED and self._restarts < MAX_RESTARTS:
            self._restarts += 1
            self._start()
            return None
        return status

    def ask_to_stop(self) -> None:
        """Have it save and stop, without waiting for that."""
        self._pipe.close()

    def stop(self) -> None:
        """Have it save and stop, and wait until it has."""
        self.ask_to_stop()
        self._process.join()

    def _start(self) -> None:
        with writing(self._folder / LOG):
            (self._folder / LOG).touch()
        theirs, self._pipe = self._context.Pipe(duplex=False)
        arguments = (PROGRAM, self._folder, self._variables, theirs)
        self._process = self._context.Process(target=_run, args=arguments)
        with main_hidden(), safe_path_for_children(), theirs:
            self._process.start()


def stop_after(wait: Callable[[], object]) -> None:
    """Send this process SIGTERM once `wait` has returned."""

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            wait()
        if sys.platform == "win32":  # where `os.kill` ends a process without running its handler
            signal.raise_signal(signal.SIGTERM)
        else:  # this also wakes the main thread from a system call
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()


def _run(program: str, folder: Path, variables: Mapping[str, str], pipe: Any) -> None:
    """What `python -m PROGRAM FOLDER` would do, with its output in the cell's log."""
    if sys.platform != "win32":
        os.setsid()  # Ctrl-C reaches the study, which then asks its cells to stop
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(variables)
    with (folder / LOG).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    stop_after(pipe.recv_bytes)
    sys.argv = [program, str(folder)]
    try:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them, and trackers finish there
