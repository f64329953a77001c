"""Environments in worker processes that fail loudly and never outlive the trainer."""

import contextlib
import functools
import multiprocessing.connection
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from lightning_rl.errors import InputError, RunError, first_line

DEFAULT_TIMEOUT = 300.0
_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


class Workers(AsyncVectorEnv[Any, Any]):
    """Gymnasium's asynchronous vector, with a time limit and an explanation on every call."""

    def __init__(
        self, makers: Sequence[Callable[[], gym.Env[Any, Any]]], timeout: float | None
    ) -> None:
        self._timeout = timeout or DEFAULT_TIMEOUT
        self.processes = []
        try:
            # A forked child would inherit torch's threads, OpenGL contexts and the run's lock.
            with _main_hidden(), self._explained("start-up"):
                super().__init__(
                    [functools.partial(_start, make, os.getpid()) for make in makers],
                    copy=False,
                    context="spawn",
                    autoreset_mode=AutoresetMode.SAME_STEP,
                )
        except BaseException as error:
            self._kill()
            if "pickle" in f"{type(error).__name__} {error}".lower():
                raise InputError(
                    f"data.env: cannot be sent to a worker ({first_line(error)}). Create what it "
                    "needs inside the environment, or set data.vectorization: sync."
                ) from error
            raise

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        with self._explained("reset"):
            self.reset_async(seed, options)
            return self.reset_wait(max(self._timeout, 30.0))  # a first reset may load a scene

    def step(self, actions: Any) -> Any:
        with self._explained("step"):
            self.step_async(actions)
            return self.step_wait(self._timeout)

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with self._explained(name):
            self.call_async(name, *args, **kwargs)
            return self.call_wait(max(self._timeout, DEFAULT_TIMEOUT))

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Ask each worker to close its environment, and kill those that do not."""
        for pipe in filter(None, self.parent_pipes):
            with contextlib.suppress(OSError):
                pipe.send(("close", None))
        for process in self.processes:
            process.join(2)
        self._kill()

    def _kill(self) -> None:
        for process in self.processes:
            if process.pid is not None:
                process.kill()
                process.join()

    def _raise_if_errors(self, successes: Iterable[bool]) -> None:
        if not all(successes):
            index, _, error, trace = self.error_queue.get(timeout=30)
            if isinstance(error, InputError | RunError):
                raise error
            raise RunError(f"The worker of environment {index} raised:\n{trace.rstrip()}")

    @contextlib.contextmanager
    def _explained(self, method: str) -> Iterator[None]:
        try:
            yield
        except multiprocessing.TimeoutError as error:
            silent = [i for i, pipe in enumerate(self.parent_pipes) if not pipe.poll()]
            for index in silent:
                self.processes[index].kill()
            raise RunError(
                f"The worker of environment {', '.join(map(str, silent))} hangs in {method}: no "
                f"answer in {self._timeout:g} s. Raise data.step_timeout if it is just slow."
            ) from error
        except (EOFError, ConnectionError) as error:
            multiprocessing.connection.wait([p.sentinel for p in self.processes], 5)
            for index, process in enumerate(self.processes):
                process.join(0.05)
                if (code := process.exitcode) is not None:
                    cause = (
                        f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit {code}"
                    )
                    raise RunError(
                        f"The worker of environment {index} died in {method} ({cause})."
                    ) from error
            raise


def _start(make: Callable[[], gym.Env[Any, Any]], trainer_pid: int) -> gym.Env[Any, Any]:
    if os.getpid() != trainer_pid:
        # A terminal or a scheduler signals the whole group, and the trainer needs its
        # environments alive in order to save them.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    return make()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Keep workers from running the user's script. What it defines is sent by value."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
