"""The dataset that feeds Lightning's training loop."""

from collections.abc import Iterator

from torch.utils.data import IterableDataset

from lightning_rl.data.collector import Collector
from lightning_rl.data.curriculum import Curriculum
from lightning_rl.data.rollout import Rollout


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
            self.curriculum.advance(self.collector.envs, self.collector.steps)
            yield self.collector.collect(self.vector_steps)
