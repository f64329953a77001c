"""Frame stacking for a whole vector. Stacks are `[env, frame, ...]`, with the newest frame last."""

import numpy as np

from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.envs.step import Step


def first_stacks(frames: Leaves, depth: int) -> Leaves:
    """A new episode repeats its first frame. An action mask is never stacked."""
    return {name: x if name == MASK else x[:, None].repeat(depth, 1) for name, x in frames.items()}


def stack_step(before: Leaves, step: Step) -> Step:
    """`step`, with its frames pushed onto the stacks from before it."""
    obs = _pushed(before, step.obs)
    if not step.any_ended:
        return step._replace(obs=obs, final_obs=obs)
    for name, stacks in obs.items():
        if name != MASK:
            stacks[step.done] = step.obs[name][step.done, None]
    return step._replace(obs=obs, final_obs=_pushed(before, step.final_obs))


def _pushed(stacks: Leaves, frames: Leaves) -> Leaves:
    return {
        name: x if name == MASK else np.concatenate([stacks[name][:, 1:], x[:, None]], 1)
        for name, x in frames.items()
    }
