"""The one progress bar."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from lightning_rl.progress import progress_bar
from lightning_rl.text import shown_score
from lightning_rl.training.logs.run_logger import RunLogger
from lightning_rl.training.trainer_base import TrainerBase


class StepBar(ProgressBar):
    """Steps, speed, time left and recent return. In a log file it is a line every 30 seconds."""

    def __init__(self, run_logger: RunLogger) -> None:
        super().__init__()
        self._run_logger = run_logger
        self._bar: Any = None
        self._enabled = True
        self._episodes = 0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        tqdm.write(kwargs.get("sep", " ").join(map(str, args)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer.max_steps, trainer.global_step, " steps")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._run_logger.episodes != self._episodes:
            self._show_returns()
        self._bar.update(min(trainer.global_step, trainer.max_steps) - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._show_returns()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._open(
                TrainerBase.of(trainer).datamodule.eval_episodes // trainer.world_size,
                0,
                " episodes",
            )

    def on_episodes_played(self, count: int) -> None:
        """Follow a `validate`."""
        self._bar.update(count - self._bar.n)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._bar.n = self._bar.total
            self._close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()

    def _open(self, total: int, done: int, unit: str) -> None:
        self._bar = progress_bar(total, done, unit, self._enabled)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show_returns(self) -> None:
        self._episodes = self._run_logger.episodes
        scores = self._run_logger.launch.model.scores
        figures = {"return": self._run_logger.mean_reward, "success": self._run_logger.success_rate}
        if scores is not None:
            figures |= {"eval": scores.mean_reward}
            figures |= {"eval success": scores.summary().get("success_rate")}
            figures |= {f"eval {key}": value for key, value in scores.info.items()}
        shown = [
            f"{name} {shown_score(value) if name in ('return', 'eval') else f'{value:.3g}'}"
            for name, value in figures.items()
            if value is not None
        ]
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
