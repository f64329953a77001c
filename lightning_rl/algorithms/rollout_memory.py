"""A rollout as sequences of one length, for the feeds that have no replay.

Each environment's steps are cut into blocks, which a minibatch takes whole. A block starts from
the state that each memory had there, and clears it wherever an episode starts.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.experience.rollout import Experience
from lightning_rl.policy.remembering import Remembering
from lightning_rl.transfers import is_host


class Blocks(NamedTuple):
    """`each` blocks of `length` steps in each of `envs`. The last may reach past `steps`."""

    steps: int
    envs: int
    length: int
    each: int

    @classmethod
    def even(cls, steps: int, envs: int, longest: int) -> "Blocks":
        """As few as possible, and of nearly one length."""
        count = math.ceil(steps / longest)
        return cls(steps, envs, math.ceil(steps / count), count)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The rows of the flat `[time, env]` in the blocks with these numbers, `[block, time]`."""
        place, env = np.divmod(numbers[:, None], self.envs)
        rows: np.ndarray = (place * self.length + np.arange(self.length)) * self.envs + env
        return rows

    def shuffled(
        self, valid: np.ndarray, size: int, rng: np.random.Generator, every: bool
    ) -> Iterator[np.ndarray]:
        """Every row once, about `size` at a time. One that is no step becomes another of those.

        Unless it must give `every` block, it leaves out those without a step.
        """
        order, together = rng.permutation(self.each * self.envs), max(1, round(size / self.length))
        valid = np.pad(valid.ravel(), (0, self.length * self.envs))
        if not every:
            order = order[valid[self.rows(order)].any(1)]
            order = np.resize(order, len(order) + -len(order) % together)
        for first in range(0, len(order), together):
            rows = self.rows(order[first : first + together]).ravel()
            if not (real := valid[rows]).all():
                rows[~real] = rng.choice(rows[real], (~real).sum()) if real.any() else rows[0]
            yield rows

    def around(self, rows: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers of the blocks that hold `rows`, all their rows, and the places of `rows`.

        Blocks repeat until there are `least`, so that all minibatches have one shape.
        """
        time, env = np.divmod(rows, self.envs)
        numbers, which = np.unique(time // self.length * self.envs + env, return_inverse=True)
        numbers = np.resize(numbers, max(len(numbers), least))
        # What lies past the rollout's end repeats its last step, and reaches no loss.
        last = (self.steps - 1) * self.envs + numbers[:, None] % self.envs
        return (
            numbers,
            np.minimum(self.rows(numbers), last),
            which * self.length + time % self.length,
        )


class Recalled(NamedTuple):
    """What one memory made of a rollout.

    Attributes:
        features: `[time + 1, env, size]`.
        final: `[time, env, size]`. Where a time limit ended an episode, of its final observation.
        states: `[block, size]`, before the first step of each.
        last: `[env, size]`, after the last step.
    """

    features: Tensor
    final: Tensor
    states: Tensor
    last: Tensor


def recall(
    memory: Remembering,
    features: Sequence[Tensor],
    previous: Sequence[Tensor],
    steps: Experience,
    state: Tensor,
    blocks: Blocks,
) -> Recalled:
    """Run a memory over a rollout, from `state`.

    `features` are the encoder's, of `obs` and of `final_obs`. `previous` are the actions before.
    """
    # A final observation goes on from its own episode's state, so a run stops at each time limit.
    on_host, length = is_host(state.device), blocks.steps
    cuts = steps.truncated.any(1).tolist() if on_host else [True] * length
    starts = steps.start.any(1).tolist() if on_host else [True] * (length + 1)
    firsts = range(0, length, blocks.length)
    edges = sorted({*firsts, length, length + 1, *(t + 1 for t in range(length) if cuts[t])})
    outputs, states, finals, last = [], {}, {}, state
    for first, stop in pairwise(edges):
        states[first], run = state, slice(first, stop)
        if 0 < first <= length:  # in a game, an agent's last move may come early
            last = torch.where(steps.valid[first - 1, :, None], state, last)
        if first and cuts[first - 1]:
            final, taken = (x[1][first - 1 : first] for x in (features, previous))
            finals[first - 1] = memory.unroll(final, taken, state, None)[0][0]
        start = steps.start[run] if any(starts[first + 1 : stop]) else None
        state = state * ~steps.start[first, :, None]
        output, state = memory.unroll(features[0][run], previous[0][run], state, start)
        outputs.append(output)
    whole = torch.cat(outputs)
    final = whole[1:].clone()
    for t, x in finals.items():
        final[t] = x
    return Recalled(whole, final, torch.cat([states[t] for t in firsts]).float(), last.float())
