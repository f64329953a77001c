"""What runs in a worker, and what it takes over from the trainer's process."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from lightning_rl.envs.backends.global_generators import (
    GlobalStreams,
    global_states,
    restore_globals,
    seed_globals,
)
from lightning_rl.envs.backends.single_env import SingleEnv
from lightning_rl.envs.backends.step_buffers import StepBuffers
from lightning_rl.envs.config import EnvConfig
from lightning_rl.errors import InputError, RunError, first_line
from lightning_rl.process_state import forget_safe_path

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]

STEP = b""
"""The message that asks for a step with the shared actions, and the answer that it is done."""


class Job(NamedTuple):
    """All that a worker needs in order to build its environments as the trainer would.

    Attributes:
        arguments: The config and the arguments of `StepBuffers` and `SingleEnv`. The worker
            unpickles them itself, so that it can report a failure.
        registry: Each registered id, pickled. The user's script may have added some.
        entropy: Seeds the global generators of each environment.
        start_method: How the trainer's process would start a process for the environment.
    """

    arguments: bytes
    registry: list[bytes]
    entropy: list[int]
    start_method: str | None


def pack_job(config: EnvConfig, buffers: tuple[Any, ...], options: tuple[Any, ...]) -> Job:
    """Describe the workers' job, in the trainer's process."""
    try:
        portable = replace(config, source=_portable(config.source))
        arguments = cloudpickle.dumps((portable, buffers, options))
    except Exception as error:
        raise InputError(
            f"data.env: cannot be sent to a worker ({first_line(error)}). Create what it "
            "needs inside the environment, or set data.vectorization: sync."
        ) from error
    registry = []
    for spec in list(gym.registry.values()):
        with contextlib.suppress(Exception):  # an id that cannot travel matters only if it is used
            registry.append(cloudpickle.dumps(_portable(spec)))
    # The run's seed has set this generator. Reading its state draws nothing from it.
    entropy = np.random.get_state(legacy=False)["state"]["key"][:4].tolist()
    return Job(arguments, registry, entropy, multiprocessing.get_start_method(allow_none=True))


def serve(share: range, pipe: Any, memory: Any, busy_with: Any) -> None:
    """Build some of the environments, and answer each message with their results or an error.

    Args:
        share: The rows of its environments.
        pipe: To the trainer.
        memory: The block of the `StepBuffers`.
        busy_with: A shared integer, which says which environment is being called.
    """
    _tie_to_trainer(pipe)
    forget_safe_path()
    worker, method = _Worker(share, memory, busy_with), None
    with contextlib.suppress(EOFError, ConnectionError):
        while method != "close":
            message = pipe.recv_bytes()
            try:
                if message == STEP:
                    worker.step()
                    answer = STEP
                else:
                    method, *arguments = pickle.loads(message)
                    found = (
                        worker.build(*arguments)
                        if method == "build"
                        else worker.call(method, *arguments)
                    )
                    answer = pickle.dumps(found)
            except (InputError, RunError) as error:
                answer = pickle.dumps(error)
            except Exception:
                who, trace = busy_with.value, traceback.format_exc().rstrip()
                answer = pickle.dumps(RunError(f"The worker of environment {who} raised:\n{trace}"))
            pipe.send_bytes(answer)


class _Worker:
    """The environments of one process, which take turns."""

    def __init__(self, share: range, memory: Any, busy_with: Any) -> None:
        self._share, self._memory, self._busy_with = share, memory, busy_with
        self._envs: list[SingleEnv] = []
        self._streams: GlobalStreams | None = None

    def build(self, job: Job) -> list[None]:
        multiprocessing.set_start_method(job.start_method, force=True)
        # A package that registers its ids when it is imported finds them there already.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        for pickled in job.registry:
            with contextlib.suppress(Exception):
                spec = pickle.loads(pickled)
                gym.registry[spec.id] = spec
        config, layout, options = pickle.loads(job.arguments)
        arguments: Any = (*layout, lambda size: self._memory)
        self._buffers = StepBuffers(*arguments)
        if not config.is_stock:  # a stock simulator draws only from its own generator
            self._streams = GlobalStreams()
        for index in self._turns():
            seed_globals([*job.entropy, index])
            env = config.build()
            seed_globals([*job.entropy, index], torch_only=True)  # it may have come with the build
            kind = SingleEnv if self._streams is None else _WorkerEnv
            self._envs.append(kind(env, index, self._buffers, *options))
        return []

    def step(self) -> None:
        actions = self._buffers.actions.copy()  # an environment may keep its action
        for index, env in zip(self._turns(), self._envs, strict=True):
            env.step(actions[index])

    def call(self, method: str, *columns: Sequence[Any]) -> list[Any]:
        rows = zip(self._envs, self._turns(), *columns, strict=False)
        return [getattr(env, method)(*row) for env, _, *row in rows]

    def _turns(self) -> Iterator[int]:
        for index in self._share:
            self._busy_with.value = index
            if self._streams is not None:
                self._streams.hand_to(index)
            yield index


class _WorkerEnv(SingleEnv):
    """An environment that has the global generators to itself while it is called."""

    def reset(self, seed: int | None) -> bool:
        if self._single_episode and seed is not None:  # each evaluation plays the same episodes
            seed_globals([seed])
        return super().reset(seed)

    def save(self) -> dict[str, Any]:
        return {**super().save(), "globals": global_states()}

    def restore(self, episode: dict[str, Any]) -> str | None:
        reason = super().restore(episode)
        if states := episode.get("globals"):
            restore_globals(states)
        return reason


def _portable(source: Any) -> Any:
    """A worker does not run the user's script, so an entry point in it must go by value."""
    if isinstance(source, EnvSpec) and str(source.entry_point).startswith("__main__:"):
        create: Any = load_env_creator(str(source.entry_point))
        return replace(source, entry_point=create)
    return source


def _tie_to_trainer(pipe: Any) -> None:
    """Live exactly as long as the trainer, and let the environment start processes of its own."""
    # A terminal or a scheduler signals the whole group, and the trainer needs its environments
    # alive in order to save them. Unlike SIG_IGN, a handler does not pass to a program they start.
    before = {number: signal.signal(number, lambda *_: None) for number in _STOP_SIGNALS}

    def untie() -> None:
        pipe.close()  # or the trainer would not notice this worker's death
        for number, handler in before.items():
            signal.signal(number, handler)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=untie)
    multiprocessing.current_process().daemon = False  # a daemon may have no children
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(1)
