"""The chain of wrappers that was really built, however it got there."""

import sys
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorActionWrapper
from gymnasium.vector import VectorObservationWrapper as VectorObservations

from lightning_rl.errors import InputError

_TRANSFORMS = (gym.ObservationWrapper, gym.ActionWrapper, VectorObservations, VectorActionWrapper)
_OBSERVATIONS = ("NormalizeObservation", "data.normalize_obs")
_REWARDS = ("NormalizeReward", "data.normalize_reward")


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the environment, or to a vector of environments."""
    inner = vars(env).get("env", vars(env).get("_env"))  # the second is ManiSkill's
    is_wrapper = inner is not None and inner is not env and hasattr(inner, "step")
    return [env, *layers(inner)] if is_wrapper else [env]


def all_layers(env: Any) -> list[Any]:
    """`layers`, and then those of a vector's first member, if that lives in this process."""
    found = layers(env)
    return found + layers(found[-1].envs[0]) if isinstance(found[-1], SyncVectorEnv) else found


def has_layer(env: Any, kind: type) -> bool:
    """Whether a wrapper of this class is in the chain."""
    return any(isinstance(layer, kind) for layer in all_layers(env))


def registered_id(env: Any) -> str | None:
    """The id by which Gymnasium made the environment, if it did."""
    specs = (vars(layer).get("spec") for layer in all_layers(env))
    return next((spec.id for spec in specs if hasattr(spec, "id")), None)


def transforms(env: Any) -> list[str]:
    """The names of the wrappers that change observations or actions, innermost first."""
    found = (type(layer) for layer in reversed(all_layers(env)) if isinstance(layer, _TRANSFORMS))
    return [kind.__name__ for kind in found]


def time_limits(env: Any) -> list[gym.wrappers.TimeLimit[Any, Any]]:
    """The time limits around one environment, outermost first."""
    if not isinstance(env, gym.Wrapper):
        return []
    inner = time_limits(env.env)
    return [env, *inner] if isinstance(env, gym.wrappers.TimeLimit) else inner


def lift_time_limits(env: Any, wanted: int, is_instance: bool) -> None:
    """Make way for `data.max_episode_steps`, which needs `wanted` of this environment's steps."""
    for limit in time_limits(env):
        if limit._max_episode_steps < wanted and is_instance:
            raise InputError(
                f"data.max_episode_steps: the instance has its own limit of "
                f"{limit._max_episode_steps:,} steps, and an instance is never changed. Make it "
                f"with max_episode_steps={wanted}, or pass a function that builds it."
            )
        if limit._max_episode_steps < wanted:
            limit._max_episode_steps = sys.maxsize


def refuse_learned_statistics(env: Any) -> None:
    """A wrapper's running statistics would scale the scores, and stay behind when a policy left."""
    found: dict[str, str] = {}
    for layer in all_layers(env):
        for attribute, value in vars(layer).items():
            if type(value).__name__ != "RunningMeanStd":
                continue
            if isinstance(layer, gym.RewardWrapper) or attribute.startswith(("ret", "rew")):
                found[_REWARDS[1]] = type(layer).__name__
            elif getattr(layer, "update_running_mean", True):
                found[_OBSERVATIONS[1]] = type(layer).__name__
        if isinstance(layer, AsyncVectorEnv):
            for attribute, (name, setting) in {
                "obs_rms": _OBSERVATIONS,
                "return_rms": _REWARDS,
            }.items():
                if any(layer.call("has_wrapper_attr", attribute)):
                    found[setting] = name
    if found:
        raise InputError(
            f"data.env: is wrapped in {' and '.join(found.values())}, whose running statistics "
            "would give wrong scores or a policy that acts otherwise once it is loaded. Remove "
            "that, with any wrapper that clips its result, and set "
            f"{' and '.join(f'{setting}: true' for setting in found)}. That also clips at 10."
        )
