"""What the algorithms without a replay share: reading a rollout's rows, whole or in epochs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Rollout

Columns = dict[str, Tensor]
_IMAGES_AT_ONCE = 256
_ROWS_AT_ONCE = 4096


class LatestRollout(Algorithm):
    """Learns from each rollout, and then drops it. By default that is one update on all of it."""

    n_epochs = 1

    def training_step(self, rollout: Rollout, batch_idx: int) -> None:
        self.updater.advance(self.steps - rollout.size * self.ranks.count)
        super().training_step(rollout, batch_idx)

    def valid_rows(self, rollout: Rollout) -> np.ndarray:
        """Indices of the transitions. A step spent on an autoreset becomes a random valid one."""
        valid = rollout.valid.ravel()
        rows = np.arange(valid.size)
        if not valid.all() and valid.any():
            rows[~valid] = self.rng.choice(rows[valid], (~valid).sum())
        return rows

    def shuffled_rows(self, rollout: Rollout, batch_size: int) -> Iterator[np.ndarray]:
        """Each of `n_epochs` visits every step once, in a new order."""
        for _ in range(self.n_epochs):
            order = self.rng.permutation(self.valid_rows(rollout))
            for first in range(0, len(order), batch_size):
                yield order[first : first + batch_size]

    def pieces(self, obs: Columns) -> list[tuple[slice, Columns]]:
        """Rows in runs whose activations fit in memory, and on a CPU in its cache."""
        count = len(next(iter(obs.values())))
        size = _ROWS_AT_ONCE if self.device.type == "cpu" else count
        size = _IMAGES_AT_ONCE if self.policy.preprocessor.images else size
        if count <= size:
            return [(slice(None), obs)]
        runs = [slice(first, first + size) for first in range(0, count, size)]
        return [(rows, {name: x[rows] for name, x in obs.items()}) for rows in runs]

    def require_whole_minibatch(self, batch_size: int, obs: Leaves) -> None:
        """Refuse a minibatch that is larger than the rollout."""
        if batch_size > (steps := self.steps_per_rollout * len(next(iter(obs.values())))):
            raise InputError(
                f"model.batch_size: a minibatch of {batch_size} is larger than the rollout of "
                f"{steps} (model.n_steps times data.num_envs). Lower it, or raise one of those."
            )

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        rows = steps_per_batch / ranks
        each = self.n_epochs * math.ceil(rows / getattr(self, "batch_size", rows))
        return steps / steps_per_batch * each


def flatten(columns: Columns) -> Columns:
    """Merge the `[time, env]` axes."""
    return {name: x.flatten(0, 1) for name, x in columns.items()}


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """The results of `pieces` as one tensor."""
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces))
