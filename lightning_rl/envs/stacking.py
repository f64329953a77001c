"""Frame stacking for a whole vector. Stacks are `[env, frame, ...]`, with the newest frame last."""

import numpy as np

from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.envs.step import Step
from lightning_rl.envs.values import namespace


def first_stacks(frames: Leaves, depth: int) -> Leaves:
    """A new episode repeats its first frame. An action mask is never stacked."""
    return {
        name: x if name == MASK else namespace(x).stack([x] * depth, 1)
        for name, x in frames.items()
    }


def stack_step(before: Leaves, step: Step) -> Step:
    """`step`, with its frames pushed onto the stacks from before it."""
    obs = _pushed(before, step.obs)
    if not step.any_ended:
        return step._replace(obs=obs, final_obs=obs)
    for name, stacks in obs.items():
        if name == MASK:
            continue
        if isinstance(stacks, np.ndarray):
            stacks[step.done] = step.obs[name][step.done, None]
        else:  # a GPU would have to wait for the number of rows
            done = step.done.reshape(-1, *[1] * (stacks.ndim - 1))
            obs[name] = step.obs[name][:, None].where(done, stacks)
    return step._replace(obs=obs, final_obs=_pushed(before, step.final_obs))


def _pushed(stacks: Leaves, frames: Leaves) -> Leaves:
    return {
        name: x if name == MASK else namespace(x).concatenate([stacks[name][:, 1:], x[:, None]], 1)
        for name, x in frames.items()
    }
