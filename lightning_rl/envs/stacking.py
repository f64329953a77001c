"""Frame stacking for a whole vector. Stacks are `[env, frame, ...]`, with the newest frame last."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from lightning_rl.envs.backends.returned_values import MisfitError, namespace
from lightning_rl.envs.spaces import MASK, SINGLE, Layout, Leaves
from lightning_rl.envs.step import Step
from lightning_rl.errors import InputError
from lightning_rl.validation import choice, completed

_SETTING = "data.stack_padding"


def checked_padding(setting: Any) -> Any:
    """`reset`, `zero`, or the values of a frame: a list, or a list for each dotted key."""
    if isinstance(setting, list | Mapping):
        return setting
    return choice(_SETTING, setting, ("reset", "zero"))


def padding_frame(setting: Any, stacked: Space[Any]) -> Leaves | None:
    """What stands in a stack for the time before an episode. None is the episode's first frame."""
    if setting == "reset":
        return None
    leaves = Layout(stacked).leaves
    given = {SINGLE: setting} if isinstance(setting, list) else {} if setting == "zero" else setting
    given = completed(_SETTING, given, dict.fromkeys((leaf.name for leaf in leaves), 0))
    try:
        return {
            leaf.name: np.full(leaf.shape[1:], leaf.cast(given[leaf.name]), leaf.dtype)
            for leaf in leaves
        }
    except (MisfitError, ValueError) as error:
        raise InputError(f"{_SETTING}: does not fit a frame: {error}.") from error


def first_stacks(frames: Leaves, depth: int, padding: Leaves | None) -> Leaves:
    """The stacks with which episodes start. An action mask is never stacked."""
    stacks = dict(frames)
    for name in frames.keys() - {MASK}:
        x = frames[name]
        earlier = x if padding is None else namespace(x).broadcast_to(padding[name], x.shape)
        stacks[name] = namespace(x).stack([*[earlier] * (depth - 1), x], 1)
    return stacks


def stack_step(before: Leaves, step: Step, padding: Leaves | None) -> Step:
    """`step`, with its frames pushed onto the stacks from before it."""
    obs = pushed(before, step.obs)
    if not step.any_ended:
        return step._replace(obs=obs, final_obs=obs)
    first = first_stacks(step.obs, next(iter(before.values())).shape[1], padding)
    for name in obs.keys() - {MASK}:
        done = step.done.reshape(-1, *[1] * (obs[name].ndim - 1))
        obs[name] = namespace(done).where(done, first[name], obs[name])
    return step._replace(obs=obs, final_obs=pushed(before, step.final_obs))


def pushed(stacks: Leaves, frames: Leaves) -> Leaves:
    """The stacks, with these frames as their newest."""
    return {
        name: x if name == MASK else namespace(x).concatenate([stacks[name][:, 1:], x[:, None]], 1)
        for name, x in frames.items()
    }
