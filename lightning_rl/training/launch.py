"""One call of `fit`: from settings to a claimed folder and a running loop."""

import contextlib
import functools
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.data.goals import GoalRules
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError, RunError
from lightning_rl.optim.cuda_graph import CudaGraphs
from lightning_rl.policy.loading import load_weights
from lightning_rl.runs.atomic import writing
from lightning_rl.runs.checkpoint import SECTION, read_checkpoint
from lightning_rl.runs.run_folder import BEST, RunFolder, safe_name
from lightning_rl.settings.learning import learning_changes
from lightning_rl.settings.trust import foreign_names
from lightning_rl.training import hardware, parts, places, provenance
from lightning_rl.training.base import TrainerBase
from lightning_rl.training.callbacks import corrected
from lightning_rl.training.cluster import slurm_job, slurm_restarts
from lightning_rl.training.feasibility import OpenedData, check_feasible, open_data
from lightning_rl.training.loggers import open_loggers
from lightning_rl.training.random_streams import seed_streams
from lightning_rl.training.resuming import (
    Resume,
    ResumeSource,
    ended_unsaved,
    refuse_other_run,
    requeued_folder,
)
from lightning_rl.training.run_logger import RunLogger
from lightning_rl.training.saving import Saver
from lightning_rl.training.signals import Interrupted
from lightning_rl.training.state import LaunchState
from lightning_rl.training.storage import RunFolderLogger
from lightning_rl.training.transfer import Transfer
from lightning_rl.training.unused import unused_settings
from lightning_rl.training.wiring import Wiring
from lightning_rl.transfers import is_host


class Launch(LaunchState):
    """One call of `fit`. Nothing is written until every check has passed."""

    def __init__(
        self,
        trainer: TrainerBase,
        model: Algorithm,
        run_logger: RunLogger,
        cleanup: contextlib.ExitStack,
    ) -> None:
        super().__init__(trainer, model, cleanup)
        self.run_logger, self.saver = run_logger, Saver(self, run_logger)
        self._claimed = False
        self._before: dict[str, bytes] | None = None

    def prepare(self, ckpt_path: Any, init_from: Any) -> bool:
        """Check, build and claim the folder. False if the run is already finished."""
        trainer, model, ranks = self.trainer, self.model, self.trainer.ranks
        self._init_from = init_from
        places.check_folders(trainer)
        origin = ranks.from_first(lambda: self._find_origin(ckpt_path))
        self.in_place = origin.in_place
        with ranks.refusing_together():
            checkpoint = origin.checkpoint and read_checkpoint(origin.checkpoint)
            if checkpoint:
                self.horizon = checkpoint[SECTION]["horizon"]
                earlier = checkpoint[SECTION]["settings"].get("init_from")
                self._init_from = init_from or earlier
                self.resume = Resume.check(origin, checkpoint, self._given_settings())
        self.has_best = ranks.from_first(self._check_history)
        if checkpoint and origin.checkpoint and self._is_finished(origin):
            model.restore_weights(checkpoint, origin.checkpoint)  # for a script that goes on
            return False
        if origin.finished:
            self.say(f"The run in {origin.folder} is already finished. It kept no checkpoint.")
            return False
        with ranks.refusing_together():
            self.cleanup.callback(self.data.close)
            seed_streams(trainer.seed + ranks.rank)
            opened = open_data(model, self.data, trainer.seed, ranks.rank, trainer.num_devices)
            self._build(opened, checkpoint, origin.checkpoint, init_from)
        steps = model.steps_per_rollout * opened.envs * ranks.count
        self.batch_steps = 1 if self.data.envs is None else steps
        self.epoch_steps = self.whole_batches(trainer.eval_interval)
        self._choose_hardware(opened.envs)
        with ranks.refusing_together():
            place = (self.data.envs, trainer.strategy.root_device, trainer.is_global_zero)
            model.dataset = opened.source and model.load_dataset(opened.source, *place)
        self._compare_ranks()
        trainer.run_dir, self.run_id = ranks.from_first(lambda: self._claim(origin))
        self._claimed = True
        self.run_logger.begin(self)
        trainer.limit_val_batches = 1.0 if self.data.eval_envs is not None else 0
        if trainer.logs_to_run_dir:
            trainer.loggers = [RunFolderLogger(trainer.run_dir)]
        return True

    def _build(
        self, opened: OpenedData, checkpoint: Any, path: Path | None, init_from: Any
    ) -> None:
        """Make the networks, check them against the data, and give them their first weights."""
        trainer, model, envs, spec = self.trainer, self.model, self.data.envs, opened.spec
        transfer = Transfer(init_from, model) if init_from is not None and not checkpoint else None
        if checkpoint and checkpoint[SECTION].get("inherits"):
            model.inherit(checkpoint[SECTION]["policy"])
        if checkpoint and spec.mask_in_obs:  # a run that began without such masks goes on so
            obeyed = checkpoint[SECTION]["policy"]["spec"].get("mask_in_obs", False)
            spec = replace(spec, masked=obeyed, mask_in_obs=obeyed)
        seed_streams(trainer.seed)
        with hardware.using_threads(1):  # an orthogonal matrix's rounding depends on threads
            model.ensure_built(spec)
        check_feasible(model, opened, trainer.num_devices)
        if envs is not None:
            envs.use_observed_mask(model.policy.spec.mask_in_obs)
            if getattr(model, "hindsight", None):
                GoalRules(envs)
        self.monitor = trainer.monitor.for_run(self.data, model.held_out_tags)
        parts.check_callbacks(trainer.callbacks, model)
        if checkpoint and path:
            if (saved := checkpoint[SECTION]["policy"]["spec"]).get("inferred_actions"):
                EnvSpec.rebuild(saved).require_same_layout(spec, "ckpt_path")
            load_weights(model, checkpoint["state_dict"], path)
        for message in transfer.apply() if transfer else ():
            self.say(message)

    def open_parts(self) -> None:
        """Fit Lightning's callbacks, loggers and profiler to this run, before any of them runs."""
        trainer = self.trainer
        places.check_folders(trainer)
        for message in (
            *parts.check_callbacks(trainer.callbacks, self.model),
            places.settle(trainer),
        ):
            if message:
                self.say(message)
        for callback in trainer.callbacks:
            self.cleanup.enter_context(corrected(callback, self))
        if self.folder is not None:
            with writing("the files of trainer.logger"):
                open_loggers(self, self.folder)

    def start(self) -> None:
        """Connect the learner and restore its progress. Lightning has restored the rest."""
        trainer, model = self.trainer, self.model
        had_replay = len(getattr(model, "replay", ())) > 0
        run = (trainer.clock, trainer.ranks, trainer.seed, self.horizon, self.epoch_steps)
        self.saver.wiring = Wiring(model, self.data, *run, trainer.scaler)
        for warning in (*unused_settings(model, self.data), *hardware.detours(self)):
            self.say(warning)
        if had_replay and self.resume is None:
            self.say(
                "This is a new run from the model's weights: its replay starts empty, and it warms "
                "up again. To keep the replay, give fit the earlier run's folder as ckpt_path."
            )
        self.started = True
        if self.resume is not None:
            self.saver.restore(self.resume)
        if self._compile:
            graphed = not is_host(model.device) and trainer.world_size == 1
            weights = [*model.parameters(), *model.buffers()]
            model.updater.compile(weights, graphed, trainer.ranks.all, self._obstacle)
            model.updater.fast_path.say = self.say
            if graphed and model.updater.fast_path.compiled:
                model.player.capture = functools.partial(CudaGraphs, name="Acting")
            if trainer.world_size == 1:  # ranks can agree to stop only between batches
                model.updater.fast_path.while_compiling = trainer.signals.interrupting
        supply = "a step for each update"
        if (envs := self.data.envs) is not None:
            place = f"{envs.workers} worker(s)" if envs.workers else "process"
            place = f"tensors on {envs.tensors.device}" if envs.tensors else place
            supply = f"{envs.count} environment(s) in {place}"
        self.say(
            f"{type(model).__name__} on {self._env_name()}: {model.device.type}"
            + self._device_reason
            + (f" x {trainer.world_size}" if trainer.world_size > 1 else "")
            + f", {self.threads} thread(s), {supply}, "
            + ("compiled" if model.updater.fast_path.compiled else "eager")
            + f" update. {f'Resuming at step {model.steps:,} in' if self.resume else 'Writing to'} "
            + f"{trainer.run_dir}"
        )
        for key, (old, new) in self.resume.changes.items() if self.resume else ():
            self.say(f"{key} changes from {old!r} to {new!r}.")

    def close(self, error: BaseException | None = None) -> None:
        """Record how the launch ended, and tell the user."""
        if self.folder is None or not self._claimed:
            return None
        steps, best = self.trainer.steps, self.run_logger.best
        if isinstance(error, Interrupted):
            self.paused_by, steps = self.trainer.signals.received, self.saver.saved_at
            self.folder.update_record(status="stopped", step=steps)
            self.say(f"Stopped while compiling. The same command goes on from step {steps:,}.")
        elif error is not None:
            learned = self.run_logger.learned_at > self.first_step
            refused = isinstance(error, InputError | MisconfigurationException)
            if refused and not (self.in_place or learned):
                return self.folder.discard()
            status = "failed" if isinstance(error, Exception) else "stopped"
            with contextlib.suppress(RunError):
                self.folder.update_record(status=status, step=steps, error=str(error)[-2000:])
        elif self.paused_by is not None:
            self.folder.update_record(status="stopped", step=steps)
            how = f"Resume with: fit --ckpt_path {shlex.quote(str(self.folder.path))}"
            how += " --trust_checkpoint" if foreign_names(self.settings()) else ""
            self.say(f"Stopped at step {steps:,}. {how if self.trainer.saves else 'Not saved.'}")
        else:
            self.folder.update_record(status="finished", step=steps)
            score = best and f" Best {self.monitor.shown(best[1])}, at step {best[0]:,}."
            self.say(f"Finished at step {steps:,}.{score or ''} Results are in {self.folder.path}")
        return None

    def undo(self) -> None:
        """After bad input that showed only in training, leave a resumed run as it was."""
        if self.folder is not None and self.resume is not None and self._before:
            self.folder.roll_back(self._before, self.resume.steps, self.resume.evaluated)

    def _find_origin(self, ckpt_path: Any) -> ResumeSource:
        run_dir = self.trainer.run_dir
        ckpt_path = ckpt_path or self._saved_on_exception()
        if run_dir is None and ckpt_path is None:
            run_dir = requeued_folder(self._parent_folder(), self._given_settings())
        origin = ResumeSource.find(ckpt_path, run_dir)
        if origin.folder is not None and origin.folder.exists():
            folder = self._lock(RunFolder(origin.folder))  # before reading what a live run replaces
            origin = ResumeSource.find(ckpt_path, run_dir)
            if origin.checkpoint is None and ended_unsaved(folder, self._given_settings()):
                return replace(origin, finished=True)
            if not origin.in_place:
                refuse_other_run(folder, self._given_settings())
        return origin

    def _saved_on_exception(self) -> Path | None:
        """The file from which an `OnExceptionCheckpoint` resumes a run that has no fixed folder."""
        for callback in self.trainer.callbacks if self.trainer.run_dir is None else ():
            if isinstance(callback, OnExceptionCheckpoint):
                path = Path(callback.ckpt_path)
                if path.is_file() and "progress" in read_checkpoint(path)[SECTION]:
                    return path
        return None

    def _check_history(self) -> bool:
        """Read the tables and the `best.ckpt` that a resume builds on. True if it keeps that."""
        source = self.resume and self.resume.source_folder()
        if self.resume is not None and self.in_place:
            source = self.resume.path.parent
        if not source:
            return False
        self.parent_record = {} if self.in_place else RunFolder(source).record()
        RunFolder(source).read_tables()
        if not (source / BEST).exists():
            return False
        try:
            step = read_checkpoint(source / BEST)[SECTION]["steps"]
        except InputError as error:
            if not self.in_place:
                raise InputError(f"{error} To fork without {BEST}, delete it.") from error
            self.say(f"{source / BEST} is damaged, so the choice of the best starts again.")
            return False
        return self.in_place or step <= self.first_step

    def _compare_ranks(self) -> None:
        first, *others = self.trainer.ranks.gather(self._given_settings())
        if changes := [key for other in others for key in learning_changes(first, other)]:
            self.say(
                f"Warning: {changes[0]} differs between processes that train one agent together. "
                "For separate runs, set trainer.devices: 1."
            )

    def _lock(self, folder: RunFolder) -> RunFolder:
        record = folder.record()
        same_job = slurm_job() and record.get("slurm_job") == slurm_job()
        folder.lock(holder_is_dead=bool(same_job and record.get("restarts", 0) < slurm_restarts()))
        self.cleanup.callback(folder.unlock)
        self.folder = folder
        return folder

    def _is_finished(self, origin: ResumeSource) -> bool:
        resume, trainer = self.resume, self.trainer
        if resume is None:
            return False
        steps, limits = resume.steps, resume.progress["finished_under"]
        if limits != self.saver.limits() and not (limits and steps >= trainer.max_steps):
            if trainer.max_steps < min(steps, resume.section["settings"]["trainer"]["max_steps"]):
                raise InputError(
                    f"trainer.max_steps: is {trainer.max_steps:,}, but the run is already at step "
                    f"{steps:,}. Give {steps} to end it there, or more to go on."
                )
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

    def _choose_hardware(self, envs: int) -> None:
        """A resume keeps the earlier choices, which affect rounding, unless the user overrules."""
        trainer, model, resume = self.trainer, self.model, self.resume
        self._device_reason = hardware.choose_device(
            trainer, model, envs, resume, self.data.tensors
        )
        device = trainer.strategy.root_device
        threads = hardware.choose_threads(model, envs, device, trainer.num_devices)
        updates = model.planned_updates(trainer.max_steps, self.batch_steps, trainer.world_size)
        wanted = model.compiles and updates >= hardware.WORTH_COMPILING
        if resume is not None:
            threads = min(resume.progress["threads"], hardware.usable_cores())
            earlier = resume.section["settings"]["trainer"]
            longer = trainer.max_steps > earlier.get("max_steps", 0)
            wanted = resume.progress["compiled"] or (wanted and longer)
        self.threads = trainer.threads or threads
        self._compile = wanted if trainer.compile == "auto" else trainer.compile
        self._obstacle = hardware.compile_obstacle(trainer, model)
        hardware.keep_freed_memory()
        self.cleanup.enter_context(hardware.using_threads(self.threads))

    def _claim(self, origin: ResumeSource) -> tuple[Path, str]:
        folder, resume, trainer = self.folder, self.resume, self.trainer
        if folder is None:
            named = RunFolder(origin.folder) if origin.folder else None
            folder = self._lock(named or RunFolder.new_version(self._parent_folder()))
            folder.check_free()
        step, evaluated = (resume.steps, resume.evaluated) if resume else (0, 0)
        self._before = folder.snapshot() if origin.in_place else None
        self.parent_record = folder.identify() or self.parent_record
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
            restarts=slurm_restarts(),
            launches=[*folder.record().get("launches", []), launch],
        )
        folder.write_config(self.settings())
        if resume is not None and not origin.in_place and (source := resume.source_folder()):
            folder.inherit(source, self.has_best)
        folder.rewind(step, evaluated)
        return folder.path, folder.record()["id"]

    def _parent_folder(self) -> Path:
        name = self.trainer.run_name or f"{type(self.model).__name__}_{self._env_name()}".lower()
        return Path(self.trainer.default_root_dir) / safe_name(name)

    def _env_name(self) -> str:
        if self.data.source is not None and not self.data.has_env:
            return self.data.source.path.stem
        source = (
            self.data.eval_env_config if self.data.envs is None else self.data.env_config
        ).source
        name = source if isinstance(source, str) else getattr(source, "id", None)
        name = name or getattr(getattr(source, "spec", None), "id", None)
        return str(name or getattr(source, "__name__", type(source).__name__)).rpartition(":")[2]
