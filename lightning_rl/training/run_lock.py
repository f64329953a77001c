"""A launch's hold on its run folder: finding it, locking it, and recording how the launch ends."""

import contextlib
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_rl.config.trust import foreign_names
from lightning_rl.errors import InputError, RunError
from lightning_rl.storage.checkpoint import SECTION, read_checkpoint
from lightning_rl.storage.run_folder import BEST, KEPT_BEST, RunFolder, safe_name
from lightning_rl.training.cluster import slurm_job, slurm_restarts
from lightning_rl.training.launch_state import LaunchState
from lightning_rl.training.logs import provenance
from lightning_rl.training.logs.run_logger import RunLogger
from lightning_rl.training.resuming import (
    ResumeSource,
    ended_unsaved,
    refuse_other_run,
    requeued_folder,
)
from lightning_rl.training.saving import Saver
from lightning_rl.training.signals import Interrupted


class Claim:
    """A launch calls these methods in their order here. Only rank 0 holds the folder."""

    def __init__(self, launch: LaunchState, saver: Saver, run_logger: RunLogger) -> None:
        self.launch, self.trainer = launch, launch.trainer
        self._saver, self._run_logger = saver, run_logger
        self._taken = False
        self._before: dict[str, bytes] | None = None

    def find_origin(self, ckpt_path: Any) -> ResumeSource:
        """What the launch resumes and where it writes. A folder that exists is locked."""
        run_dir, settings = self.trainer.run_dir, self.launch.given_settings
        ckpt_path = ckpt_path or self._saved_on_exception()
        if run_dir is None and ckpt_path is None:
            run_dir = requeued_folder(self._parent_folder(), settings())
        origin = ResumeSource.find(ckpt_path, run_dir)
        if origin.folder is not None and origin.folder.exists():
            folder = self._lock(RunFolder(origin.folder))  # before reading what a live run replaces
            origin = ResumeSource.find(ckpt_path, run_dir)
            if origin.checkpoint is None and ended_unsaved(folder, settings()):
                return replace(origin, finished=True)
            if not origin.in_place:
                refuse_other_run(folder, settings())
        return origin

    def check_history(self) -> Path | None:
        """Read the tables that a resume builds on, and find the best policy up to its step."""
        launch, resume = self.launch, self.launch.resume
        source = resume and (resume.path.parent if launch.in_place else resume.source_folder())
        if not resume or not source:
            return None
        launch.parent_record = {} if launch.in_place else RunFolder(source).record()
        RunFolder(source).read_tables()
        for path in filter(Path.exists, (source / BEST, source / KEPT_BEST)):
            try:
                if read_checkpoint(path)[SECTION]["steps"] <= resume.evaluated:
                    return path
            except InputError as error:
                if not launch.in_place:
                    raise InputError(f"{error} To fork without {path.name}, delete it.") from error
                launch.say(f"{path} is damaged, so the choice of the best starts again.")
        return None

    def is_finished(self, origin: ResumeSource) -> bool:
        """Whether the resumed run has nothing left to do under the present limits."""
        resume, folder, trainer = self.launch.resume, self.launch.folder, self.trainer
        if resume is None:
            return False
        steps, limits = resume.steps, resume.progress["finished_under"]
        if limits != self._saver.limits() and not (limits and steps >= trainer.max_steps):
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
        if folder is not None and folder.record().get("status") != "finished":
            folder.update_record(status="finished", step=steps)
        early = "It met its stopping condition." if steps < trainer.max_steps else advice
        self.launch.say(
            f"The run in {origin.folder} is already finished, at step {steps:,}. {early}"
        )
        return True

    def take(self, origin: ResumeSource) -> tuple[Path, str]:
        """Make the folder ready for the first step. Returns its path and the run's id."""
        launch, folder, resume = self.launch, self.launch.folder, self.launch.resume
        if folder is None:
            named = RunFolder(origin.folder) if origin.folder else None
            folder = self._lock(named or RunFolder.new_version(self._parent_folder()))
            folder.check_free()
        step, evaluated = (resume.steps, resume.evaluated) if resume else (0, -1)
        self._before = folder.snapshot() if origin.in_place else None
        launch.parent_record = folder.identify() or launch.parent_record
        entry, settings = provenance.describe_launch(step), launch.settings()
        reads_files = bool(resume or "init_from" in settings or launch.data.dataset)
        if resume is not None:
            changes = {key: {"from": old, "to": new} for key, (old, new) in resume.changes.items()}
            entry |= {"changes": changes}
            if not origin.in_place:
                entry["forked_from"] = str(resume.path.resolve())
        folder.update_record(
            **provenance.describe_machine(self.trainer.strategy.root_device, reads_files),
            status="running",
            error=None,
            step=step,
            horizon=launch.horizon,
            slurm_job=slurm_job(),
            restarts=slurm_restarts(),
            launches=[*folder.record().get("launches", []), entry],
        )
        folder.write_config(settings)
        if resume is not None and not origin.in_place and (source := resume.source_folder()):
            folder.inherit(source)
        if (best := launch.earlier_best) is not None and (best.name != BEST or not origin.in_place):
            folder.copy(best, BEST)
        if best is None or best.name == BEST:
            folder.drop_kept_best()
        folder.rewind(step, evaluated)
        self._taken = True
        return folder.path, folder.record()["id"]

    def close(self, error: BaseException | None = None) -> None:
        """Record how the launch ended, and tell the user."""
        launch, folder = self.launch, self.launch.folder
        if folder is None or not self._taken:
            return None
        steps = self.trainer.steps
        if isinstance(error, Interrupted):
            launch.paused_by, steps = self.trainer.signals.received, self._saver.saved_at
            folder.update_record(status="stopped", step=steps)
            launch.say(f"Stopped while compiling. The same command goes on from step {steps:,}.")
        elif error is not None:
            learned = self._run_logger.learned_at > launch.first_step
            refused = isinstance(error, InputError | MisconfigurationException)
            if refused and not (launch.in_place or learned):
                return folder.discard()
            status = "failed" if isinstance(error, Exception) else "stopped"
            with contextlib.suppress(RunError):
                folder.update_record(status=status, step=steps, error=str(error)[-2000:])
        elif launch.paused_by is not None:
            folder.update_record(status="stopped", step=steps)
            how = f"Resume with: fit --ckpt_path {shlex.quote(str(folder.path))}"
            how += " --trust_checkpoint" if foreign_names(launch.settings()) else ""
            is_saved = self.trainer.saves and steps
            launch.say(f"Stopped at step {steps:,}. {how if is_saved else 'Not saved.'}")
        else:
            folder.update_record(status="finished", step=steps)
            score = self._run_logger.describe_best()
            launch.say(f"Finished at step {steps:,}.{score} Results are in {folder.path}")
        return None

    def undo(self) -> None:
        """After bad input that showed only in training, leave a resumed run as it was."""
        folder, resume = self.launch.folder, self.launch.resume
        if folder is not None and resume is not None and self._before:
            folder.roll_back(self._before, resume.steps, resume.evaluated)

    def _saved_on_exception(self) -> Path | None:
        """The file from which an `OnExceptionCheckpoint` resumes a run that has no fixed folder."""
        for callback in self.trainer.callbacks if self.trainer.run_dir is None else ():
            if isinstance(callback, OnExceptionCheckpoint):
                path = Path(callback.ckpt_path)
                if path.is_file() and "progress" in read_checkpoint(path)[SECTION]:
                    return path
        return None

    def _lock(self, folder: RunFolder) -> RunFolder:
        record = folder.record()
        same_job = slurm_job() and record.get("slurm_job") == slurm_job()
        folder.lock(holder_is_dead=bool(same_job and record.get("restarts", 0) < slurm_restarts()))
        self.launch.cleanup.callback(folder.unlock)
        self.launch.folder = folder
        return folder

    def _parent_folder(self) -> Path:
        usual = f"{type(self.launch.model).__name__}_{self.launch.env_name()}".lower()
        return Path(self.trainer.default_root_dir) / safe_name(self.trainer.run_name or usual)
