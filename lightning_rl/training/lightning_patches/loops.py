"""Lightning's loops, counting environment steps.

This is the one file that overrides Lightning's private loop classes. An epoch is one evaluation
interval. Where a run stands follows from its step count alone, so it can resume on any batch.
"""

import contextlib
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from lightning_rl.training.launch import Launch
from lightning_rl.training.launch_state import Pause
from lightning_rl.training.trainer_base import TrainerBase


def hand_over(trainer: Trainer, launch: Launch) -> None:
    """Give the loops and connectors of this file the launch that they now serve."""
    fit_loop, connectors = (
        trainer.fit_loop,
        (trainer._callback_connector, trainer._logger_connector),
    )
    for part in (fit_loop, fit_loop.epoch_loop, *connectors):
        vars(part)["launch"] = launch


class EpochLoop(_TrainingEpochLoop):
    """Batches up to the next evaluation."""

    trainer: TrainerBase
    launch: Launch

    @property
    def global_step(self) -> int:
        return self.trainer.steps

    @property
    def _batches_that_stepped(self) -> int:
        """The x axis of everything that Lightning logs."""
        return self.global_step

    @_batches_that_stepped.setter
    def _batches_that_stepped(self, value: int) -> None:
        pass

    def run(self, data_fetcher: Any) -> None:
        if self.launch.run_logger.is_closing_due:
            # The run was saved between an epoch's last batch and its end.
            self.reset()
            super().on_advance_end(data_fetcher)
            return
        super().run(data_fetcher)
        run_logger = self.launch.run_logger
        while run_logger.postponed_at == self.global_step and not run_logger.is_closing_due:
            self.batch_progress.reset_on_run()
            super().run(data_fetcher)

    def reset(self) -> None:
        super().reset()
        launch = self.launch
        batches = self.global_step % launch.epoch_steps // launch.batch_steps
        _set_count(self.batch_progress.current, batches)

    def on_run_start(self, data_fetcher: Any) -> None:
        iter(data_fetcher)
        super().on_run_start(data_fetcher)

    def on_advance_end(self, data_fetcher: Any) -> None:
        self.launch.pause_if_asked()
        if self.launch.run_logger.is_closing_due:
            super().on_advance_end(data_fetcher)
        else:
            self.launch.saver.save_if_due()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        return bool(self.trainer.enable_validation and self.launch.run_logger.is_closing_due)

    def _build_kwargs(self, kwargs: Any, batch: Any, batch_idx: int) -> Any:
        """Lightning would inspect the signature of `training_step` for every batch."""
        return {"batch": batch, "batch_idx": batch_idx}

    def _broadcast_sigterm_tensor(self) -> None:
        """The ranks agree on signals in `pause_if_asked`."""


class FitLoop(_FitLoop):
    """Epochs up to `max_steps`."""

    launch: Launch
    epoch_loop: EpochLoop

    @property
    def done(self) -> bool:
        return super().done and not self.launch.run_logger.is_closing_due

    def run(self) -> None:
        self.launch.start()
        try:
            super().run()
        except Pause:
            if self.trainer.validating:
                self.epoch_loop.val_loop._on_evaluation_model_train()
            self.trainer.training = True
            self.launch.saver.save()
            self.on_run_end()

    def on_run_start(self) -> None:
        self._set_epoch()
        super().on_run_start()
        if self.launch.scores_start:
            self.trainer.validating = True
            self.epoch_loop.val_loop.run()
            self.trainer.training = True
            self.launch.run_logger.judge()
        self.launch.saver.set_random_streams()  # last, because earlier hooks may draw

    def on_advance_end(self) -> None:
        super().on_advance_end()
        self._set_epoch()
        if not self.done:
            self.launch.pause_if_asked()
        self.launch.saver.save_if_due(finished=self.done)

    def _set_epoch(self) -> None:
        epoch = (
            self.trainer.global_step - self.launch.run_logger.is_closing_due
        ) // self.launch.epoch_steps
        _set_count(self.epoch_progress.current, epoch)
        _set_count(self.epoch_progress.total, epoch)

    def _warn_if_modules_in_eval_mode(self) -> None:
        """Target networks are, by design."""


class LoggerConnector(_LoggerConnector):
    """Makes `log_every_n_steps` count environment steps, which advance by a rollout at a time."""

    launch: Launch

    @property
    def should_update_logs(self) -> bool:
        return self.launch.is_log_due if self.trainer.training else super().should_update_logs


class CallbackConnector(_CallbackConnector):
    """Hands the callbacks to the launch, once those from `configure_callbacks` have joined."""

    launch: Launch

    def _attach_model_callbacks(self) -> None:
        super()._attach_model_callbacks()
        if self.trainer.state.fn == "fit":
            self.launch.open_parts()


class CheckpointConnector(_CheckpointConnector):
    """Lightning would search a callback's folder for a checkpoint that nobody has asked for."""

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        return ckpt_path and super()._parse_ckpt_path(state_fn, ckpt_path, *args, **kwargs)


class SignalConnector(_SignalConnector):
    """Lightning's handlers would exit without saving, or save in the middle of an update."""

    def register_signal_handlers(self) -> None:
        pass


class NoProfiler(PassThroughProfiler):
    """Lightning enters a profiling block some thirty times in a batch. This makes it cheap."""

    _nothing = contextlib.nullcontext()

    def profile(self, action_name: str) -> Any:
        return self._nothing


def _set_count(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count
