"""Environments in worker processes that fail loudly and never outlive the trainer."""

import contextlib
import functools
import itertools
import multiprocessing
import multiprocessing.connection
import pickle
import signal
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import clear_mpi_env_vars

from lightning_rl.envs.backends.env_group import EnvGroup
from lightning_rl.envs.backends.step_buffers import StepBuffers
from lightning_rl.envs.backends.worker_process import STEP, pack_job, serve
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.step import Step
from lightning_rl.errors import RunError
from lightning_rl.process_state import main_hidden, safe_path_for_children

DEFAULT_TIMEOUT = 300.0
_FIRST_RESET_TIMEOUT = 30.0  # at least, since it may load a scene
_CLOSE_TIMEOUT = 2.0


class _Process(NamedTuple):
    """A worker, as the trainer sees it."""

    share: range
    process: Any
    pipe: Any
    busy_with: Any


class Workers(EnvGroup):
    """Processes that each step some of the environments. Arrays pass through shared memory.

    Args:
        config: Builds each environment.
        spaces: The observation space and the action space of one environment.
        count: How many environments there are.
        processes: How many workers share them. No result depends on it.
        log_info: The keys of `info` to keep.
        options: The last arguments of `SingleEnv`.
        timeout: Seconds after which an environment that is silent in a step counts as hung.
    """

    def __init__(
        self,
        config: EnvConfig,
        spaces: tuple[Space[Any], Space[Any]],
        count: int,
        processes: int,
        log_info: Sequence[str],
        options: tuple[str | None, bool, bool],
        timeout: float | None,
    ) -> None:
        # A forked child would inherit torch's threads, OpenGL contexts and the run's lock.
        context = multiprocessing.get_context("spawn")
        shared = functools.partial(context.RawArray, "b")
        super().__init__(StepBuffers(*spaces, count, log_info, shared))
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._workers: list[_Process] = []
        # A restore may repeat the actions of a long episode.
        self._allowed_once = {"reset": _FIRST_RESET_TIMEOUT, "restore": DEFAULT_TIMEOUT}
        job = pack_job(config, (*spaces, count, log_info), options)
        bounds = [count * part // processes for part in range(processes + 1)]
        try:
            with main_hidden(), clear_mpi_env_vars(), safe_path_for_children():
                for share in itertools.starmap(range, itertools.pairwise(bounds)):
                    (ours, theirs), busy_with = context.Pipe(), context.RawValue("q", share.start)
                    arguments = (share, theirs, self.buffers.memory, busy_with)
                    process = context.Process(target=serve, args=arguments, daemon=True)
                    process.start()
                    theirs.close()
                    self._workers.append(_Process(share, process, ours, busy_with))
            self._exchange("start-up", [pickle.dumps(("build", job))] * processes, None)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *columns: Sequence[Any] | np.ndarray) -> list[Any]:
        messages = [
            cloudpickle.dumps((method, *(column[share.start : share.stop] for column in columns)))
            for share, *_ in self._workers
        ]
        timeout = max(self._timeout, self._allowed_once.pop(method, 0))
        return self._exchange(method, messages, timeout)

    def step(self, actions: np.ndarray) -> Step:
        self.buffers.actions[...] = self.buffers.as_array(actions)
        self._exchange("step", [STEP] * len(self._workers), self._timeout)
        return self.buffers.take()

    def close(self) -> None:
        """Ask each worker to close its environments, and kill those that do not."""
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.pipe.send_bytes(pickle.dumps(("close",)))
        for worker in self._workers:
            _wait(worker, worker.process.sentinel, _CLOSE_TIMEOUT)
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
        self._workers = []

    def _exchange(self, method: str, messages: Sequence[bytes], timeout: float | None) -> list[Any]:
        """Send each worker its message, wait for all the answers, and raise the first error."""
        answers = []
        try:
            for worker, message in zip(self._workers, messages, strict=True):
                worker.pipe.send_bytes(message)
            for worker in self._workers:
                if timeout and not _wait(worker, worker.pipe, timeout):
                    raise self._hung(worker, method, timeout)
                if (answer := worker.pipe.recv_bytes()) != STEP:
                    answers.append(pickle.loads(answer))
        except (EOFError, ConnectionError) as error:
            raise _died(worker, method) from error
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return [result for answer in answers for result in answer]

    def _hung(self, first: _Process, method: str, timeout: float) -> RunError:
        later = self._workers[self._workers.index(first) + 1 :]
        silent = [first, *(worker for worker in later if not worker.pipe.poll())]
        for worker in silent:
            worker.process.kill()
        which = ", ".join(str(worker.busy_with.value) for worker in silent)
        return RunError(
            f"The worker of environment {which} hangs in {method}: no answer in {timeout:g} s. "
            "Raise data.step_timeout if it is just slow."
        )


def _wait(worker: _Process, ready: Any, timeout: float) -> bool:
    """Wait for a pipe or an exit. False once one environment has taken longer than `timeout`."""
    before = worker.share.start
    while not multiprocessing.connection.wait([ready], timeout):
        if (now := worker.busy_with.value) == before:
            return False
        before = now
    return True


def _died(worker: _Process, method: str) -> RunError:
    worker.process.join(5)
    code = worker.process.exitcode
    cause = f"killed by {signal.Signals(-code).name}" if code and code < 0 else f"exit {code}"
    return RunError(
        f"The worker of environment {worker.busy_with.value} died in {method} ({cause})."
    )
