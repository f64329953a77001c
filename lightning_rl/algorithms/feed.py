"""What every feed offers. The three feeds are in `on_policy.py`, `off_policy.py`, `offline.py`."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.footprint import Footprint
from lightning_rl.datasets import Dataset, DatasetSource
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.errors import InputError
from lightning_rl.limits import Need
from lightning_rl.networks.normalization import BatchNorm
from lightning_rl.policy.normalizer import Normalizer
from lightning_rl.policy.remembering import History, Inputs
from lightning_rl.replay import Sample, SequenceShape
from lightning_rl.transfers import Array

SEQUENCE_LENGTH, _BURN_IN = 32, 16


class Feed:
    """Turns experience into batches, and has its algorithm update on each.

    Attributes:
        model: The algorithm, whose settings it follows.
        dataset: The steps of `data.dataset`, once they are loaded.
    """

    collects: ClassVar[bool] = True
    """Whether the run steps environments to learn from."""
    acts_ahead: ClassVar[bool] = False
    """Whether an action may be chosen before the updates that precede its step."""
    stores: ClassVar[bool] = False
    """Whether it keeps steps for later, so that a game must give it whole episodes."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.dataset: Dataset | None = None

    # While a run learns.

    def behavior(self, obs: Leaves, start: Array) -> Array:
        """What the collector acts with."""
        return self.model.explore(obs, start)

    def draw(self) -> Any:
        """The training loop's next batch, from a feed that does not collect."""
        raise NotImplementedError

    def schedules_at(self, before: int, after: int) -> int:
        """The step whose schedules hold for the updates that follow those between the two."""
        return before

    def learn(self, batch: Any) -> None:
        """Make the updates that follow one batch of the training loop."""
        raise NotImplementedError

    @property
    def warm_up_end(self) -> int:
        """The step up to which actions are random and nothing is learned."""
        return 0

    def take_errors(self, errors: Tensor) -> None:
        """From inside an update: each sample's error, `[batch]`, for a feed that draws by them."""

    def diagnostics(self) -> dict[str, float]:
        """Its own `train/` metrics."""
        return {}

    # Before a run starts. `obs` has a row for each environment.

    def check_dataset(self, source: DatasetSource | None) -> None:
        """Refuse a dataset that it cannot learn from, or the lack of one that it needs."""
        raise NotImplementedError

    def check_batches(self, obs: Leaves) -> None:
        """Refuse batches that these networks and environments cannot give or take."""
        raise NotImplementedError

    def memory_needs(self, footprint: Footprint, obs: Leaves, from_tensors: bool) -> list[Need]:
        """What it will store, and what one update takes."""
        raise NotImplementedError

    def planned_updates(self, steps: int, steps_per_batch: int, ranks: int) -> float:
        """How many updates a run of `steps` makes, which decides whether compiling pays."""
        raise NotImplementedError

    def open(
        self,
        envs: Environments | None,
        source: DatasetSource | None,
        device: torch.device,
        speaks: bool,
    ) -> None:
        """Read what it needs of the environments and the dataset. It may still refuse them."""

    def start(self, envs: Environments | None) -> None:
        """Begin a run, once the networks are on their device."""

    def detours(self) -> Iterator[str]:
        """A notice for each thing that keeps its batches from staying on the device."""
        return iter(())

    # Between launches.

    def state_dict(self, folder: Path) -> dict[str, Any]:
        """What an exact resume needs. Anything large goes into files in `folder`."""
        return {} if self.dataset is None else {"dataset": self.dataset.checksum}

    def load_state_dict(self, state: dict[str, Any], folder: Path) -> None:
        """Undo `state_dict`."""

    def after_save(self, folder: Path) -> None:
        """Delete the files that the checkpoint now in place does not list."""

    # What the feeds that draw samples share.

    @property
    def sequences(self) -> SequenceShape | None:
        """What a sample is made of, if the policy has a memory."""
        model = self.model
        if model.policy.memory is None:
            return None
        length = model.sequence_length or min(SEQUENCE_LENGTH, math.ceil(model.batch_size / 4))
        usual = model.policy.memory.memory.reach or _BURN_IN
        return SequenceShape(length, usual if model.burn_in is None else model.burn_in)

    @property
    def draws(self) -> int:
        """The steps in a sample, or the sequences that hold at least `batch_size` steps."""
        return math.ceil(self.model.batch_size / (self.sequences or (1,))[0])

    def inputs_of(self, sample: Sample, shift: int) -> tuple[Inputs, Inputs, Any, Any]:
        """A sample's observations and next ones as an encoder takes them, and their masks."""
        policy, past = self.model.policy, sample.past
        if past is None:
            obs, next_obs = (policy.preprocessor(x, shift) for x in (sample.obs, sample.next_obs))
            return obs, next_obs, sample.obs.get(MASK), sample.next_obs.get(MASK)
        previous = nn.functional.pad(policy.actions.taken(past.action), (0, 0, 1, 0))
        count, time = previous.shape[:2]
        raw = {name: x.flatten(0, 1) for name, x in sample.obs.items()}
        steps = policy.preprocessor(raw, shift, time)
        firsts = time * torch.arange(count, device=previous.device)[:, None]
        now, then = (
            History(steps, previous, (firsts + x).flatten()) for x in past.places.unbind(1)
        )
        if MASK not in raw:
            return now, then, None, None
        return now, then, raw[MASK][now.rows], raw[MASK][then.rows]

    def require_sequences_fit(self, most: int, what: str) -> None:
        """Refuse a `sequence_length` above `most`, which is what the setting `what` allows."""
        length = self.model.sequence_length
        if self.model.policy.memory is not None and length and length > most:
            raise InputError(
                f"model.sequence_length: a sequence of {length:,} steps is longer than the "
                f"{most:,} of {what}. Lower it, or raise that."
            )

    def require_samples_fit(self, batch_size: int, random_shift: int) -> None:
        """Refuse samples that the networks and observations cannot take."""
        self.require_sequences_fit(batch_size, "model.batch_size")
        layers: Sequence[nn.Module] = list(self.model.modules())
        normalizing = (one for one in layers if isinstance(one, nn.BatchNorm1d | BatchNorm))
        if batch_size == 1 and any(layer.training for layer in normalizing):
            raise InputError("model.batch_size: BatchNorm needs at least 2 transitions in a batch.")
        if random_shift and not self.model.policy.preprocessor.images:
            raise InputError("model.random_shift: the observations hold no image to shift.")

    def start_statistics(self, dataset: Dataset) -> None:
        """Give the normalizers that have seen nothing yet all of a dataset."""
        preprocessor, scaler = self.model.policy.preprocessor, self.model.reward_scaler
        normalizers = [m for m in preprocessor.modules() if isinstance(m, Normalizer)]
        if normalizers and not any(one.count for one in normalizers):
            for obs in dataset.all_observations():
                preprocessor.update(obs)
        if scaler is not None and not scaler.normalizer.count:
            scaler.update(dataset.rewards())
            scaler.returns = None
