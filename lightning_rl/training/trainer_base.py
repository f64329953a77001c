"""The part of the Trainer that the parts of a run may depend on."""

import os
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.profilers import Profiler

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.clock import Clock
from lightning_rl.config.arguments import RemembersArguments
from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.config.plain_values import plain
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.errors import InputError
from lightning_rl.storage.run_folder import BEST, local_folder, readable_name
from lightning_rl.training import options
from lightning_rl.training.logs.best_metric import Monitor
from lightning_rl.training.options import Assignable
from lightning_rl.training.ranks import Ranks
from lightning_rl.training.signals import Signals


class TrainerBase(RemembersArguments, pl.Trainer):
    """The checked options, the clock and the ranks. It knows none of the parts that read them.

    Attributes:
        optional_gpu: The GPU that `accelerator: auto` has found, if a run may leave it aside.
        run_dir: The run's folder. Unless it was given, it is None until `fit` has chosen one.
        has_seed: Whether the seed was given, so that a resumed run's own does not replace it.
        run_name: Names the folder in which new runs are numbered.
        saves: Whether `last.ckpt` and `best.ckpt` are written.
        eval_interval: `val_check_interval`, in steps.
        as_written: Options in the form that a config gave them, before objects were built.
        assigned: Options that were assigned after construction.
        confined: The parts that an untrusted checkpoint has configured.
    """

    clock: Clock
    ranks: Ranks
    signals: Signals
    datamodule: EnvDataModule
    optional_gpu: tuple[Accelerator, torch.device] | None
    seed: int
    has_seed: bool
    compile: bool | str
    threads: int | None
    run_dir: Any
    run_name: str | None
    saves: bool
    picks_precision: bool
    monitor: Monitor
    logs_to_run_dir: bool
    detects_anomalies: bool
    eval_interval: int
    as_written: dict[str, Any]
    assigned: dict[str, Any]
    confined: list[object]
    callbacks: list[Callback]
    profiler: Profiler
    log_every_n_steps: int
    max_steps: Any = Assignable("fit_loop.epoch_loop.max_steps")
    min_steps: Any = Assignable("fit_loop.epoch_loop.min_steps")
    max_epochs: Any = Assignable("fit_loop.max_epochs", lambda _, count: count or -1)
    min_epochs: Any = Assignable("fit_loop.min_epochs", lambda _, count: count or 0)
    max_episodes: Any = Assignable("_max_episodes")
    stop_reward: Any = Assignable("_stop_reward")
    checkpoint_interval: Any = Assignable("_checkpoint_interval")
    max_time: Any = Assignable("time_limit", options.seconds_in)
    default_root_dir: Any = Assignable("_runs_folder", lambda *x: os.fspath(local_folder(*x)))

    @staticmethod
    def of(trainer: pl.Trainer) -> "TrainerBase":
        """The trainer that Lightning has passed to a hook, with this class's type."""
        if not isinstance(trainer, TrainerBase):
            raise InputError("Use lightning_rl.Trainer, which counts environment steps.")
        return trainer

    def run_settings(self, model: Algorithm, data: EnvDataModule, init_from: Any) -> dict[str, Any]:
        """A whole config. The trainer's options that were passed as objects are left out."""
        found = {**self.arguments(), **self.as_written, **plain(self.assigned)}
        found["max_steps"] = self.max_steps
        found["default_root_dir"] = readable_name(str(found["default_root_dir"] or "."))
        found["precision"] = self.asked_precision
        own = {
            k: v
            for k, v in found.items()
            if k not in ("seed", "run_dir") and not PLACEHOLDER.search(str(v))
        }
        groups: dict[str, Any] = {
            "model": model.settings(),
            "data": data.arguments(),
            "trainer": own,
        }
        if PLACEHOLDER.fullmatch(str(init_from)):
            groups["init_from"] = init_from
        elif init_from is not None:
            source = local_folder("init_from", init_from).resolve()
            is_file = source.suffix == ".ckpt" or source.is_file()
            groups["init_from"] = readable_name(str(source if is_file else source / BEST))
        return {"seed_everything": self.seed, **groups}

    @property
    def val_check_interval(self) -> float:
        """To Lightning, which reads this, an evaluation ends every epoch."""
        return 1.0

    @val_check_interval.setter
    def val_check_interval(self, steps: Any) -> None:
        if hasattr(self, "eval_interval"):  # or else Lightning is setting its own default
            self.eval_interval = options.steps_between_evaluations(steps)
            self.assigned["val_check_interval"] = steps

    @property
    def asked_precision(self) -> str:
        """Lightning's, or `auto`, which is `32-true` to Lightning."""
        return "auto" if self.picks_precision else str(self.precision)

    @property
    def has_run_minimum(self) -> bool:
        """Whether `min_steps` and `min_epochs` allow an early stop."""
        return bool(self.steps >= (self.min_steps or 0) and self.current_epoch >= self.min_epochs)

    @property
    def steps(self) -> int:
        """Environment steps so far, over all environments and ranks."""
        return self.clock.steps
