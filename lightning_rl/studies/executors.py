"""Where cells run: in processes on this machine, or on a Ray cluster."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError, first_line, require
from lightning_rl.machine import CORES, usable_cores
from lightning_rl.studies.cell_process import LOG, MAX_RESTARTS, CellProcess, start_importing

_WORKER_POLL_SECONDS = 0.1


class Executor:
    """Runs cells, `jobs` at a time."""

    jobs: int

    @staticmethod
    def prepare() -> None:
        """Begin what can be done while the cells are checked."""

    def start(self, folder: Path, threads: int | None) -> None:
        """Start the cell in `folder`. `threads` is its own setting, if it has one."""
        raise NotImplementedError

    def status(self, folder: Path) -> int | None:
        """The cell's exit status, given once, or None while it runs."""
        raise NotImplementedError

    def stop(self, folder: Path) -> None:
        """Have a cell save and stop, and wait until it has."""
        raise NotImplementedError

    def close(self) -> None:
        """Have every cell save and stop, and wait until they have."""
        raise NotImplementedError


class Local(Executor):
    """Splits this machine's cores and GPUs among the jobs."""

    def __init__(self, jobs: int) -> None:
        import torch

        self.jobs = jobs
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        gpus = range(torch.cuda.device_count())
        self._gpus = [visible[index] if visible[0] else str(index) for index in gpus]
        self._running: dict[Path, tuple[int, CellProcess]] = {}

    @staticmethod
    def prepare() -> None:
        start_importing()

    def share(self, slot: int) -> dict[str, str]:
        """The environment variables that confine one job to its share."""
        cores = str(max(1, usable_cores() // self.jobs))
        gpus = self._gpus[slot % max(1, len(self._gpus)) :: self.jobs]
        return {
            CORES: cores,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or cores,
            **({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}),
        }

    def start(self, folder: Path, threads: int | None) -> None:
        slot = min(set(range(self.jobs)) - {slot for slot, _ in self._running.values()})
        self._running[folder] = (slot, CellProcess(folder, self.share(slot), start_importing()))

    def status(self, folder: Path) -> int | None:
        status = self._running[folder][1].status()
        if status is not None:
            self.stop(folder)
        return status

    def stop(self, folder: Path) -> None:
        self._running.pop(folder)[1].stop()

    def close(self) -> None:
        for _, process in self._running.values():
            process.ask_to_stop()
        for _, process in self._running.values():
            process.stop()


class OnRay(Executor):
    """Ray runs a lost worker's task again, and the cell then resumes from its checkpoint."""

    def __init__(self, address: str, jobs: int | None) -> None:
        self._ray: Any = require("ray", "--ray", "ray")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        self._connected_here = not self._ray.is_initialized()
        try:
            if self._connected_here:
                self._ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"--ray: cannot join {address}: {first_line(error)}") from error
        resources = self._ray.cluster_resources()
        self._gpus = 1 if resources.get("GPU") else 0
        self.jobs = jobs or max(1, int(resources.get("GPU") or resources.get("CPU", 1)))
        self._task = self._ray.remote(max_retries=MAX_RESTARTS)(_run_on_worker)
        self._running: dict[Path, Any] = {}

    def start(self, folder: Path, threads: int | None) -> None:
        task = self._task.options(num_cpus=threads or 1, num_gpus=self._gpus)
        self._running[folder] = task.remote(folder.resolve(), threads or 1)

    def status(self, folder: Path) -> int | None:
        if not self._ray.wait([self._running[folder]], timeout=0)[0]:
            return None
        try:
            return int(self._ray.get(self._running.pop(folder)))
        except self._ray.exceptions.RayError as error:
            with (folder / LOG).open("a", encoding="utf-8") as log:
                print(
                    f"error: Ray could not run the cell: {' '.join(str(error).split())[-250:]}",
                    file=log,
                )
            return 1

    def stop(self, folder: Path) -> None:
        self._interrupt([self._running.pop(folder)])

    def close(self) -> None:
        self._interrupt(list(self._running.values()))
        if self._connected_here:
            self._ray.shutdown()

    def _interrupt(self, tasks: list[Any]) -> None:
        # With `force`, or once this job has left the cluster, Ray would kill a cell unsaved.
        for task in tasks:
            self._ray.cancel(task)
        self._ray.wait(tasks, num_returns=len(tasks))


def _run_on_worker(folder: Path, threads: int) -> int:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} must be on a file system that all nodes share")
    # `ray.cancel` calls this handler. Below a background job, the worker would have none.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = CellProcess(folder, dict.fromkeys((CORES, "OMP_NUM_THREADS"), str(threads)))
    try:
        # `ray.cancel` raises KeyboardInterrupt here, but cannot break into a system call.
        while (status := process.status()) is None:
            time.sleep(_WORKER_POLL_SECONDS)
        return status
    finally:
        process.stop()


@contextlib.contextmanager
def open_executor(jobs: int | None, ray: str | None) -> Iterator[Executor]:
    """An executor whose cells are stopped and saved however the block ends, SIGTERM included."""
    if ray is not None and ray.strip().lower() == "local":  # Ray would start a cluster, open to all
        raise InputError("--ray: joins a cluster by its address. On one machine, use --jobs.")
    executor = OnRay(ray, jobs) if ray else Local(jobs or 1)
    on_main = threading.current_thread() is threading.main_thread()
    # A script's background job starts with SIGINT ignored. Like `fit`, this obeys it all the same.
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    previous = {number: signal.signal(number, _exit) for number in numbers}
    try:
        yield executor
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        executor.close()


def _exit(number: int, frame: Any) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
