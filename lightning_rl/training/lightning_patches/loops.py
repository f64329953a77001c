"""Lightning's loops, counting environment steps.

Lightning has no public way to change what a step is, so these extend its private classes. An epoch
is one evaluation interval. Where a run stands follows from its step count alone, so it can resume
on any batch.
"""

import contextlib
from typing import Any

from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from lightning_rl.training.launch import Launch
from lightning_rl.training.launch_state import Pause
from lightning_rl.training.trainer_base import TrainerBase


class PatchedTrainer(TrainerBase):
    """Runs on the loops and connectors of this file."""

    def install_loops(self) -> None:
        """Replace Lightning's own, once its constructor has made them."""
        self.fit_loop = FitLoop(self)
        self.fit_loop.epoch_loop = EpochLoop(self)
        self._callback_connector = CallbackConnector(self)
        self._checkpoint_connector = CheckpointConnector(self)
        self._logger_connector = LoggerConnector(self)
        self._signal_connector = SignalConnector(self)

    def hand_over(self, launch: Launch) -> None:
        """Give them the launch that they now serve, whose stream is a new one."""
        loop = self.fit_loop
        loop._combined_loader = None
        for part in (loop, loop.epoch_loop, self._callback_connector, self._logger_connector):
            vars(part)["launch"] = launch

    def around_run(self, model: Any, ckpt_path: Any, run: Any) -> Any:
        """Called in every rank's process, before any hook. `run` does Lightning's part."""
        raise NotImplementedError

    def _run(self, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        return self.around_run(model, ckpt_path, super()._run)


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
