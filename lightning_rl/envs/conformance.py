"""The first check of an environment: its spaces, and what `reset` and `step` return."""

import inspect
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.spaces import ARRAY_SPACES, Layout
from lightning_rl.errors import InputError, first_line

_OLD_API = (
    "That is the old Gym API. Subclass gymnasium.Env, with reset(*, seed=None, options=None) "
    "returning (observation, info) and step(action) returning "
    "(observation, reward, terminated, truncated, info)."
)


def check_class(env: Any) -> None:
    """Refuse what is not a Gymnasium environment with both of its spaces."""
    name = type(env).__name__
    if not isinstance(env, gym.Env):
        advice = _OLD_API if hasattr(env, "step") else "Return an environment."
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
    if not isinstance(space, ARRAY_SPACES):
        raise InputError(
            f"data.env: a {type(space).__name__} action space is not supported. Use Box, Discrete, "
            "MultiDiscrete or MultiBinary; gymnasium.wrappers.TransformAction can convert one."
        )


def check_observation(observation: Any, space: gym.Space[Any], method: str) -> None:
    """Refuse an observation whose structure or shape is not that of its space."""
    layout = Layout(space)
    try:
        leaves = layout.split(observation)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"data.env: {method}() returned an observation that does not fit observation_space "
            f"({type(error).__name__}: {first_line(error)}). Got {str(observation)[:120]}."
        ) from error
    for name, leaf in layout.spaces.items():
        if leaves[name].shape != leaf.shape:
            raise InputError(
                f"data.env: {method}() returned {name!r} with shape {leaves[name].shape}, but "
                f"observation_space says {leaf.shape}. Make them agree."
            )


class FirstCalls(gym.Wrapper[Any, Any, Any, Any]):
    """Checks the first results of an environment, before other wrappers trip over them."""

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
    for name, value in zip(("reward", "terminated", "truncated"), result[1:4], strict=True):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise InputError(f"data.env: step() must return a single {name} value, got {value!r}.")
    if not isinstance(result[4], dict):
        raise InputError(f"data.env: step() must return a dict as info, got {result[4]!r}.")
