"""One adapter for each family of simulators, with all that is particular to it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from lightning_rl.config.imports import import_source
from lightning_rl.envs.chain import has_layer, layers
from lightning_rl.errors import InputError
from lightning_rl.validation import suggestion


def is_batched(env: Any) -> bool:
    """Whether `env` follows Isaac Lab and mjlab: one object, with a batch of actions."""
    inner: Any = getattr(env, "unwrapped", None)
    if isinstance(env, type | VectorEnv) or not hasattr(inner, "single_action_space"):
        return False
    single = inner.single_action_space.shape or ()
    return bool(env.action_space.shape == (getattr(inner, "num_envs", None), *single))


def adapted(env: Any) -> Any:
    """A simulator's environment under its adapter. Anything else comes back as it is."""
    is_built = isinstance(env, gym.Env | VectorEnv)
    if not (is_built and any(is_maniskill(type(layer)) for layer in layers(env))):
        return SimulatorVector(env) if is_batched(env) else env
    if has_layer(env, ManiSkillVector) or has_layer(env, ManiSkillSingle):
        return env
    if is_batched(env):  # it resets nothing until it is wrapped
        from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

        env = ManiSkillVectorEnv(env)
    return ManiSkillVector(env) if isinstance(env, VectorEnv) else ManiSkillSingle(env)


def is_maniskill(create: Any) -> bool:
    """Whether a class, or a registered entry point, is ManiSkill's."""
    owners = getattr(create, "__mro__", [getattr(create, "func", create)])
    return any(str(getattr(one, "__module__", "")).startswith("mani_skill.") for one in owners)


def _as_cut(result: Any) -> Any:
    """ManiSkill ends an episode at success, while its dense reward is at its highest.

    Were that a termination, a policy would earn more by stopping short of success. Its own
    baselines bootstrap at every end.
    """
    observation, reward, terminated, truncated, info = result
    return observation, reward, terminated & False, terminated | truncated, info


class ManiSkillVector(VectorWrapper):
    """ManiSkill's own vector, which resets within the step."""

    is_unseen = True

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        _forward(self, env)

    def step(self, actions: Any) -> Any:
        return _as_cut(self.env.step(actions))


class ManiSkillSingle(gym.Wrapper[Any, Any, Any, Any]):
    """One of ManiSkill's environments, as its `CPUGymWrapper` gives it."""

    is_unseen = True

    def step(self, action: Any) -> Any:
        return _as_cut(self.env.step(action))


class SimulatorVector(VectorEnv[Any, Any, Any]):
    """Isaac Lab's or mjlab's environment, as a vector that resets within the step."""

    is_unseen = True

    def __init__(self, env: Any) -> None:
        self.env, self._inner = env, (inner := env.unwrapped)
        self.num_envs = inner.num_envs
        self.single_observation_space = _gymnasium_space(inner.single_observation_space)
        self.single_action_space = _gymnasium_space(inner.single_action_space)
        config = getattr(inner, "cfg", None)
        self._resets_itself = getattr(config, "auto_reset", True)
        self._limit_is_final = getattr(config, "is_finite_horizon", False)
        self._held: dict[str, int] = {}
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        _forward(self, inner)

    def counters(self) -> dict[str, int]:
        """The step count that drives the simulator's own curricula, under its attribute's name."""
        name = "common_step_counter"
        return {name: int(getattr(self._inner, name))} if hasattr(self._inner, name) else {}

    @contextlib.contextmanager
    def counters_held(self) -> Iterator[None]:
        """Steps in this block advance no curriculum."""
        self._held = self.counters()
        try:
            yield
        finally:
            self._set_counters(0)
            self._held = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        self._set_counters(-1)  # the step adds one before its curricula read it
        observation, reward, terminated, truncated, info = self.env.step(actions)
        done = terminated | truncated
        if self._limit_is_final:
            terminated, truncated = done, done & False
        if self._resets_itself:
            return observation, reward, terminated, truncated, info
        if not done.any():
            return observation, reward, terminated, truncated, {**info, "final_obs": observation}
        # A reset writes into the tensors and the `info` that the step has returned.
        final, reward, terminated, truncated, last = _cloned(
            (observation, reward, terminated, truncated, info)
        )
        observation, info = self.env.reset(env_ids=done.nonzero()[:, 0])
        log = {**last.get("log", {}), **info.get("log", {})}  # it reports the episodes that ended
        ends = {"log": log, "final_obs": final, "final_info": last}
        return observation, reward, terminated, truncated, {**last, **info, **ends}

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def _set_counters(self, offset: int) -> None:
        for name, value in self._held.items():
            setattr(self._inner, name, value + offset)


def simulator_in(env: Any) -> SimulatorVector | None:
    """The adapter of Isaac Lab or mjlab in a chain of wrappers."""
    return next((layer for layer in layers(env) if isinstance(layer, SimulatorVector)), None)


def _forward(adapter: Any, inner: Any) -> None:
    for name in ("state_dict", "load_state_dict", "action_masks"):
        if hasattr(inner, name):
            setattr(adapter, name, getattr(inner, name))


def _cloned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cloned(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_cloned, value))
    return value.clone() if hasattr(value, "clone") else value


@dataclass(frozen=True)
class MjlabTask:
    """Builds `mjlab:ID`, a task from mjlab's own registry."""

    id: str

    @classmethod
    def find(cls, name: str) -> "MjlabTask":
        """Import mjlab, and refuse an id that it does not have."""
        import_source("data.env", name)
        import mjlab.tasks.registry

        task, known = name.partition(":")[2], mjlab.tasks.registry.list_tasks()
        if task not in known:
            raise InputError(f"data.env: mjlab has no task {task}.{suggestion(task, known)}")
        return cls(task)

    def __call__(self, num_envs: int, device: str | None = None, auto_reset: bool = False) -> Any:
        """With `auto_reset`, mjlab saves a pass of its physics, and loses final observations."""
        import warp
        from mjlab.envs import ManagerBasedRlEnv
        from mjlab.tasks.registry import load_env_cfg

        config = load_env_cfg(self.id)
        config.scene.num_envs, config.auto_reset = num_envs, auto_reset
        own = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if warp.is_cuda_available() else "cpu"
        return ManagerBasedRlEnv(config, device or own)


def _gymnasium_space(space: Any) -> gym.Space[Any]:
    """mjlab has a Box and a Dict of its own."""
    if isinstance(space, gym.Space):
        return space
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: _gymnasium_space(part) for key, part in space.spaces.items()})
    shape = tuple(map(int, space.shape))
    low, high = (np.full(shape, bound, space.dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=space.dtype)
