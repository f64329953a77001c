"""Learning from a dataset alone."""

from typing import Any, ClassVar

import numpy as np
import torch

from lightning_rl import checks
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.datasets import Dataset, DatasetSource, LoggedSteps
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError
from lightning_rl.optim.updater import Metrics


class OfflineAlgorithm(Algorithm):
    """Updates on samples of `data.dataset`. A step is one update, and nothing is collected.

    Args:
        batch_size: Steps of the dataset in one update.
        random_shift: Pixels by which sampled images are moved at random.
    """

    needs_rewards: ClassVar[bool] = True
    """False if observations and actions are all that it reads."""

    steps_per_rollout = 1
    dataset: Dataset

    def __init__(self, *, batch_size: int = 256, random_shift: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch_size = checks.count("model.batch_size", batch_size)
        self.random_shift = checks.count("model.random_shift", random_shift, 0)

    def update(self, batch: LoggedSteps) -> Metrics:
        """Take one step of learning, and return its metrics."""
        raise NotImplementedError

    def check_dataset(self, source: DatasetSource | None) -> None:
        if source is None:
            raise InputError(
                f"data.dataset: is required, since {type(self).__name__} learns from recorded "
                "steps. Give an .npz file, or a folder that `record` has written."
            )
        if self.needs_rewards:
            source.require_all_columns(type(self).__name__)

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        self.check_sampling(self.batch_size, self.random_shift)

    def load_dataset(
        self, source: DatasetSource, envs: Environments | None, device: torch.device, speaks: bool
    ) -> Dataset:
        return Dataset(
            source,
            self.policy,
            device,
            gamma=self.gamma,
            needs_ends=self.needs_rewards,
            speaks=speaks,
        )

    def draw_slots(self) -> np.ndarray:
        """The dataset's steps for the next update."""
        return self.rng.integers(self.dataset.size, size=self.batch_size)

    def draw(self) -> LoggedSteps:
        """The next update's batch, with raw observations."""
        return self.dataset.read(self.draw_slots())

    def training_step(self, batch: LoggedSteps, batch_idx: int) -> None:  # type: ignore[override]
        self.updater.advance(self.steps - 1)
        with self.actor_held(self.steps - 1):
            turn = self.steps % self.policy_delay == 0
            self.updater.run(self._update_on_raw, self.steps, batch, turn)
        self.average_over_ranks()

    def prepared(self, raw: Any, shift: int = 0) -> LoggedSteps:
        """What `dataset.read` gave, as `update` takes it."""
        obs, next_obs = (self.policy.preprocessor(x, shift) for x in (raw.obs, raw.next_obs))
        batch: LoggedSteps = raw._replace(obs=obs, next_obs=next_obs)
        return batch._replace(reward=self.scale_rewards(batch.reward))

    def _update_on_raw(self, raw: LoggedSteps, actor_turn: bool) -> Any:
        batch = self.prepared(raw, self.random_shift)._replace(actor_turn=actor_turn)
        return self.outputs(self.update(batch))

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        return steps
