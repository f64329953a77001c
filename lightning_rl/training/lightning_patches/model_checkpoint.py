"""Lightning's `ModelCheckpoint`, saving when it says it does and touching only its run's files."""

import time
from pathlib import Path, PurePath
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from lightning_rl.errors import InputError
from lightning_rl.storage.checkpoint import SECTION, read_checkpoint
from lightning_rl.storage.run_folder import BEST, LAST
from lightning_rl.training.launch_state import LaunchState
from lightning_rl.training.output_paths import is_inside


def is_written_by(launch: LaunchState, path: Path) -> bool:
    """Whether a file is a callback's checkpoint in the run's folder, or carries the run's id."""
    if not path.is_file() or _is_reserved(launch, path):
        return False
    try:
        run_id = read_checkpoint(path)[SECTION].get("run_id")
    except InputError:
        return False
    return run_id == launch.run_id or is_inside(path, launch.trainer.run_dir)


def _is_reserved(launch: LaunchState, path: Path) -> bool:
    is_top = path.parent.resolve() == launch.trainer.run_dir.resolve()
    return is_top and (path.name in (BEST, LAST) or path.name.startswith("best_until_"))


class RunModelCheckpoint(ModelCheckpoint):
    """A correction, as `callbacks.py` describes them."""

    launch: LaunchState
    _versions_all_names = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # It saves where the count is a multiple, which the count must be able to hit.
        if self._every_n_train_steps:
            self._every_n_train_steps = self.launch.whole_batches(self._every_n_train_steps)
        try:
            self.format_checkpoint_name({})
        except (ValueError, IndexError, KeyError) as error:
            raise InputError(
                f"trainer.callbacks: ModelCheckpoint cannot fill in the filename "
                f"{self.filename!r} ({error}). Write it like '{{step}}-{{eval/mean_reward:.1f}}'."
            ) from error
        super().setup(trainer, pl_module, stage)
        self._last_global_step_saved, self._last_checkpoint_saved = 0, ""
        self._keep_own_files(self.state_dict())  # the object may have served another run
        if self.launch.resume is not None and not self._enable_version_counter:
            self._enable_version_counter, self._versions_all_names = True, False
            self.launch.cleanup.callback(
                vars(self).update, _enable_version_counter=False, _versions_all_names=True
            )

    # When it saves.

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if not self._needs_scores(trainer):
            self._save_if_due(trainer, trainer.global_step - self.launch.batch_steps)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._needs_scores(trainer):
            interval = self.launch.epoch_steps
            self._save_if_due(trainer, (trainer.global_step - 1) // interval * interval)
        super().on_train_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if self.launch.paused_by is None and self.monitor not in (None, *trainer.callback_metrics):
            self.launch.say(f"ModelCheckpoint ranked nothing: {self.monitor} was never logged.")

    def _needs_scores(self, trainer: Trainer) -> bool:
        """Whether a save waits for an evaluation, so that its score is that of its weights."""
        named = (self.monitor or "").startswith("eval/") or "{eval/" in (self.filename or "")
        return named and trainer.enable_validation

    def _save_if_due(self, trainer: Trainer, last_chance: int) -> None:
        """Save if the interval has ended since the step `last_chance`."""
        if steps := self._every_n_train_steps:
            due = trainer.global_step // steps > last_chance // steps
        elif self._train_time_interval is not None:
            waited = time.monotonic() - (self._last_time_checked or 0)
            due = self.launch.trainer.ranks.all(waited >= self._train_time_interval.total_seconds())
        else:
            return
        if due and (self.monitor is None or self.monitor in trainer.callback_metrics):
            self._last_time_checked = time.monotonic()
            metrics = self._monitor_candidates(trainer)
            self._save_topk_checkpoint(trainer, metrics)
            self._save_last_checkpoint(trainer, metrics)

    # Which files it may replace or delete.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.launch.is_comparable(self.monitor):
            state_dict = {key: state_dict.get(key) for key in ("dirpath", "last_model_path")}
        self._keep_own_files(state_dict)
        if state_dict.get("best_model_path") and not self.best_model_path and self.launch.in_place:
            self.launch.say(
                f"ModelCheckpoint starts its ranking again, since {self.dirpath} holds no file "
                "that is known to be this run's. Earlier files stay."
            )

    def file_exists(self, filepath: Any, trainer: Trainer) -> bool:
        """Whether a name is taken, so that the new file needs a version in its name."""
        if _is_reserved(self.launch, Path(filepath)):
            return True
        exists = super().file_exists(filepath, trainer)
        return exists and (self._versions_all_names or not self._is_own(Path(filepath)))

    def _keep_own_files(self, state: dict[str, Any]) -> None:
        """Take from a state only the files that this run wrote, wherever they lie now."""
        saved, folder = state.get("best_k_models"), state.get("dirpath")
        ranked = [
            (path, score)
            for name, score in (saved.items() if isinstance(saved, dict) else ())
            if isinstance(score, Tensor) and score.ndim == 0 and (path := self._find(name, folder))
        ]
        ranked.sort(key=lambda pair: float(pair[1]), reverse=self.mode == "max")
        ranked = ranked[: self.save_top_k] if self.save_top_k >= 0 else ranked
        self.best_k_models = dict(ranked)
        self.best_model_path = self.kth_best_model_path = ""
        self.best_model_score = None
        if ranked:
            self.best_model_path, self.best_model_score = ranked[0]
            self.kth_best_model_path, self.kth_value = ranked[-1]
        elif self.monitor is None:
            self.best_model_path = self._find(state.get("best_model_path"), folder)
        self.last_model_path = self._find(state.get("last_model_path"), folder)

    def _find(self, saved: Any, saved_folder: Any) -> str:
        """The place of a saved path in today's folder, or "" unless this run's file is there."""
        if not isinstance(saved, str) or not isinstance(saved_folder, str):
            return ""
        try:
            path = Path(str(self.dirpath), PurePath(saved).relative_to(saved_folder))
            return str(path) if self._is_own(path) else ""
        except (ValueError, OSError):
            return ""

    def _is_own(self, path: Path) -> bool:
        linked = self.save_last == "link" and path.name.startswith(self.CHECKPOINT_NAME_LAST)
        is_plain = ".." not in path.parts and (linked or not path.is_symlink())
        return (
            is_plain and is_inside(path.parent, self.dirpath) and is_written_by(self.launch, path)
        )
