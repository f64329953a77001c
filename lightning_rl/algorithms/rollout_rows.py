"""What the feeds without a replay share: a rollout's rows, and the checks of their number."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.feed import Feed
from lightning_rl.algorithms.footprint import Footprint
from lightning_rl.datasets import DatasetSource
from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError
from lightning_rl.experience.rollout import Rollout
from lightning_rl.limits import Need
from lightning_rl.transfers import is_host

Columns = dict[str, Tensor]
_IMAGES_AT_ONCE = 256
_ROWS_AT_ONCE = 4096


class RolloutRows(Feed):
    """Learns from each rollout, and then drops it. A row is a step of the flat `[time, env]`."""

    model: Algorithm

    def valid_rows(self, rollout: Rollout) -> np.ndarray:
        """Every row once. A step that was spent on an autoreset becomes a random valid one."""
        valid = rollout.valid.ravel()
        rows = np.arange(valid.size)
        if not valid.all() and valid.any():
            rows[~valid] = self.model.rng.choice(rows[valid], (~valid).sum())
        return rows

    def pieces(self, obs: Columns) -> list[tuple[slice, Columns]]:
        """Rows in runs whose activations fit in memory, and on a CPU in its cache."""
        count = len(next(iter(obs.values())))
        size = _ROWS_AT_ONCE if is_host(self.model.device) else count
        size = _IMAGES_AT_ONCE if self.model.policy.preprocessor.images else size
        if count <= size:
            return [(slice(None), obs)]
        runs = [slice(first, first + size) for first in range(0, count, size)]
        return [(rows, {name: x[rows] for name, x in obs.items()}) for rows in runs]

    def check_dataset(self, source: DatasetSource | None) -> None:
        if source is not None:
            raise InputError(
                f"data.dataset: {type(self.model).__name__} learns only from its own rollouts. "
                "Clone the dataset with --model BC, and start from that run with --init_from."
            )

    def check_batches(self, obs: Leaves) -> None:
        size, steps = self.model.batch_size, self.model.steps_per_rollout
        if size > (steps := steps * len(next(iter(obs.values())))):
            raise InputError(
                f"model.batch_size: a minibatch of {size} is larger than the rollout of "
                f"{steps} (model.n_steps times data.num_envs). Lower it, or raise one of those."
            )

    def memory_needs(self, footprint: Footprint, obs: Leaves, from_tensors: bool) -> list[Need]:
        return [footprint.on_policy(self.model.steps_per_rollout, self.model.batch_size, obs)]

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        rows = steps_per_batch / ranks
        each = self.model.n_epochs * math.ceil(rows / (self.model.batch_size or rows))
        return steps / steps_per_batch * each


def flatten(columns: Columns) -> Columns:
    """Merge the `[time, env]` axes."""
    return {name: x.flatten(0, 1) for name, x in columns.items()}


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """The results of `pieces` as one tensor."""
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces))
