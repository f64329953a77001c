"""The replay buffer, which joins a storage, a sampler and transforms."""

import gc
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_rl.envs.spaces import MASK, nest
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.replay.records import Sample, StoredSteps, Window
from lightning_rl.replay.samplers import Sampler, UniformSampler
from lightning_rl.replay.sequences import SequenceShape, read_sequences
from lightning_rl.replay.storage import Storage
from lightning_rl.replay.sum_tree import SumTree
from lightning_rl.replay.transforms import (
    Transform,
    episode_ended,
    n_step_sum,
    n_step_window,
    next_observations,
    observations,
    one_step_returns,
    step_values,
)
from lightning_rl.transfers import Array, Place, upload

_BYTES_AT_ONCE = 2**20

_ALIVE: "weakref.WeakSet[Replay]" = weakref.WeakSet()


_WORTH_A_COLLECTION = 2**18
"""Bytes. A collection takes a tenth of a second."""


def free_dropped_replays() -> None:
    """A trainer and its model refer to each other, and Python seldom looks for such pairs."""
    if (
        sum(x.nbytes for replay in _ALIVE for x in replay.storage.frames.values())
        > _WORTH_A_COLLECTION
    ):
        gc.collect()


class Replay:
    """The newest transitions of an off-policy algorithm. Indexing gives `StoredSteps`.

    Args:
        spec: The spaces of the environments.
        envs: How many are stepped together.
        size: The capacity, in steps.
        gamma: The discount.
        return_steps: The n of n-step returns.
        device: The learner's, on which samples arrive. The storage lies there too if it is a GPU
            with plenty of free memory, and otherwise on the host.
        to_env: Turns a batch of the network's actions into the environment's, for indexing.
        sampler: By default a uniform one.
        transforms: Applied in order to what is sampled.
        from_tensors: Whether steps come as tensors, which even on a CPU are then never read.
        sequences: Sample these, for a memory. A batch's size then counts sequences.
        prices: Of the costs that its steps have. Samples are charged what it holds at that time.
    """

    def __init__(
        self,
        spec: EnvSpec,
        envs: int,
        size: int,
        *,
        gamma: float,
        return_steps: int = 1,
        device: torch.device | str = "cpu",
        to_env: Callable[[np.ndarray], np.ndarray] = np.asarray,
        sampler: Sampler | None = None,
        transforms: Sequence[Transform] = (),
        from_tensors: bool = False,
        sequences: SequenceShape | None = None,
        prices: Tensor | None = None,
    ) -> None:
        self.sequences = sequences
        self.gamma, self.return_steps, self.device = gamma, return_steps, torch.device(device)
        self._space, self._to_env = spec.observation_space, to_env
        needed = size * Storage.bytes_per_step(spec, dense=True)
        place = Place.for_steps(self.device, needed, from_tensors)
        self.storage = Storage(spec, envs, size, place, prices)
        self.sampler = sampler or UniformSampler()
        self.transforms = list(transforms)
        _ALIVE.add(self)
        self.sampler.attach(self.storage)
        for transform in self.transforms:
            transform.attach(self.storage)

    @staticmethod
    def bytes_per_step(spec: EnvSpec, prioritized: bool = False, from_tensors: bool = False) -> int:
        """The memory that one step of capacity takes."""
        return Storage.bytes_per_step(spec, from_tensors) + prioritized * SumTree.BYTES_PER_LEAF

    def add(self, steps: Rollout | Experience) -> None:
        """Store the next steps of every environment, in place of the oldest."""
        head, steps = self.storage.head, steps if isinstance(steps, Rollout) else Rollout(*steps)
        for transform in self.transforms:
            transform.check(steps)
        self.storage.add(steps)
        self.announce(range(max(head, self.storage.first), self.storage.head))

    def announce(self, rows: range) -> None:
        """Tell the sampler and the transforms of rows that are new in the storage."""
        self.sampler.added(rows)
        for transform in self.transforms:
            transform.added(rows)

    def sample(self, batch_size: int, rng: np.random.Generator, beta: float = 0.0) -> Sample:
        """Draw transitions. `beta` is the exponent of a prioritized replay's importance weights."""
        return self.sampler.sample(self.read, batch_size, rng, beta)

    def samples(
        self, count: int, batch_size: int, rng: np.random.Generator, beta: float = 0.0
    ) -> Iterator[Sample]:
        """What so many calls of `sample` would give. Plain small ones are read in one go."""
        rows = batch_size * sum(self.sequences or (1,))
        together = _BYTES_AT_ONCE // (rows * self.storage.step_bytes * self.storage.depth)
        while count:
            count -= (size := min(count, max(1, together)) if self._is_plain else 1)
            if size == 1:
                yield self.sample(batch_size, rng, beta)
            else:
                yield from self.read(self._draw(size, batch_size, rng).ravel()).split(size)

    @property
    def _is_plain(self) -> bool:
        return type(self.sampler) is UniformSampler and not self.transforms

    @property
    def reads_in_graph(self) -> bool:
        """Whether `read` can be part of a compiled update, on slots from `draw`."""
        return self._is_plain and not self.storage.place.in_numpy

    def draw(self, batches: int, batch_size: int, rng: np.random.Generator) -> Tensor:
        """The slots that so many calls of `sample` would read, `[batches, batch_size]`."""
        return upload(self._draw(batches, batch_size, rng), self.device)

    def _draw(self, batches: int, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        assert isinstance(self.sampler, UniformSampler)
        return np.array([self.sampler.draw(batch_size, rng) for _ in range(batches)], np.int64)

    def update_priorities(self, sample: Sample, errors: Tensor) -> None:
        """Give the sampler the absolute TD errors of a sample, `[batch]`."""
        self.sampler.update(sample, errors)

    def __len__(self) -> int:
        """The number of transitions. A step that was spent on an autoreset is not one."""
        return len(self._steps())

    def __getitem__(self, index: SupportsIndex | slice) -> StoredSteps:
        """Copies of single steps as they happened: oldest first, and then by environment."""
        steps = self._steps()
        if isinstance(index, slice):
            return self._stored(np.array(steps[index], np.int64), slice(None))
        if not -len(steps) <= (position := operator.index(index)) < len(steps):
            raise IndexError(f"replay[{position}]: the replay holds {len(steps):,} transitions.")
        return self._stored(np.array([steps[position]]), 0)

    def read(self, chosen: Array, rng: Any = None) -> Sample:
        """The transitions that start at the `chosen` slots. `rng` serves the transforms."""
        if self.sequences is None:
            sample = self._transitions(chosen, rng)
        else:
            options = (self.sequences, self.return_steps, self.gamma)
            slots = self.storage.array(chosen)
            sample = read_sequences(self.storage, slots, *options, lambda x: self._changed(x, rng))
        return sample if self.storage.device == self.device else sample.to(self.device)

    def _changed(self, window: Window, rng: Any) -> Window:
        for transform in self.transforms:
            window = transform(window, rng)
        return window

    def _transitions(self, chosen: Array, rng: Any) -> Sample:
        storage = self.storage
        slots = storage.array(chosen)
        if self.return_steps == 1 and not self.transforms:
            reward, discount = one_step_returns(storage, slots, self.gamma)
            last, window = slots, None
        else:
            window = self._changed(n_step_window(storage, slots, self.return_steps), rng)
            reward, discount, last = n_step_sum(storage, window, self.gamma)
        obs, next_obs = observations(storage, slots), next_observations(storage, last)
        if window is not None and window.replaced:
            obs, next_obs = window.rewritten(obs), window.rewritten(next_obs)
        action = step_values(storage, "action", slots)
        return Sample(obs, action, reward, discount, next_obs, None, chosen)

    def _steps(self) -> range | np.ndarray:
        """The number of each transition, counted from the first step that was ever added."""
        storage = self.storage
        first, stop = storage.first * storage.envs, storage.head * storage.envs
        if not storage.has_skips:
            return range(first, stop)
        return first + np.flatnonzero(storage.valid.take(storage.slots(storage.rows)))

    def _stored(self, steps: np.ndarray, part: int | slice) -> StoredSteps:
        storage = self.storage
        slots = steps % storage.slot_count
        obs, next_obs = (
            {name: x.numpy(force=True)[part] for name, x in read(storage, slots).items()}
            for read in (observations, next_observations)
        )
        action, reward, terminated = (
            step_values(storage, name, slots).numpy(force=True)
            for name in ("action", "reward", "terminated")
        )
        truncated = episode_ended(storage, slots).numpy(force=True) & ~terminated
        return StoredSteps(
            nest(self._space, iter(obs.values())),
            tree_map(lambda x: x[part], self._to_env(action)),
            reward[part],
            terminated[part],
            truncated[part],
            nest(self._space, iter(next_obs.values())),
            obs.get(MASK),
        )
