"""What is known about one call of `fit`."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.config.comparison import code_name, with_horizon
from lightning_rl.config.plain_values import Settings
from lightning_rl.errors import notice
from lightning_rl.optim.products import Route
from lightning_rl.storage.run_folder import RunFolder
from lightning_rl.training.resuming import Resume
from lightning_rl.training.trainer_base import TrainerBase


class Pause(Exception):
    """Leaves the loops at a batch boundary, without the hooks that would end the epoch."""


class LaunchState:
    """The facts of a launch, which is one call of `fit`. `Launch` finds them, and parts read them.

    Attributes:
        batch_steps: Steps in one batch.
        epoch_steps: Steps between evaluations, in whole batches.
        paused_by: The signal that stopped the launch, 0 for `max_time`, or None.
        deadline: When the launch pauses, on the clock of `time.monotonic`.
        in_place: Whether it resumes the latest checkpoint of its own folder.
        earlier_best: The file that holds the resumed run's best policy up to its checkpoint.
        run_id: Marks the files that the run writes outside its folder.
        parent_record: The `run.json` of the run that this one is a fork or a copy of.
    """

    def __init__(
        self, trainer: TrainerBase, model: Algorithm, cleanup: contextlib.ExitStack
    ) -> None:
        self.trainer, self.model, self.data = trainer, model, trainer.datamodule
        self.cleanup, self.monitor = cleanup, trainer.monitor
        self.resume: Resume | None = None
        self.folder: RunFolder | None = None
        self.paused_by: int | None = None
        self.batch_steps = self.epoch_steps = self.threads = 1
        self.route: Route = "default"
        self.horizon: int = trainer.max_steps
        self.deadline: float = time.monotonic() + (
            math.inf if trainer.max_time is None else trainer.max_time
        )
        self.started = self.in_place = False
        self.earlier_best: Path | None = None
        self.run_id = ""
        self.parent_record: dict[str, Any] = {}
        self._init_from: Any = None

    @property
    def is_log_due(self) -> bool:
        """Whether the latest batch completed a logging interval."""
        return self.trainer.steps % self.trainer.log_every_n_steps < self.batch_steps

    @property
    def first_step(self) -> int:
        """Where this launch begins."""
        return self.resume.steps if self.resume else 0

    @property
    def is_warm(self) -> bool:
        """Whether the run began from weights that were trained already."""
        return self._init_from is not None

    @property
    def scores_start(self) -> bool:
        """Whether step 0 is evaluated: a policy that is already trained competes for the best."""
        is_trained = self.resume is None and self.is_warm
        return is_trained and self.data.eval_envs is not None

    def require_folder(self) -> None:
        """Call it before a write into the run's folder."""
        if self.folder is not None:
            self.folder.require_held()

    def is_comparable(self, tag: str | None) -> bool:
        """Whether a metric's values from earlier launches can be ranked with new ones."""
        return not (self.resume and self.resume.rescored and (tag or "").startswith("eval/"))

    def settings(self) -> Settings:
        """Every setting, as `config.yaml` and the checkpoints hold them."""
        return with_horizon(self.given_settings(), self.horizon)

    def given_settings(self) -> Settings:
        """`settings`, before the schedules are given their lengths."""
        return self.trainer.run_settings(self.model, self.data, self._init_from)

    def env_name(self) -> str:
        """A short name for the environment, or for the dataset of a run that has none."""
        if self.data.source is not None and not self.data.has_env:
            return self.data.source.path.stem
        source = (
            self.data.eval_env_config if self.data.envs is None else self.data.env_config
        ).source
        if isinstance(source, str) and source.endswith((":env", ":parallel_env", ":raw_env")):
            return code_name(source).partition(":")[0]  # all of PettingZoo's games have these names
        name = source if isinstance(source, str) else getattr(source, "id", None)
        name = name or getattr(getattr(source, "spec", None), "id", None)
        return str(name or getattr(source, "__name__", type(source).__name__)).rpartition(":")[2]

    def whole_batches(self, steps: int) -> int:
        """The nearest count on which a batch ends."""
        return max(1, round(steps / self.batch_steps)) * self.batch_steps

    def stop_reason(self, in_evaluation: bool = False) -> int | None:
        """This rank's signal, 0 if the time is up, or None.

        An evaluation with which a launch begins is played to its end, or no launch might pass it.
        """
        exempt = in_evaluation and self.model.steps == self.first_step
        late = time.monotonic() > self.deadline and not exempt
        return self.trainer.signals.received or (0 if late else None)

    def pause_if_asked(self, in_evaluation: bool = False) -> None:
        """Raise `Pause` on every rank if any has had a signal or has used up its time."""
        trainer, reason = self.trainer, self.stop_reason(in_evaluation)
        if trainer.ranks.count > 1 and trainer.ranks.sum(np.array([int(reason is not None)]))[0]:
            reason = max(own or 0 for own in trainer.ranks.gather(reason))
        if reason is not None:
            self.paused_by = reason
            raise Pause

    def say(self, message: str) -> None:
        """Print once, on rank 0."""
        if self.trainer.is_global_zero:
            notice(message)
