"""The record of a run: episodes, evaluations, periodic metrics and the best checkpoint."""

import contextlib
import time
from collections import deque
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.datasets.dataset import RawSteps
from lightning_rl.envs.step import SUCCESS
from lightning_rl.errors import InputError, RunError, notice
from lightning_rl.experience.episodes import Episode, Outcomes
from lightning_rl.experience.rollout import Rollout
from lightning_rl.storage import tables
from lightning_rl.storage.checkpoint import RUN_LOGGER
from lightning_rl.storage.run_folder import BEST
from lightning_rl.training.launch_state import LaunchState
from lightning_rl.training.logs.symptoms import Symptoms

WINDOW = 100
"""How many recent episodes the `rollout/` means cover."""

_MOST_UNREAD = 2_000_000
"""Steps whose episodes may wait on the device."""


class RunLogger(Callback):
    """The first callback, so that the others see current metrics. All ranks hold the same state.

    Attributes:
        learned_at: The step count after the last batch that was learned from.
        closed_at: The step count at the last evaluation, or the last epoch's end without one.
        postponed_at: The step count at which an evaluation was last put off.
        best: The step and the score of `best.ckpt`.
        best_excess: How far that policy is over the limits of `model.constraints`.
    """

    def __init__(self) -> None:
        self.begin(None)

    @property
    def state_key(self) -> str:
        return RUN_LOGGER

    def begin(self, launch: LaunchState | None) -> None:
        """Follow this launch, and forget an earlier one."""
        self._launch, self._symptoms = launch, launch and Symptoms(launch)
        self._to_review: Rollout | None = None
        self.recent: deque[Episode] = deque(maxlen=WINDOW)
        self.episodes = self.learned_at = self.closed_at = self.logged_at = 0
        self.postponed_at = -1
        self.best: tuple[int, float] | None = None
        self.best_excess = 0.0
        self._info: dict[str, list[float]] = {}
        self._metrics: dict[str, float] = {}
        self._rows: list[tuple[float | None, ...]] = []
        self._unread: deque[Outcomes] = deque()
        self._read_at = 0
        self._earlier_seconds = 0.0
        self._began = time.monotonic()
        self._speed_mark = (0, self._began)
        self._said_absent: set[str] = set()

    @property
    def launch(self) -> LaunchState:
        """The launch that is being recorded."""
        assert self._launch is not None
        return self._launch

    @property
    def is_closing_due(self) -> bool:
        """Whether an evaluation falls on this step and has not happened yet."""
        launch = self.launch
        trainer, step = launch.trainer, launch.trainer.steps
        ends = step >= trainer.max_steps or (trainer.should_stop and trainer.has_run_minimum)
        on_boundary = step % launch.epoch_steps < launch.batch_steps and step != self.postponed_at
        return (ends or on_boundary) and self.closed_at < step

    @property
    def seconds(self) -> float:
        """Wall time, summed over launches."""
        return round(self._earlier_seconds + time.monotonic() - self._began, 3)

    @property
    def mean_reward(self) -> float | None:
        """The mean return of the recent episodes."""
        return fmean(episode.reward for episode in self.recent) if self.recent else None

    @property
    def success_rate(self) -> float | None:
        """Of the recent episodes that say whether they succeeded."""
        successes = [one.success for one in self.recent if one.success is not None]
        return fmean(successes) if successes else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began = time.monotonic()
        self._speed_mark = (trainer.global_step, self._began)
        _show_to_callbacks(trainer, self._metrics)
        self._check_goals()

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Rollout | RawSteps,
        batch_idx: int,
    ) -> None:
        self.learned_at = trainer.global_step
        if isinstance(batch, RawSteps):  # an offline update has no episodes
            return self._log() if self.launch.is_log_due or self.is_closing_due else None
        assert batch.outcomes is not None
        self._unread.append(batch.outcomes)
        self._to_review = batch if self.launch.is_log_due or self.is_closing_due else None
        if self.is_closing_due and self._would_cut_first_episodes():
            self.postponed_at = self.learned_at
        own, due = self.launch.trainer, self.launch.is_log_due or self.is_closing_due
        has_goal = own.max_episodes is not None or own.stop_reward is not None
        can_wait = self.launch.data.tensors is not None and own.world_size == 1 and not has_goal
        if due or not can_wait or self.learned_at - self._read_at > _MOST_UNREAD:
            self._read_outcomes()
        return self._log() if due or (has_goal and self.is_closing_due) else None

    def _would_cut_first_episodes(self) -> bool:
        """An evaluation that restarts training's episodes waits until each has been played once."""
        launch, trainer = self.launch, self.launch.trainer
        is_last = 0 < trainer.max_epochs <= trainer.steps // launch.epoch_steps
        if is_last or not launch.data.restarts_episodes:
            return False
        return not trainer.ranks.all(launch.model.collector.all_have_ended())

    def catch_up(self) -> None:
        """Read all that still lies on the device, and raise for any fault in it."""
        self._read_outcomes()
        for member in self.launch.model.team:
            member.updater.means.catch_up()

    def _read_outcomes(self) -> None:
        while self._unread:
            self._record(self._unread[0])  # one that raises stays, and prevents any save
            self._unread.popleft()
        self._read_at = self.learned_at

    def _record(self, outcomes: Outcomes) -> None:
        episodes, ranks = outcomes.episodes, self.launch.trainer.ranks
        if ranks.count > 1 and ranks.sum(np.array([len(episodes)]))[0]:
            shares = ranks.gather(episodes)
            episodes = sorted((one for share in shares for one in share), key=lambda one: one.step)
        if episodes:
            assert self._symptoms
            self._symptoms.note(episodes)
            self.recent.extend(episodes)
            self.episodes += len(episodes)
            seconds = self.seconds
            self._rows += [(x.step, x.reward, x.length, seconds, x.success) for x in episodes]
            self._check_goals()
        for key, values in outcomes.info.items():
            total, count = self._info.get(key, (0.0, 0))
            self._info[key] = [total + sum(values), count + len(values)]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.closed_at = trainer.global_step
        self._log()
        self.judge()

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.state.fn == "fit":
            self.launch.require_folder()  # Lightning is about to log the scores

    def judge(self) -> None:
        """Record the latest evaluation, and save its policy if that is the best."""
        trainer, model = self.launch.trainer, self.launch.model
        step = trainer.global_step
        figures = model.eval_metrics() if trainer.enable_validation else {}
        if figures and trainer.is_global_zero:
            row = {tables.place_of(tag)[1]: value for tag, value in figures.items()}
            row |= {"step": step, "seconds": self.seconds}
            path = trainer.run_dir / tables.EVALUATIONS
            tables.append_rows(path, [list(row.values())], True, list(row))
        score, excess = self._monitored(figures), self._excess(figures)
        if score is not None and (
            self.best is None
            or excess < self.best_excess
            or (excess == self.best_excess and self.launch.monitor.beats(score, self.best[1]))
        ):
            self.best, self.best_excess = (step, score), excess
        if trainer.saves and (self.best is None or self.best[0] == step):
            if self.launch.folder is not None:
                self.launch.folder.keep_best()
            trainer.save_checkpoint(trainer.run_dir / BEST, weights_only=True)

    def describe_best(self) -> str:
        """For the run's last line."""
        if self.best is None:
            return ""
        said = f" Best {self.launch.monitor.shown(self.best[1])}, at step {self.best[0]:,}."
        if self.launch.model.constraints is None:
            return said
        if self.best_excess:
            return f"{said} No policy kept every limit, and that one comes nearest."
        return f"{said} That policy keeps every limit."

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._launch is not None and not isinstance(exception.__cause__, OSError):
            with contextlib.suppress(RunError):  # the first failure is the one to tell of
                self.flush()

    def flush(self, sync: bool = False) -> None:
        """Write the episodes that are not in `episodes.csv` yet."""
        rows, self._rows = self._rows, []
        self.launch.require_folder()
        if (rows or sync) and self.launch.trainer.is_global_zero:
            path = self.launch.trainer.run_dir / tables.EPISODES
            tables.append_rows(path, rows, sync, (*tables.COLUMNS[path.name], SUCCESS))

    def state_dict(self) -> dict[str, Any]:
        counts = (
            "episodes",
            "learned_at",
            "closed_at",
            "logged_at",
            "best",
            "best_excess",
            "seconds",
        )
        recent = [tuple(episode) for episode in self.recent]
        return {
            **{name: getattr(self, name) for name in counts},
            "recent": recent,
            "info": self._info,
            "metrics": self._metrics,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in ("episodes", "learned_at", "closed_at", "logged_at", "best"):
            setattr(self, name, state_dict[name])
        self.recent = deque((Episode(*episode) for episode in state_dict["recent"]), WINDOW)
        self._earlier_seconds, self._info = state_dict["seconds"], state_dict["info"]
        self._metrics, self.best_excess = state_dict["metrics"], state_dict.get("best_excess", 0.0)

    def _excess(self, evaluation: dict[str, float]) -> float:
        """Over the limits: that of an evaluation, or without one of the latest episodes."""
        if (constraints := self.launch.model.constraints) is None:
            return 0.0
        if not evaluation:
            return constraints.excess(constraints.training_costs())
        constraints.require_reported([f"eval/{key}" in evaluation for key in constraints.limits])
        costs = {key: evaluation[f"eval/{key}_sum"] for key in constraints.limits}
        constraints.note_evaluation(costs)
        return constraints.excess(costs)

    def _monitored(self, evaluation: dict[str, float]) -> float | None:
        """The score that chooses `best.ckpt`, or None if there is none this time."""
        trainer = self.launch.trainer
        if (metric := self.launch.monitor.metric) is None:
            return evaluation.get("eval/mean_reward", self.mean_reward)
        score: float | None = trainer.ranks.gather((self._metrics | evaluation).get(metric))[0]
        scores = self.launch.model.scores
        # An episode says whether it succeeded only when it ends.
        any_ended = self.episodes > 0
        if scores is not None and metric.startswith("eval/"):
            any_ended = scores.cut < len(scores.rewards)
        if score is None and self.best is None and any_ended:
            key = metric.rpartition("/")[2].replace("success_rate", SUCCESS)
            raise InputError(
                f"trainer.monitor: {metric} is not logged, because the environment's info has had "
                f"no {key!r}. Report it there, or monitor another metric."
            )
        return score

    def _check_goals(self) -> None:
        trainer = self.launch.trainer
        enough = trainer.max_episodes is not None and self.episodes >= trainer.max_episodes
        judged = trainer.stop_reward is not None and len(self.recent) == WINDOW
        if enough or (judged and self.mean_reward >= trainer.stop_reward):
            trainer.should_stop = True

    def _log(self) -> None:
        trainer, model = self.launch.trainer, self.launch.model
        step, now = trainer.global_step, time.monotonic()
        if step == self.logged_at:
            return
        self._read_outcomes()
        self.flush()
        metrics: dict[str, float] = {}
        for member in model.team:
            seats = member.policy.spec.seats
            prefix = f"train/{seats['policy']}" if seats and model.teammates else "train"
            metrics |= {f"{prefix}/{name}": value for name, value in member.diagnostics().items()}
        if model.constraints is not None:
            metrics |= model.constraints.metrics()
        if self.is_closing_due:
            metrics |= model.held_out_metrics()
        if self.mean_reward is not None:
            metrics["rollout/ep_rew_mean"] = self.mean_reward
            metrics["rollout/ep_len_mean"] = fmean(episode.length for episode in self.recent)
        if (rate := self.success_rate) is not None:
            metrics["rollout/success_rate"] = rate
        for key in trainer.datamodule.log_info:
            total, count = self._info.pop(key, (0.0, 0))
            if count:
                metrics[f"info/{key}"] = total / count
            elif key not in self._said_absent and self.episodes and trainer.is_global_zero:
                notice(f"data.log_info: the environment's info has had no {key!r} so far.")
            if count or self.episodes:
                self._said_absent.add(key)
        self._metrics = dict(metrics)
        if self._symptoms and self._to_review:
            self._symptoms.review(metrics, self.recent, self._to_review)
            self._to_review = None
        metrics["time/fps"] = (step - self._speed_mark[0]) / max(now - self._speed_mark[1], 1e-9)
        self.logged_at, self._speed_mark = step, (step, now)
        _show_to_callbacks(trainer, metrics)
        for logger in trainer.loggers:
            # `self.log` would pass the step through float32, which is wrong past 16 million.
            logger.log_metrics(metrics, step=step)


def _show_to_callbacks(trainer: Trainer, metrics: dict[str, float]) -> None:
    values = torch.tensor(list(metrics.values()), device=trainer.strategy.root_device)
    trainer.callback_metrics.update(zip(metrics, values, strict=True))
