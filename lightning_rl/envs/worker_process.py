"""What runs in a worker, and what it takes over from the trainer's process."""

import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from lightning_rl.envs.buffers import StepBuffers
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.single import SingleEnv
from lightning_rl.errors import InputError, RunError, first_line

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, n)]


class Job(NamedTuple):
    """All that a worker needs in order to build its environment as the trainer would.

    Attributes:
        arguments: The config and the arguments of `StepBuffers` and `SingleEnv`. The worker
            unpickles them itself, so that it can report a failure.
        registry: Each registered id, pickled. The user's script may have added some.
        entropy: Seeds the worker's global generators.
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


def serve(index: int, pipe: Any, memory: Any) -> None:
    """Build one environment, and answer each message with a result or an error."""
    _tie_to_trainer(pipe)
    env, method = None, None
    with contextlib.suppress(EOFError, ConnectionError):
        while method != "close":
            message = pipe.recv()
            try:
                if isinstance(message, Job):
                    env, answer = _build(message, index, memory), None
                else:
                    method, *arguments = message
                    answer = env and getattr(env, method)(*arguments)
                data = pickle.dumps(answer)
            except (InputError, RunError) as error:
                data = pickle.dumps(error)
            except Exception:
                trace = traceback.format_exc().rstrip()
                data = pickle.dumps(RunError(f"The worker of environment {index} raised:\n{trace}"))
            pipe.send_bytes(data)


class _WorkerEnv(SingleEnv):
    """An environment that has the global generators of its process to itself."""

    def reset(self, seed: int | None) -> bool:
        if self._single_episode and seed is not None:  # each evaluation plays the same episodes
            _seed_globals([seed])
        return super().reset(seed)

    def save(self) -> dict[str, Any]:
        states: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
        if torch := sys.modules.get("torch"):
            states["torch"] = torch.get_rng_state().numpy()
        return {**super().save(), "globals": states}

    def restore(self, episode: dict[str, Any]) -> str | None:
        reason = super().restore(episode)
        if states := episode.get("globals"):
            random.setstate(states["python"])
            np.random.set_state(states["numpy"])
            if "torch" in states and (torch := sys.modules.get("torch")):
                torch.set_rng_state(torch.tensor(states["torch"]))
        return reason


def _build(job: Job, index: int, memory: Any) -> SingleEnv:
    multiprocessing.set_start_method(job.start_method, force=True)
    # A package that registers its ids when it is imported finds them there already.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for pickled in job.registry:
        with contextlib.suppress(Exception):
            spec = pickle.loads(pickled)
            gym.registry[spec.id] = spec
    config, buffers, options = pickle.loads(job.arguments)
    had_torch, entropy = "torch" in sys.modules, [*job.entropy, index]
    _seed_globals(entropy)
    env = config.build()
    if not had_torch and (torch := sys.modules.get("torch")):
        torch.manual_seed(_seed_from(entropy))
    arguments: Any = (*buffers, lambda size: memory)
    return _WorkerEnv(env, index, StepBuffers(*arguments), *options)


def _seed_from(entropy: list[int]) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def _seed_globals(entropy: list[int]) -> None:
    seed = _seed_from(entropy)
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):  # a worker has it only if the environment imports it
        torch.manual_seed(seed)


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
