"""GPU simulators that step many environments without being a Gymnasium `VectorEnv`."""

import os
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lightning_rl import checks
from lightning_rl.errors import InputError
from lightning_rl.settings.imports import import_source


def is_batched(env: Any) -> bool:
    """Whether `env` follows Isaac Lab and mjlab: one object, with a batch of actions."""
    inner: Any = getattr(env, "unwrapped", None)
    if isinstance(env, type | VectorEnv) or not hasattr(inner, "single_action_space"):
        return False
    single = inner.single_action_space.shape or ()
    return bool(env.action_space.shape == (getattr(inner, "num_envs", None), *single))


def as_vector(env: Any) -> Any:
    """A batched simulator as a `VectorEnv`. Anything else comes back as it is."""
    if not is_batched(env):
        return env
    if is_maniskill(type(env.unwrapped)):  # it resets nothing until it is wrapped
        from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

        return ManiSkillVectorEnv(env)
    return SimulatorVector(env)


def is_maniskill(create: Any) -> bool:
    """Whether a class, or a registered entry point, is ManiSkill's."""
    owners = getattr(create, "__mro__", [getattr(create, "func", create)])
    return any(str(getattr(one, "__module__", "")).startswith("mani_skill.") for one in owners)


class SimulatorVector(VectorEnv[Any, Any, Any]):
    """Isaac Lab's or mjlab's environment. With `cfg.auto_reset` off, it is reset by `env_ids`."""

    def __init__(self, env: Any) -> None:
        self.env, inner = env, env.unwrapped
        self.num_envs = inner.num_envs
        self.single_observation_space = _gymnasium_space(inner.single_observation_space)
        self.single_action_space = _gymnasium_space(inner.single_action_space)
        automatic = getattr(getattr(inner, "cfg", None), "auto_reset", True)
        mode = AutoresetMode.SAME_STEP if automatic else AutoresetMode.DISABLED
        self.metadata = {"autoreset_mode": mode}
        for name in ("state_dict", "load_state_dict", "action_masks"):
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if options is None:
            return self.env.reset(seed=seed)
        return self.env.reset(env_ids=options["reset_mask"].nonzero()[:, 0])

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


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
            raise InputError(f"data.env: mjlab has no task {task}.{checks.suggestion(task, known)}")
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
