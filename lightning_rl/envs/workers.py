"""Environments in worker processes that fail loudly and never outlive the trainer."""

import contextlib
import functools
import multiprocessing
import signal
import sys
import time
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import clear_mpi_env_vars

from lightning_rl.envs.buffers import StepBuffers
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.group import EnvGroup
from lightning_rl.envs.worker_process import pack_job, serve
from lightning_rl.errors import RunError

DEFAULT_TIMEOUT = 300.0
_LEAST_TIMEOUTS = {"step": 0.0, "reset": 30.0}  # a first reset may load a scene


class Workers(EnvGroup):
    """One process for each environment. Results come back through shared memory.

    Args:
        config: Builds each environment.
        spaces: The observation space and the action space of one environment.
        count: How many environments there are.
        log_info: The keys of `info` to keep.
        options: The last arguments of `SingleEnv`.
        timeout: Seconds after which a worker that is silent in a step counts as hung.
    """

    def __init__(
        self,
        config: EnvConfig,
        spaces: tuple[Space[Any], Space[Any]],
        count: int,
        log_info: Sequence[str],
        options: tuple[str | None, bool],
        timeout: float | None,
    ) -> None:
        # A forked child would inherit torch's threads, OpenGL contexts and the run's lock.
        context = multiprocessing.get_context("spawn")
        shared = functools.partial(context.RawArray, "b")
        super().__init__(StepBuffers(*spaces, count, log_info, shared))
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        job = pack_job(config, (*spaces, count, log_info), options)
        try:
            with _main_hidden(), clear_mpi_env_vars():
                for index in range(count):
                    ours, theirs = context.Pipe()
                    arguments = (index, theirs, self.buffers.memory)
                    process = context.Process(target=serve, args=arguments, daemon=True)
                    process.start()
                    theirs.close()
                    self._pipes.append(ours)
                    self._processes.append(process)
            self._exchange("start-up", [job] * count, None)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *columns: Sequence[Any] | np.ndarray) -> list[Any]:
        messages = list(zip([method] * self.count, *columns, strict=True))
        timeout = max(self._timeout, _LEAST_TIMEOUTS.get(method, DEFAULT_TIMEOUT))
        return self._exchange(method, messages, timeout)

    def close(self) -> None:
        """Ask each worker to close its environment, and kill those that do not."""
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(("close",))
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(2)
            process.kill()
            process.join()
            pipe.close()

    def _exchange(self, method: str, messages: Sequence[Any], timeout: float | None) -> list[Any]:
        """Send each worker its message, wait for all the answers, and raise the first error."""
        answers, index = [], 0
        try:
            for index, message in enumerate(messages):
                self._pipes[index].send(message)
            start = time.monotonic()
            for index, pipe in enumerate(self._pipes):
                if timeout and not pipe.poll(max(0.0, start + timeout - time.monotonic())):
                    raise self._hung(method, index, timeout)
                answers.append(pipe.recv())
        except (EOFError, ConnectionError) as error:
            raise self._died(method, index) from error
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers

    def _hung(self, method: str, first: int, timeout: float) -> RunError:
        silent = [first, *(i for i in range(first + 1, self.count) if not self._pipes[i].poll())]
        for index in silent:
            self._processes[index].kill()
        return RunError(
            f"The worker of environment {', '.join(map(str, silent))} hangs in {method}: no "
            f"answer in {timeout:g} s. Raise data.step_timeout if it is just slow."
        )

    def _died(self, method: str, index: int) -> RunError:
        self._processes[index].join(5)
        code = self._processes[index].exitcode
        cause = f"killed by {signal.Signals(-code).name}" if code and code < 0 else f"exit {code}"
        return RunError(f"The worker of environment {index} died in {method} ({cause}).")


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Keep workers from running the user's script. What it defines is sent by value."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
