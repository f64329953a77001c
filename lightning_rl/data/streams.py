"""The datasets that feed Lightning's training loop."""

from collections.abc import Callable, Iterator

from torch.utils.data import IterableDataset

from lightning_rl.clock import Clock
from lightning_rl.datasets.dataset import RawSteps
from lightning_rl.experience.collector import Collector
from lightning_rl.experience.curriculum import Curriculum
from lightning_rl.experience.rollout import Rollout


class TransitionStream(IterableDataset[Rollout]):
    """Collects each rollout when it is asked for, with the policy of that moment.

    It has a length, because Lightning prefetches from a dataset without one. It needs no
    `DataLoader`, whose iterator would draw from torch's global generator.
    """

    def __init__(
        self, collector: Collector, vector_steps: int, epoch_steps: int, curriculum: Curriculum
    ) -> None:
        self.collector, self.vector_steps, self.curriculum = collector, vector_steps, curriculum
        self._length = epoch_steps // (vector_steps * collector.steps_per_vector_step)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Rollout]:
        for _ in range(self._length):
            self.curriculum.advance(self.collector.envs, self.collector.clock.steps)
            yield self.collector.collect(self.vector_steps)


class DatasetStream(IterableDataset[RawSteps]):
    """Draws the batch of each offline update, and counts it as one step."""

    def __init__(self, draw: Callable[[], RawSteps], clock: Clock, epoch_steps: int) -> None:
        self.draw, self.clock, self._length = draw, clock, epoch_steps

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[RawSteps]:
        for _ in range(self._length):
            yield self.next_batch()

    def next_batch(self) -> RawSteps:
        """Advance the clock, and draw."""
        self.clock.steps += 1
        return self.draw()
