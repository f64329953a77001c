"""What a replay gives to a learner, to a transform and to a user."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_rl.transfers import Array, upload


class Past(NamedTuple):
    """What a sample of sequences has besides their observations.

    Attributes:
        action: `[sequence, time - 1, size]`, the one that followed each observation.
        places: `[sequence, 2, length]`, the times of each row's observation and its next one.
    """

    action: Tensor
    places: Tensor


class Sample(NamedTuple):
    """A batch of transitions for one update.

    Attributes:
        obs: Raw leaves, `[batch, ...]`, with their frames stacked.
        action: `[batch, size]`, as the network gives it.
        reward: `[batch]`, the discounted sum over `return_steps`, not normalized.
        discount: `[batch]`, by which to weigh the value of `next_obs`. 0 after termination.
        next_obs: The true observation that followed, also where an episode ended.
        weight: `[batch]`, importance weights, or None without priorities.
        slots: Where the transitions lie in the storage.
        past: With this, `obs` holds `[sequence, time, ...]`, and `next_obs` is empty.
    """

    obs: dict[str, Tensor]
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: dict[str, Tensor]
    weight: Tensor | None
    slots: Array
    past: Past | None = None

    def split(self, count: int) -> list["Sample"]:
        """So many equal parts of a sample without weights. They share its memory."""

        def parts(x: Array) -> Any:
            return x.reshape(count, -1, *x.shape[1:])

        obs, next_obs = ([{} for _ in range(count)] for _ in range(2))  # type: ignore[var-annotated]
        for whole, each in ((self.obs, obs), (self.next_obs, next_obs)):
            for name, x in whole.items():
                for one, part in zip(each, parts(x), strict=True):
                    one[name] = part
        numbers, nothing = map(parts, (self.action, self.reward, self.discount)), [None] * count
        past = nothing if self.past is None else map(Past, *map(parts, self.past))
        return list(map(Sample, obs, *numbers, next_obs, nothing, parts(self.slots), past))

    def to(self, device: torch.device) -> "Sample":
        """The same transitions on `device`. The slots stay where they are."""
        moved: Sample = tree_map_only(
            Tensor, lambda x: upload(x, device), self._replace(slots=None)
        )
        return moved._replace(slots=self.slots)


class Window(NamedTuple):
    """Sampled steps with those that follow them, before their rewards are summed.

    A window may run past the end of its episode. The steps beyond that end do not count.

    Attributes:
        slots: `[batch, return_steps]`. The first of each row is the sampled step.
        reward: `[batch, return_steps]`.
        terminated: `[batch, return_steps]`.
        replaced: Leaves, `[batch, ...]`, that take the place of the stored ones in both the
            observation and the next observation, such as a new goal.
        replaced_rows: `[batch]`, true where they do. None stands for every row.
    """

    slots: Tensor
    reward: Tensor
    terminated: Tensor
    replaced: dict[str, Tensor]
    replaced_rows: Tensor | None = None

    def rewritten(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Stored `[batch, ...]` observations, with the leaves that are replaced."""
        if (rows := self.replaced_rows) is None:
            return obs | {name: x.expand_as(obs[name]) for name, x in self.replaced.items()}
        return obs | {
            name: torch.where(rows.view(-1, *[1] * (x.ndim - 1)), x.to(obs[name]), obs[name])
            for name, x in self.replaced.items()
        }


class StoredSteps(NamedTuple):
    """`model.replay[i]` or `model.replay[a:b]`, in NumPy arrays. A slice adds a leading axis.

    Attributes:
        obs: Not normalized, and with its frames stacked, as `policy.predict` takes it: one array,
            or dicts and tuples of arrays that are nested like the observation space.
        action: The action that the environment received.
        reward: That of this one step. It is not normalized, and clipped only on Atari.
        terminated: True where no value follows. On Atari that includes a lost life.
        truncated: True where the episode was cut short without terminating.
        next_obs: The true observation that followed, also where an episode ended.
        action_mask: The legal actions at `obs`, or None if the environment reports none.
    """

    obs: Any
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_obs: Any
    action_mask: np.ndarray | None
