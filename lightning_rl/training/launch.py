"""One call of `fit`: from settings to a running loop, and from the loop to its checkpoints."""

import contextlib
import time
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.data.evaluation import stream_seed
from lightning_rl.data.module import EnvDataModule
from lightning_rl.errors import InputError, RunError, notice
from lightning_rl.files.atomic import atomic_write, writing
from lightning_rl.files.checkpoint import SECTION, locate, read_checkpoint
from lightning_rl.files.chunks import folder_beside
from lightning_rl.files.run_folder import BEST, LAST, RunFolder, safe_name
from lightning_rl.files.settings import Settings, learning_settings, with_horizon
from lightning_rl.policy.loading import load_weights
from lightning_rl.training import hardware, provenance
from lightning_rl.training.loops import Pause
from lightning_rl.training.origin import Origin, Resume, refuse_other_run, requeued_folder
from lightning_rl.training.random_streams import restore_streams, seed_streams, stream_states
from lightning_rl.training.signals import slurm_job
from lightning_rl.training.storage import RunFolderLogger

_ENV_SETTINGS = ("env", "env_kwargs", "wrappers", "max_episode_steps", "action_repeat", "atari")


class Launch:
    """Nothing is written until every check has passed.

    Attributes:
        batch_steps: Steps in one batch.
        epoch_steps: Steps between evaluations, in whole batches.
        paused_by: The signal that stopped the launch, 0 for `max_time`, or None.
    """

    def __init__(self, trainer: Any, model: Algorithm, cleanup: contextlib.ExitStack) -> None:
        self.trainer, self.model, self.cleanup = trainer, model, cleanup
        self.data: EnvDataModule = trainer.datamodule
        self.resume: Resume | None = None
        self.folder: RunFolder | None = None
        self.paused_by: int | None = None
        self.batch_steps = self.epoch_steps = 1
        self.horizon: int = trainer.max_steps
        self.started = self._finished = False
        self._saved_at = 0
        self._init_from: Any = None
        self._last_episodes: dict[str, Any] | None = None
        self._streams: dict[str, Any] | None = None
        self._began = time.monotonic()

    def settings(self) -> Settings:
        """Every setting, as `config.yaml` and the checkpoints hold them."""
        return with_horizon(self._given_settings(), self.horizon)

    def _given_settings(self) -> Settings:
        return self.trainer.run_settings(self.model, self.data, self._init_from)

    def prepare(self, ckpt_path: Any, init_from: Any) -> bool:
        """Check, build and claim the folder. False if the run is already finished."""
        trainer, model, ranks = self.trainer, self.model, self.trainer.ranks
        self._init_from = init_from
        origin = ranks.from_first(lambda: self._find_origin(ckpt_path))
        with ranks.refusing_together():
            checkpoint = origin.checkpoint and read_checkpoint(origin.checkpoint)
            if checkpoint:
                self.horizon = checkpoint[SECTION]["horizon"]
                earlier = checkpoint[SECTION]["settings"].get("init_from")
                self._init_from = init_from or earlier
                self.resume = Resume.check(origin, checkpoint, self._given_settings())
        if self._is_finished(origin):
            return False
        with ranks.refusing_together():
            self.cleanup.callback(self.data.close)
            seed_streams(trainer.seed + ranks.rank)
            spec = self.data.open(trainer.seed, ranks.rank)
            seed_streams(trainer.seed)
            with hardware.using_threads(1):  # an orthogonal matrix's rounding depends on threads
                model.ensure_built(spec)
            assert self.data.envs is not None
            model.check_feasible(self.data.envs.obs, trainer.num_devices)
            if checkpoint and origin.checkpoint:
                load_weights(model, checkpoint["state_dict"], origin.checkpoint)
            elif init_from is not None:
                source = locate(init_from)
                load_weights(model, read_checkpoint(source)["state_dict"], source)
        self.batch_steps = model.calls_per_batch * self.data.envs.count * ranks.count
        self.epoch_steps = self._whole_batches(trainer.eval_interval)
        self._choose_hardware(self.data.envs.count)
        trainer.run_dir = ranks.from_first(lambda: self._claim(origin))
        self._adapt_lightning()
        return True

    def start(self) -> None:
        """Connect the learner and restore its progress. Lightning has restored the rest."""
        trainer, model = self.trainer, self.model
        model.connect()
        self.started = True
        if self.resume is not None:
            self._restore(self.resume)
        if self._compile:
            graphed = model.device.type == "cuda" and trainer.world_size == 1
            model.updater.compile(
                [*model.parameters(), *model.buffers()], graphed, trainer.ranks.all
            )
            if self._obstacle:
                model.updater.fast_path.give_up(self._obstacle)
        envs = model.collector.envs
        place = "workers" if self.data.workers and not envs.came_as_vector else "process"
        self.say(
            f"{type(model).__name__} on {self._env_name()}: {model.device.type}"
            + (f" x {trainer.world_size}" if trainer.world_size > 1 else "")
            + f", {self.threads} thread(s), {envs.count} environment(s) in {place}, "
            + ("compiled" if model.updater.fast_path.compiled else "eager")
            + f" update. {f'Resuming at step {model.steps:,} in' if self.resume else 'Writing to'} "
            + f"{trainer.run_dir}"
        )

    def set_random_streams(self) -> None:
        """Put the global generators where this rank's run has them."""
        entropy = (self.trainer.seed, self.trainer.global_rank, self.model.steps)
        seed_streams(stream_seed("exploration", *entropy, 1))
        if self._streams is not None:
            restore_streams(self._streams, self.model.device)

    def pause_if_asked(self, in_evaluation: bool = False) -> None:
        """Raise `Pause` on every rank if any has had a signal or has used up `max_time`."""
        trainer = self.trainer
        late = (
            trainer.time_limit is not None and time.monotonic() - self._began > trainer.time_limit
        )
        reason = trainer.signals.received or (0 if late and not in_evaluation else None)
        if trainer.ranks.count > 1 and trainer.ranks.sum(np.array([int(reason is not None)]))[0]:
            reason = max(own or 0 for own in trainer.ranks.gather(reason))
        if reason is not None:
            self.paused_by = reason
            raise Pause

    def save_if_due(self, finished: bool = False) -> None:
        """Write `last.ckpt` once in each checkpoint interval, and at the end."""
        self._finished = finished
        interval = self._checkpoint_steps
        if finished or self.model.steps // interval > self._saved_at // interval:
            self.save()

    def save(self) -> None:
        """Write `last.ckpt`, after the logs that lead up to it."""
        trainer = self.trainer
        trainer.journal.flush(trainer, sync=True)
        with writing(trainer.run_dir):
            for logger in trainer.loggers:
                logger.flush() if isinstance(logger, RunFolderLogger) else logger.save()
        self._saved_at = self.model.steps
        if self._finished or self.paused_by is not None:  # for a save_checkpoint() after fit()
            self._last_episodes = self.model.collector.state_dict()
        if trainer.saves:
            trainer.save_checkpoint(trainer.run_dir / LAST, weights_only=False)
            if self.folder is not None:
                self.folder.update_record(saved_step=self._saved_at)

    def progress(self, path: Path) -> dict[str, Any]:
        """All that an exact resume needs, from every rank. Replay goes into files beside `path`."""
        model = self.model
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise RunError(
                f"The weights hold NaN or infinity at step {model.steps}, so they are not saved. "
                "The last checkpoint is intact. Lower model.learning_rate."
            )
        own = {
            "learner": model.progress_state(folder_beside(path)),
            "collector": self._last_episodes or model.collector.state_dict(),
            "streams": stream_states(model.device),
        }
        return {
            "ranks": self.trainer.ranks.gather(own),
            "compiled": model.updater.fast_path.compiled,
            "threads": self.threads,
            "finished_under": self._limits() if self._finished else None,
        }

    def close(self, error: BaseException | None = None) -> None:
        """Record how the launch ended, and tell the user."""
        if (
            self.folder is None
            or not self.folder.record()
            or not hasattr(self, "_checkpoint_steps")
        ):
            return
        steps, best = self.trainer.steps, self.trainer.journal.best
        if error is not None:
            if (
                isinstance(error, InputError)
                and not self.trainer.journal.learned_at
                and not self.resume
            ):
                return self.folder.discard()
            status = "failed" if isinstance(error, Exception) else "stopped"
            with contextlib.suppress(RunError):
                self.folder.update_record(status=status, step=steps, error=str(error)[-2000:])
        elif self.paused_by is not None:
            self.folder.update_record(status="stopped", step=steps)
            how = f"Resume with: fit --ckpt_path {self.folder.path}"
            self.say(f"Stopped at step {steps:,}. {how if self.trainer.saves else 'Not saved.'}")
        else:
            self.folder.update_record(status="finished", step=steps)
            score = f" Best mean return: {best[1]:.1f}, at step {best[0]:,}." if best else ""
            self.say(f"Finished at step {steps:,}.{score} Results are in {self.folder.path}")
        return None

    def say(self, message: str) -> None:
        """Print once, on rank 0."""
        if self.trainer.is_global_zero:
            notice(message)

    def _find_origin(self, ckpt_path: Any) -> Origin:
        run_dir = self.trainer.run_dir
        if run_dir is None and ckpt_path is None:
            run_dir = requeued_folder(self._parent_folder(), self._given_settings())
        origin = Origin.find(ckpt_path, run_dir)
        if origin.folder is not None and origin.folder.exists():
            folder = self._lock(RunFolder(origin.folder))  # before reading what a live run replaces
            origin = Origin.find(ckpt_path, run_dir)
            if not origin.in_place:
                refuse_other_run(folder, self._given_settings())
        return origin

    def _lock(self, folder: RunFolder) -> RunFolder:
        folder.lock()
        self.cleanup.callback(folder.unlock)
        folder.record()
        self.folder = folder
        return folder

    def _is_finished(self, origin: Origin) -> bool:
        resume, trainer = self.resume, self.trainer
        if resume is None:
            return False
        steps, limits = resume.section["steps"], resume.progress["finished_under"]
        if limits != self._limits() and not (limits and steps >= trainer.max_steps):
            return False
        advice = f"Raise trainer.max_steps above {steps:,} to go on."
        if not origin.in_place or resume.changes:
            raise InputError(f"trainer.max_steps: the run in {resume.path} is finished. {advice}")
        trainer.run_dir = origin.folder
        if self.folder is not None and self.folder.record().get("status") != "finished":
            self.folder.update_record(status="finished", step=steps)
        early = "It met its stopping condition." if steps < trainer.max_steps else advice
        self.say(f"The run in {origin.folder} is already finished, at step {steps:,}. {early}")
        return True

    def _limits(self) -> list[Any]:
        trainer = self.trainer
        return [trainer.max_steps, trainer.max_epochs, trainer.max_episodes, trainer.stop_reward]

    def _choose_hardware(self, envs: int) -> None:
        """A resume keeps the earlier choices, which affect rounding, unless the user overrules."""
        trainer, model, resume = self.trainer, self.model, self.resume
        device = trainer.strategy.root_device
        threads = hardware.choose_threads(model, envs, device, trainer.num_devices)
        updates = model.planned_updates(trainer.max_steps, self.batch_steps, trainer.world_size)
        wanted = model.compiles and updates >= hardware.WORTH_COMPILING
        if resume is not None:
            threads = min(resume.progress["threads"], hardware.usable_cores())
            earlier = resume.section["settings"]["trainer"]
            longer = trainer.max_steps > earlier.get("max_steps", 0)
            wanted = resume.progress["compiled"] or (wanted and longer)
        self.threads: int = trainer.threads or threads
        self._compile = wanted if trainer.compile == "auto" else trainer.compile
        self._obstacle = hardware.compile_obstacle(trainer, model)
        hardware.keep_freed_memory()
        self.cleanup.enter_context(hardware.using_threads(self.threads))

    def _claim(self, origin: Origin) -> Path:
        folder, resume, trainer = self.folder, self.resume, self.trainer
        if folder is None:
            named = RunFolder(origin.folder) if origin.folder else None
            folder = self._lock(named or RunFolder.new_version(self._parent_folder()))
            folder.check_free()
        step = resume.section["steps"] if resume else 0
        launch = provenance.describe_launch(step)
        if resume is not None:
            changes = {key: {"from": old, "to": new} for key, (old, new) in resume.changes.items()}
            launch |= {"changes": changes}
            if not origin.in_place:
                launch["forked_from"] = str(resume.path.resolve())
        folder.update_record(
            **provenance.describe_machine(trainer.strategy.root_device),
            status="running",
            error=None,
            step=step,
            horizon=self.horizon,
            slurm_job=slurm_job(),
            launches=[*folder.record().get("launches", []), launch],
        )
        folder.write_config(self.settings())
        if resume is not None and not origin.in_place:
            parents = resume.path.resolve().parents[:2]  # a ModelCheckpoint's files lie one down
            if source := next((path for path in parents if (path / BEST).exists()), None):
                folder.inherit(source, read_checkpoint(source / BEST)[SECTION]["steps"] <= step)
        folder.rewind(step)
        return folder.path

    def _adapt_lightning(self) -> None:
        trainer = self.trainer
        self._checkpoint_steps = self._whole_batches(trainer.checkpoint_interval)
        trainer.limit_val_batches = 1.0 if self.data.eval_envs is not None else 0
        if trainer.logs_to_run_dir:
            trainer.loggers = [RunFolderLogger(trainer.run_dir)]
        for callback in trainer.callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = callback.dirpath or str(trainer.run_dir / "checkpoints")
                # It saves where the count is a multiple, which the count must be able to hit.
                if callback._every_n_train_steps:
                    callback._every_n_train_steps = self._whole_batches(
                        callback._every_n_train_steps
                    )

    def _restore(self, resume: Resume) -> None:
        trainer, model, collector = self.trainer, self.model, self.model.collector
        collector.steps = self._saved_at = resume.section["steps"]
        best = trainer.run_dir / BEST
        if not trainer.ranks.from_first(best.exists):
            trainer.journal.best = None
        elif _yardstick(resume.section["settings"]) != _yardstick(self.settings()):
            trainer.journal.best = None
            kept = best.with_name(f"best_until_{collector.steps}.ckpt")
            self.say(f"Scores are now measured differently. The best so far stays as {kept.name}.")
            if trainer.is_global_zero:
                with atomic_write(kept) as file:
                    file.write(best.read_bytes())
        if model.rate("actor").at(collector.steps) == 0 and collector.steps < trainer.max_steps:
            self.say(
                "Warning: model.learning_rate has decayed to 0. Give a new one with --ckpt_path."
            )
        saved, rank = resume.progress["ranks"], trainer.global_rank
        own = saved[rank % len(saved)]
        changed = [key for key in resume.changes if key.removeprefix("data.") in _ENV_SETTINGS]
        reason: str | None
        if len(saved) != trainer.world_size:
            reason = f"the run had {len(saved)} rank(s) and now has {trainer.world_size}"
        else:
            reason = f"{changed[0]} has changed" if changed else collector.restore(own["collector"])
        model.load_progress_state(own["learner"], folder_beside(resume.path))
        if rank < len(saved):
            self._streams = own["streams"]
        else:
            model.rng = np.random.default_rng([trainer.seed, rank, collector.steps])
        if reason:
            collector.restart(stream_seed("training", trainer.seed, rank, collector.steps))
            notice(f"Resuming with new episodes, so not exactly: {reason}.")

    def _whole_batches(self, steps: int) -> int:
        return max(1, round(steps / self.batch_steps)) * self.batch_steps

    def _parent_folder(self) -> Path:
        name = self.trainer.run_name or f"{type(self.model).__name__}_{self._env_name()}".lower()
        return Path(self.trainer.default_root_dir) / safe_name(name)

    def _env_name(self) -> str:
        source = self.data.recipe.source
        name = source if isinstance(source, str) else getattr(source, "id", None)
        name = name or getattr(getattr(source, "spec", None), "id", None)
        return str(name or getattr(source, "__name__", type(source).__name__)).rpartition(":")[2]


def _yardstick(settings: Settings) -> list[Any]:
    """What makes two evaluations comparable."""
    data, learning = settings["data"], learning_settings(settings)
    judged = [data[key] for key in ("eval_env", "eval_env_kwargs", "eval_deterministic")]
    return [
        *(learning[f"data.{key}"] for key in _ENV_SETTINGS),
        *judged,
        bool(data["eval_episodes"]),
    ]
