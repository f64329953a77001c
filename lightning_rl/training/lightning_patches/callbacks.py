"""Corrections to stock callbacks, which count optimizer steps and trust their saved state.

For the length of a launch, each class here stands between a stock class and the user's object. So
the object stays the one that the user holds, and a subclass's own methods still come first.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, OnExceptionCheckpoint, Timer, WeightAveraging
from lightning.pytorch.callbacks.weight_averaging import EMAWeightAveraging

from lightning_rl.training.launch_state import LaunchState
from lightning_rl.training.lightning_patches.model_checkpoint import (
    RunModelCheckpoint,
    is_written_by,
)


class RunEarlyStopping(EarlyStopping):
    """Keeps the patience that was given, and forgets a best score that is not comparable."""

    launch: LaunchState

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.launch.is_comparable(self.monitor):
            super().load_state_dict({**state_dict, "patience": self.patience})


class RunOnExceptionCheckpoint(OnExceptionCheckpoint):
    """At the end it deletes its file only if this run wrote it or resumed from it."""

    launch: LaunchState

    def teardown(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        path, resume = Path(self.ckpt_path), self.launch.resume
        if (resume and resume.path == path) or is_written_by(self.launch, path):
            super().teardown(trainer, *args, **kwargs)


class RunTimer(Timer):
    """Pauses the launch, as `max_time` does. The stock timer would end the run for good."""

    launch: LaunchState

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._end_time = dict.fromkeys(self._end_time)
        if self._duration is not None and self._interval == "step":
            self.launch.deadline = min(self.launch.deadline, time.monotonic() + self._duration)

    def _check_time_remaining(self, trainer: Trainer) -> None:
        if self.launch.started and (self.time_remaining() or 0) < 0:
            self.launch.deadline = -math.inf

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._duration is None:  # a limit applies to each launch, or none could go on
            super().load_state_dict(state_dict)


class RunWeightAveraging(WeightAveraging):
    """Until its first update the average follows the model, instead of staying untrained."""

    launch: LaunchState
    _average_model: Any
    is_swapped = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.is_swapped, self._latest_update_step = False, 0

    def _swap_models(self, pl_module: LightningModule) -> None:
        super()._swap_models(pl_module)
        self.is_swapped = not self.is_swapped

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, *args, **kwargs)
        if self._average_model.n_averaged == 0:
            self._average_model.module.load_state_dict(pl_module.state_dict())


class RunEMAWeightAveraging(RunWeightAveraging, EMAWeightAveraging):
    """Updates after each batch that passes a multiple of `update_every_n_steps`."""

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        if step_idx is not None and self.update_every_n_steps > 0:
            past = step_idx % self.update_every_n_steps
            step_idx -= past if past < self.launch.batch_steps else 0
        return super().should_update(step_idx, epoch_idx)


_CORRECTIONS = (
    RunModelCheckpoint,
    RunEarlyStopping,
    RunOnExceptionCheckpoint,
    RunTimer,
    RunEMAWeightAveraging,
    RunWeightAveraging,
)


@contextlib.contextmanager
def corrected(callback: Any, launch: LaunchState) -> Iterator[None]:
    """Give a callback its correction, if it has one, for the length of the block."""
    own = type(callback)
    correction = next((one for one in _CORRECTIONS if issubclass(own, one.__bases__[-1])), None)
    if correction is None:
        yield
        return
    bases = (correction,) if issubclass(correction, own) else (own, correction)
    # The class's name is the key of the callback's state in a checkpoint.
    names = {"__qualname__": own.__qualname__, "__module__": own.__module__}
    callback.__class__ = type(own.__name__, bases, {**names, "launch": launch})
    try:
        yield
    finally:
        callback.__class__ = own


def use_averaged_weights(callbacks: list[Callback], model: LightningModule, wanted: bool) -> bool:
    """Give the model a `WeightAveraging`'s weights, or its own. Returns which it had."""
    had = False
    for callback in callbacks:
        if isinstance(callback, RunWeightAveraging) and (had := callback.is_swapped) != wanted:
            callback._swap_models(model)
    return had
