"""Signals only raise a flag. The loop saves at the next batch boundary."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from lightning_rl.errors import notice

_REQUEUE = getattr(signal, "SIGUSR1", None)


def slurm_job() -> str | None:
    """This process's Slurm job, if it is in one."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


class Signals:
    """`received` is the number of the first signal that asked to stop, or 0."""

    def __init__(self) -> None:
        self.received = 0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Catch Ctrl-C and SIGTERM, and under Slurm also SIGUSR1."""
        numbers = [signal.SIGINT, signal.SIGTERM, *([_REQUEUE] if _REQUEUE and slurm_job() else [])]
        on_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._handle) for number in numbers if on_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: Any) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for a stuck environment
        self.received = self.received or number


def leave(number: int, first_rank: bool) -> BaseException:
    """What ends the program once the run is saved. Slurm's signal requeues the job first."""
    if number == _REQUEUE and first_rank and (job := slurm_job()):
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            notice(f"The run is saved, but Slurm job {job} was not requeued: {error}")
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
