"""The chain of wrappers that was really built, however it got there."""

import sys
from itertools import pairwise
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorActionWrapper
from gymnasium.vector import VectorObservationWrapper as VectorObservations

from lightning_rl.config.plain_values import plain
from lightning_rl.envs import spaces
from lightning_rl.errors import InputError

_CHANGES = {
    "observation": (gym.ObservationWrapper, VectorObservations),
    "action": (gym.ActionWrapper, VectorActionWrapper),
}
_UNSEEN = (
    *(gym.RewardWrapper, gym.vector.VectorRewardWrapper, wrappers.TimeLimit),
    *(wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    *(wrappers.RecordVideo, wrappers.RenderCollection, wrappers.HumanRendering),
    wrappers.vector.RecordEpisodeStatistics,
)
"""A policy that acts without these notices nothing. A wrapper of ours says so as `is_unseen`."""
_SCALES = (
    *(wrappers.RescaleObservation, wrappers.RescaleAction, wrappers.ClipAction),
    *(wrappers.vector.RescaleObservation, wrappers.vector.RescaleAction),
    wrappers.vector.ClipAction,
)
_OBSERVATIONS = ("NormalizeObservation", "data.normalize_obs")
_REWARDS = ("NormalizeReward", "data.normalize_reward")


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the environment, or to a vector of environments."""
    inner = vars(env).get("env", vars(env).get("_env"))  # the second is ManiSkill's
    is_wrapper = inner is not None and inner is not env and hasattr(inner, "step")
    return [env, *layers(inner)] if is_wrapper else [env]


def innermost(env: Any) -> Any:
    """The environment without its wrappers, or the game that it stands for."""
    return vars(env.unwrapped).get("bare_game", env.unwrapped)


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


def note_arguments(wrapper: Any, arguments: dict[str, Any]) -> None:
    """Keep them for `describe`, where Gymnasium's own wrappers keep theirs."""
    vars(wrapper).setdefault("_saved_kwargs", arguments)


def describe(env: Any) -> list[dict[str, Any]]:
    """The wrappers between an environment and its policy, innermost first, as plain data.

    Each has a `name`, its `arguments` as far as they are known, and what it `changes`: the
    `observation`, the `action`, the `time` between steps, or `anything`. One of Gymnasium's
    rescaling wrappers also has the `space` inside it.
    """
    described = []
    for layer, inner in reversed(list(pairwise(all_layers(env)))):
        is_wrapper = not isinstance(layer, SyncVectorEnv)
        if not is_wrapper or isinstance(layer, _UNSEEN) or hasattr(type(layer), "is_unseen"):
            continue
        known = (side for side, kinds in _CHANGES.items() if isinstance(layer, kinds))
        side = next(known, getattr(type(layer), "changes", "anything"))
        arguments = plain(vars(layer).get("_saved_kwargs") or {})
        described.append({"name": type(layer).__name__, "arguments": arguments, "changes": side})
        if type(layer) in _SCALES:
            prefix = "single_" * isinstance(inner, gym.vector.VectorEnv)
            described[-1]["space"] = spaces.describe(getattr(inner, f"{prefix}{side}_space"))
    return described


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
