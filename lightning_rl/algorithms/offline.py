"""Learning from a dataset alone: the settings, and the feed."""

from typing import Any

import numpy as np
import torch

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.feed import Feed
from lightning_rl.algorithms.footprint import Footprint
from lightning_rl.datasets import Dataset, DatasetSource, LoggedSteps
from lightning_rl.datasets.dataset import RawSteps
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError
from lightning_rl.limits import Need
from lightning_rl.validation import Count, Whole, validated


class OfflineAlgorithm(Algorithm):
    """An algorithm that a `DatasetFeed` gives `LoggedSteps`. A step is one update.

    Args:
        batch_size: Steps of the dataset in one update.
        random_shift: Pixels by which sampled images are moved at random.
    """

    feed: "DatasetFeed"
    validation_fraction = 0.0

    @validated("model.")
    def __init__(self, *, batch_size: Count = 256, random_shift: Whole = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch_size, self.random_shift = batch_size, random_shift
        self.feed = DatasetFeed(self)

    def training_step(self, batch: RawSteps, batch_idx: int) -> None:  # type: ignore[override]
        """Nothing was collected, so there are no rewards to shape and no statistics to keep."""
        self.advance_and_learn(batch, 1)


class DatasetFeed(Feed):
    """Updates on samples of `data.dataset`, and collects nothing.

    Attributes:
        slots: The steps that are drawn from.
        held_out: Those that no update sees.
    """

    collects = False
    model: OfflineAlgorithm
    dataset: Dataset

    def draw(self) -> RawSteps:
        """The next batch of the training loop, with raw observations."""
        return self.dataset.read(self.model.rng.choice(self.slots, self.draws))

    def learn(self, batch: RawSteps) -> None:
        model = self.model
        turn = model.steps % model.policy_delay == 0
        model.updater.run(self._update_on, model.steps, batch, turn)

    def _update_on(self, raw: RawSteps, actor_turn: bool) -> Any:
        batch = self.prepared(raw, self.model.random_shift)._replace(actor_turn=actor_turn)
        return *self.model.run_update(batch), None

    def prepared(self, raw: RawSteps, shift: int = 0) -> LoggedSteps:
        """What `dataset.read` gave, as `update` takes it."""
        sample = raw.sample
        obs, next_obs, mask, _ = self.inputs_of(sample, shift)
        numbers = (sample.action, self.model.scale_rewards(sample.reward), sample.discount)
        return LoggedSteps(obs, *numbers, next_obs, raw.next_action, raw.continues, mask)

    def held_out_batches(self) -> list[np.ndarray]:
        """The held-out steps, or one for each sequence, in pieces no larger than a batch."""
        slots = self.held_out[:: (self.sequences or (1,))[0]]
        return np.array_split(slots, -(-len(slots) // self.draws)) if len(slots) else []

    def check_dataset(self, source: DatasetSource | None) -> None:
        name = type(self.model).__name__
        if source is None:
            raise InputError(
                f"data.dataset: is required, since {name} learns from recorded steps. "
                "Give an .npz file, or a folder that `record` has written."
            )
        if self.model.needs_rewards:
            source.require_all_columns(name)
        self.require_sequences_fit(source.steps, "data.dataset")

    def check_batches(self, obs: Leaves) -> None:
        self.require_samples_fit(self.model.batch_size, self.model.random_shift)

    def memory_needs(self, footprint: Footprint, obs: Leaves, from_tensors: bool) -> list[Need]:
        return [footprint.replay_batch(self.model.batch_size, 1, obs, self.sequences)]

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        return steps

    def open(
        self,
        envs: Environments | None,
        source: DatasetSource | None,
        device: torch.device,
        speaks: bool,
    ) -> None:
        assert source is not None
        model, needs_ends = self.model, self.model.needs_rewards
        self.dataset = Dataset(
            source,
            model.policy,
            device,
            gamma=model.gamma,
            sequences=self.sequences,
            needs_ends=needs_ends,
            speaks=speaks,
        )

    def start(self, envs: Environments | None) -> None:
        self.start_statistics(self.dataset)
        self.slots, self.held_out = self.dataset.split(self.model.validation_fraction)
