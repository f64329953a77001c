"""Which transitions an update sees. Draws come from a NumPy generator, the same on any device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from lightning_rl.errors import InputError
from lightning_rl.replay.records import Sample
from lightning_rl.replay.storage import Storage
from lightning_rl.replay.sum_tree import SumTree
from lightning_rl.transfers import download, upload
from lightning_rl.validation import Fraction, NonNegative, checked, record_from

Reader = Callable[[np.ndarray, np.random.Generator], Sample]
"""Gives the transitions that start at some slots, on the learner's device."""

_FLOOR = 1e-6  # keeps a transition with no error in play


class Sampler:
    """Chooses slots and has them read."""

    def attach(self, storage: Storage) -> None:
        """Called once, with the empty storage."""
        self.storage = storage

    def added(self, rows: range) -> None:
        """Called with the rows that the storage has just taken in, or restored."""

    def sample(self, read: Reader, size: int, rng: np.random.Generator, beta: float) -> Sample:
        """A batch of `size` transitions. `beta` is the exponent of importance weights."""
        raise NotImplementedError

    def update(self, sample: Sample, errors: Tensor) -> None:
        """Take note of a sample's absolute TD errors."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`, which may be that of another sampler or of a larger replay."""


class UniformSampler(Sampler):
    """Every stored transition is equally likely."""

    def sample(self, read: Reader, size: int, rng: np.random.Generator, beta: float) -> Sample:
        return read(self.draw(size, rng), rng)

    def draw(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """The slots of a batch."""
        storage = self.storage
        low, high = storage.first * storage.envs, storage.head * storage.envs
        slots = rng.integers(low, high, size) % storage.slot_count
        while storage.has_skips and (skipped := ~storage.valid.take(slots)).any():
            if not storage.valid.take(storage.slots(storage.rows[-2:])).any():
                raise InputError("model.buffer_size: is too small to hold a transition. Raise it.")
            slots[skipped] = rng.integers(low, high, skipped.sum()) % storage.slot_count
        return slots


class MixedSampler(Sampler):
    """Takes a share of each batch from a dataset, and the rest from `own` (Ball et al., 2023).

    Args:
        own: Samples the replay.
        dataset: Gives a batch of the dataset, from its size and a generator.
        fraction: The dataset's share.
    """

    def __init__(
        self, own: Sampler, dataset: Callable[[int, np.random.Generator], Sample], fraction: float
    ) -> None:
        self.own, self.dataset, self.fraction = own, dataset, fraction

    def attach(self, storage: Storage) -> None:
        self.own.attach(storage)

    def added(self, rows: range) -> None:
        self.own.added(rows)

    def share_of(self, size: int) -> int:
        """How many of so many draws the dataset gets."""
        return min(size, math.ceil(size * self.fraction - 1e-9))

    def sample(self, read: Reader, size: int, rng: np.random.Generator, beta: float) -> Sample:
        """The replay's own transitions come first. Those of the dataset have a weight of 1."""
        count = self.share_of(size)
        if count == size:
            return self.dataset(size, rng)
        own, other = self.own.sample(read, size - count, rng, beta), self.dataset(count, rng)
        both = (one._replace(weight=None, slots=None) for one in (own, other))
        joined: Sample = tree_map(lambda a, b: a if a is None else torch.cat([a, b]), *both)
        weight = (
            None if own.weight is None else F.pad(own.weight, (0, len(other.reward)), value=1.0)
        )
        return joined._replace(weight=weight, slots=own.slots)

    def update(self, sample: Sample, errors: Tensor) -> None:
        self.own.update(sample, errors[: len(sample.slots)])

    def state_dict(self) -> dict[str, Any]:
        return self.own.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.own.load_state_dict(state)


class PriorityOptions(NamedTuple):
    """`model.prioritized`: the exponents of the priorities and of the importance weights."""

    alpha: NonNegative = 0.6
    beta: Any = 0.4


def priority_options(setting: Any) -> PriorityOptions:
    """`model.prioritized`, with `beta` as a schedule."""
    alpha, beta = record_from("model.prioritized", setting, PriorityOptions)
    if not isinstance(beta, dict):
        beta = {"start": checked("model.prioritized.beta", beta, Fraction), "end": 1.0}
    return PriorityOptions(alpha, beta)


class PrioritizedSampler(Sampler):
    """Proportional prioritized sampling (Schaul et al., 2016), by `error ** alpha`."""

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self.highest = 1.0
        self._first = 0

    def attach(self, storage: Storage) -> None:
        super().attach(storage)
        self.tree = SumTree(storage.slot_count)

    def added(self, rows: range) -> None:
        """New transitions get the highest priority so far, and those that left get none."""
        storage = self.storage
        left = storage.slots(range(self._first, storage.first)[: storage.length])
        new = storage.slots(rows)
        priorities = [np.zeros(len(left)), self.highest * storage.valid.take(new)]
        self.tree.assign(np.concatenate([left, new]), np.concatenate(priorities))
        self._first = storage.first

    def sample(self, read: Reader, size: int, rng: np.random.Generator, beta: float) -> Sample:
        """One transition from each of `size` equal ranges of the total priority."""
        sample = read(self.tree.find((np.arange(size) + rng.random(size)) / size), rng)
        slots = download(sample.slots)
        # The steps of a sequence are drawn together, by their mean priority.
        weight = self.tree.values[slots].reshape(size, -1).mean(1) ** -beta
        weight = (weight / weight.max()).astype(np.float32).repeat(len(slots) // size)
        return sample._replace(weight=upload(weight, sample.reward.device), slots=slots)

    def update(self, sample: Sample, errors: Tensor) -> None:
        exact = errors.numpy(force=True).astype(np.float64)
        priorities = ((exact + _FLOOR) ** self.alpha).astype(np.float32)
        self.highest = max(self.highest, float(priorities.max()))
        self.tree.assign(sample.slots, priorities)

    def state_dict(self) -> dict[str, Any]:
        priorities = self.tree.values[self.storage.slots(self.storage.rows)]
        return {"priorities": priorities.astype(np.float32), "highest_priority": self.highest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (saved := state.get("priorities")) is not None:
            slots = self.storage.slots(self.storage.rows)
            self.tree.assign(slots, saved[len(saved) - len(slots) :])
            self.highest = state["highest_priority"]
