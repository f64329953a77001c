"""When a run is saved, what goes into the save besides Lightning's part, and the way back."""

from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.errors import RunError, notice
from lightning_rl.experience.evaluation import stream_seed
from lightning_rl.storage.atomic import writing
from lightning_rl.storage.chunks import folder_beside
from lightning_rl.storage.run_folder import BEST, LAST
from lightning_rl.training.launch_state import LaunchState
from lightning_rl.training.logs.run_logger import RunLogger
from lightning_rl.training.model_runtime import ModelRuntime
from lightning_rl.training.random_streams import restore_streams, seed_streams, stream_states
from lightning_rl.training.resuming import TASK, Resume


class Saver:
    """The progress of one launch: replay, episodes and random streams, for every rank."""

    runtime: ModelRuntime

    def __init__(self, launch: LaunchState, run_logger: RunLogger) -> None:
        self.run_logger = run_logger
        self.launch, self.trainer, self.model = launch, launch.trainer, launch.model
        self.saved_at = 0
        self._finished = False
        self._last_episodes: dict[str, Any] | None = None
        self._streams: dict[str, Any] | None = None

    def limits(self) -> list[Any]:
        """The settings that end a run. Under the same ones, a finished run stays finished."""
        trainer = self.trainer
        return [trainer.max_steps, trainer.max_epochs, trainer.max_episodes, trainer.stop_reward]

    def save_if_due(self, finished: bool = False) -> None:
        """Write `last.ckpt` once in each checkpoint interval, and at the end."""
        self._finished = finished
        trainer = self.trainer
        interval = self.launch.whole_batches(trainer.checkpoint_interval or trainer.eval_interval)
        if finished or self.model.steps // interval > self.saved_at // interval:
            self.save()

    def save(self) -> None:
        """Write `last.ckpt`, after the logs that lead up to it."""
        trainer, launch = self.trainer, self.launch
        launch.require_folder()
        self.run_logger.catch_up()
        self.run_logger.flush(sync=True)
        with writing(trainer.run_dir):
            for logger in trainer.loggers:
                logger.save()
        self.saved_at = self.model.steps
        if self._finished or launch.paused_by is not None:  # for a save_checkpoint() after fit()
            self._last_episodes = self._episodes()
        if trainer.saves and self.saved_at:  # at step 0, the same command starts as it did
            trainer.save_checkpoint(trainer.run_dir / LAST, weights_only=False)
            if launch.folder is not None:
                launch.folder.update_record(saved_step=self.saved_at)
                launch.folder.drop_kept_best()

    def progress(self, path: Path) -> dict[str, Any]:
        """All that an exact resume needs. Replay goes into files beside `path`."""
        model = self.model
        if not all(
            parameter.isfinite().all() for one in model.team for parameter in one.parameters()
        ):
            raise RunError(
                f"The weights hold NaN or infinity at step {model.steps}, so they are not saved. "
                "The last checkpoint is intact. Lower model.learning_rate."
            )
        own = {
            "learner": self.runtime.state_dict(folder_beside(path)),
            "collector": self._last_episodes or self._episodes(),
            "attributes": self.launch.data.assignments(),
            "streams": stream_states(model.device),
        }
        return {
            "ranks": self.trainer.ranks.gather(own),
            "compiled": model.updater.fast_path.compiled,
            "route": self.launch.route,
            "threads": self.launch.threads,
            "finished_under": self.limits() if self._finished else None,
        }

    def restore(self, resume: Resume) -> None:
        """Undo `progress`, as far as the new settings allow, and say where they do not."""
        trainer, model, collector = self.trainer, self.model, self.runtime.collector
        step = trainer.clock.steps = self.saved_at = resume.steps
        self._review_best(resume)
        saved, rank = resume.progress["ranks"], trainer.global_rank
        own = saved[rank % len(saved)]
        dropped = resume.changes.get("data.curriculum", (None,))[0] or ()
        self.launch.data.assign_again(own.get("attributes", {}), dropped)
        changed = [key for key in resume.changes if key.removeprefix("data.") in TASK]
        reason: str | None = None
        if len(saved) != trainer.world_size:
            reason = f"the run had {len(saved)} rank(s) and now has {trainer.world_size}"
        elif collector is not None:
            reason = f"{changed[0]} has changed" if changed else collector.restore(own["collector"])
        self.runtime.load_state_dict(own["learner"], folder_beside(resume.path.resolve()))
        if rank < len(saved):
            self._streams = own["streams"]
        else:
            model.rng = np.random.default_rng([trainer.seed, rank, step])
        if reason and collector is not None:
            collector.restart(stream_seed("training", trainer.seed, rank, step))
            notice(f"Resuming with new episodes, so not exactly: {reason}.")

    def set_random_streams(self) -> None:
        """Put the global generators where this rank's run has them."""
        entropy = (self.trainer.seed, self.trainer.global_rank, self.model.steps)
        seed_streams(stream_seed("exploration", *entropy, 1))
        if self._streams is not None:
            restore_streams(self._streams, self.model.device)

    def _episodes(self) -> dict[str, Any] | None:
        collector = self.runtime.collector
        return None if collector is None else collector.state_dict()

    def _review_best(self, resume: Resume) -> None:
        """Forget the best score if its checkpoint is lost, or if new ones are not comparable."""
        best, folder = self.trainer.run_dir / BEST, self.launch.folder
        if resume.rescored or self.launch.earlier_best is None:
            self.run_logger.best = None
        if resume.rescored and self.launch.earlier_best and folder is not None:
            kept = best.with_name(f"best_until_{self.model.steps}.ckpt")
            if not kept.exists():  # or else a launch from this step has replaced best.ckpt
                folder.copy(best, kept.name)
            notice(f"Scores are now measured differently. The best so far stays as {kept.name}.")
