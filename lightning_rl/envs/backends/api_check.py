"""Whether an object follows Gymnasium's API: its class, its spaces and its first results."""

import inspect
from typing import Any

import gymnasium as gym

from lightning_rl.envs.spaces import ARRAY_SPACES
from lightning_rl.errors import InputError

_OLD_API = (
    "That is the old Gym API. Subclass gymnasium.Env, with reset(*, seed=None, options=None) "
    "returning (observation, info) and step(action) returning "
    "(observation, reward, terminated, truncated, info)."
)
_OTHER_APIS = {
    "stable_baselines3.VecEnv": (
        "That is a VecEnv of Stable-Baselines3. Pass the id or the function that makes one of its "
        "environments, and set data.num_envs. For VecNormalize, set data.normalize_obs and "
        "data.normalize_reward."
    ),
    "dm_env.Environment": (
        "That is a dm_env environment. Pass shimmy.DmControlCompatibilityV0(env) instead."
    ),
}
"""Advice by the package and the name of a base class, so that none of them is imported."""


def check_class(env: Any) -> None:
    """Refuse what is not a Gymnasium environment with both of its spaces."""
    name = type(env).__name__
    if not isinstance(env, gym.Env):
        bases = (f"{b.__module__.partition('.')[0]}.{b.__name__}" for b in type(env).__mro__)
        otherwise = _OLD_API if hasattr(env, "step") else "Return an environment."
        if hasattr(env, "num_envs"):
            otherwise = "To step many environments at once, subclass gymnasium.vector.VectorEnv."
        advice = next((_OTHER_APIS[base] for base in bases if base in _OTHER_APIS), otherwise)
        raise InputError(f"data.env: got a {name}, which is not a gymnasium.Env. {advice}")
    for attribute in ("observation_space", "action_space"):
        if not isinstance(getattr(env, attribute, None), gym.Space):
            raise InputError(
                f"data.env: {name}.{attribute} must be a space from gymnasium.spaces, "
                f"got {getattr(env, attribute, None)!r}. Set it in __init__."
            )
    parameters = inspect.signature(env.unwrapped.reset).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for argument in ("seed", "options"):
        if argument not in parameters and not open_ended:
            raise InputError(f"data.env: reset() takes no `{argument}` argument. {_OLD_API}")


def check_action_space(space: gym.Space[Any]) -> None:
    """Refuse an action space that no algorithm can use."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple) and len(space):
        for part in space.values() if isinstance(space, gym.spaces.Dict) else space:
            check_action_space(part)
    elif not isinstance(space, ARRAY_SPACES):
        raise InputError(
            f"data.env: a {type(space).__name__} action space is not supported. Use Box, Discrete, "
            "MultiDiscrete or MultiBinary, or a Dict or Tuple of those. "
            "gymnasium.wrappers.TransformAction can convert one."
        )


class FirstCalls(gym.Wrapper[Any, Any, Any, Any]):
    """Checks the first results of an environment, before other wrappers trip over them."""

    is_unseen = True

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._stepped = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result: Any = self.env.reset(seed=seed, options=options)
        if not self._stepped and not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        ):
            raise InputError(f"data.env: reset() did not return (observation, info). {_OLD_API}")
        return result

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if not self._stepped:
            _check_step(result)
            self._stepped = True
        return result


def _check_step(result: Any) -> None:
    size = len(result) if isinstance(result, tuple | list) else 1
    if size != 5:
        raise InputError(f"data.env: step() returned {size} values instead of 5. {_OLD_API}")
    if not isinstance(result[4], dict):
        raise InputError(f"data.env: step() must return a dict as info, got {result[4]!r}.")
