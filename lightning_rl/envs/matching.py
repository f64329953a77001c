"""Whether a policy fits an environment or a dataset. Parts are matched by name, never by place.

Resume, `init_from`, datasets and evaluation all compare two `EnvSpec`s here.
"""

import math
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from lightning_rl.envs import spaces
from lightning_rl.envs.spec import EnvSpec, shortened
from lightning_rl.errors import InputError


def require_fit(trained: EnvSpec, given: EnvSpec, setting: str = "data.env") -> None:
    """Refuse an environment in which a policy that was made for `trained` cannot act as it did."""
    own, new = trained.observation_space, given.observation_space
    if _meanings(own).keys() ^ _meanings(new).keys() == {spaces.SEAT}:
        raise InputError(
            f"{setting}: only one of the two policies is told its seat. Set data.agent_ids: "
            f"{str(spaces.SEAT in _meanings(own)).lower()}."
        )
    if _meanings(own) != _meanings(new):
        raise InputError(
            f"{setting}: the policy observes {shortened(own)}, but the environment gives "
            f"{shortened(new)}. Use the environment, wrappers and preprocessing that it was "
            "trained with."
        )
    # Other bounds alone are no fault: they follow the arguments of many environments.
    known = trained.wrappers is not None and given.wrappers is not None
    if known and _observers(trained) != _observers(given) and not _same_bounds(own, new):
        raise InputError(
            f"{setting}: the policy observes {shortened(own)}, under the wrappers "
            f"{_observers(trained)}, but the environment gives {shortened(new)}, under "
            f"{_observers(given)}. Use the wrappers that it was trained with."
        )
    own, new = trained.action_space, given.action_space
    if not (_could_be(own, new) if trained.inferred_actions else _same_actions(own, new)):
        _refuse_actions(trained, given, setting)
    if trained.masked and _names(own) != _names(new):
        raise InputError(
            f"{setting}: the policy's masks have the action's parts in the order {_names(own)}, "
            f"but the environment has {_names(new)}. Give it that order."
        )


def arranged_like(trained: EnvSpec, given: EnvSpec, setting: str) -> EnvSpec:
    """`given`, with its parts in the order in which weights made for `trained` expect them."""
    if trained.inferred_actions and not _same_actions(trained.action_space, given.action_space):
        advice = " It was trained without an environment: train it again with data.env."
        _refuse_actions(trained, given, setting, advice)
    require_fit(trained, given, setting)
    return replace(
        given,
        observation_space=_in_order(given.observation_space, trained.observation_space),
        action_space=_in_order(given.action_space, trained.action_space),
    )


def require_same_inputs(trained: EnvSpec, built: EnvSpec, setting: str, critic: bool) -> None:
    """Refuse networks in which weights made for `trained` would read or mean something else."""
    require_fit(trained, built, setting)
    for name in ("actor_space", "action_space", *["critic_space"] * critic):
        own, new = (_names(getattr(one, name)) for one in (trained, built))
        if own != new:
            raise InputError(
                f"{setting}: its {name.removesuffix('_space')} joins the parts {own} in that "
                f"order, but here they are {new}. Use a new model, with the same "
                "data.critic_only and data.actor_only."
            )


def in_space(action: Any, space: Space[Any]) -> Any:
    """A batch of actions whose space was only inferred, in the shape and bounds of the true one."""
    parts = []
    for leaf in spaces.Layout(space).leaves:
        x = leaf.find(action).reshape(-1, *leaf.shape)
        parts.append(x.clip(*spaces.value_range(leaf.space)).astype(leaf.space.dtype))
    return spaces.nest(space, iter(parts))


def _refuse_actions(trained: EnvSpec, given: EnvSpec, setting: str, advice: str = "") -> NoReturn:
    raise InputError(
        f"{setting}: the policy acts in {shortened(trained.action_space)}, but the environment "
        f"takes {shortened(given.action_space)}."
        + (advice or " Use an environment with the same actions.")
    )


def _observers(spec: EnvSpec) -> list[str]:
    return [one["name"] for one in spec.wrappers or () if one["changes"] == "observation"]


def _leaves(space: Space[Any]) -> dict[str, Any]:
    return spaces.Layout(space).spaces


def _names(space: Space[Any]) -> list[str]:
    return list(_leaves(space))


def _meanings(space: Space[Any]) -> dict[str, Any]:
    """What decides how a network reads each leaf."""
    return {
        name: (
            leaf.shape,
            spaces.action_choices(leaf),
            np.ravel(getattr(leaf, "start", 0)).any() and np.ravel(leaf.start).tolist(),
            spaces.is_image(leaf),
        )
        for name, leaf in _leaves(space).items()
    }


def _same_bounds(own: Space[Any], new: Space[Any]) -> bool:
    others = _leaves(new)
    return all(
        np.allclose(*ends)
        for name, leaf in _leaves(own).items()
        for ends in zip(spaces.value_range(leaf), spaces.value_range(others[name]), strict=True)
    )


def _same_actions(own: Space[Any], new: Space[Any]) -> bool:
    return _leaves(own) == _leaves(new)


def _could_be(inferred: Space[Any], true: Space[Any]) -> bool:
    """Whether actions from `true` could have given `inferred`. Rounding can double a bound."""
    own, others = _leaves(inferred), _leaves(true)
    kinds = [
        {name: (math.prod(x.shape), isinstance(x, Box)) for name, x in one.items()}
        for one in (own, others)
    ]
    if kinds[0] != kinds[1]:
        return False
    for name, leaf in own.items():
        low, high, least, most = (
            np.ravel(end) for one in (leaf, others[name]) for end in spaces.value_range(one)
        )
        if isinstance(leaf, Box):
            most = 2 * np.maximum(abs(least), abs(most)).astype(float)
            least = np.where(least < 0, -most, 0)
        if (low < least).any() or (high > most).any():
            return False
    return True


def _in_order(space: Any, like: Any) -> Any:
    if isinstance(space, Tuple) and isinstance(like, Tuple):
        return Tuple(map(_in_order, space.spaces, like.spaces))
    if not (isinstance(space, Dict) and isinstance(like, Dict)):
        return space
    wanted = {spaces.key_name(key): part for key, part in like.items()}
    keys = {spaces.key_name(key): key for key in space}
    return Dict([(keys[name], _in_order(space[keys[name]], wanted[name])) for name in wanted])
