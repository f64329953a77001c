"""Where a launch starts: which folder, from which checkpoint, and whether its settings allow it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_rl.config.comparison import (
    learning_changes,
    learning_settings,
    refuse_changes,
    scoring_settings,
    with_horizon,
)
from lightning_rl.config.plain_values import Settings
from lightning_rl.envs.spec import SCALING
from lightning_rl.errors import InputError
from lightning_rl.optim.schedules import Schedule
from lightning_rl.storage.checkpoint import RUN_LOGGER, SECTION, Checkpoint, locate
from lightning_rl.storage.run_folder import CONFIG, LAST, RECORD, RunFolder, local_folder
from lightning_rl.storage.tables import HELD_OUT_LOSS
from lightning_rl.training.cluster import slurm_job, slurm_restarts
from lightning_rl.training.logs.best_metric import Monitor

TASK = ("env", "env_kwargs", "wrappers", "max_episode_steps", "action_repeat", "atari")
_FIXED_MODEL = (
    *("net_arch", "convolutions", "activation", "weight_init", "dueling", "log_std_init"),
    *("squash", "state_dependent_std", "lstm_hidden_size", "n_lstm_layers", "shared_lstm"),
    *("memory", "previous_action", "memory_bypass", "share_memory"),
    *("actor_network", "critic_network", "n_critics", "share_encoder"),
    *(
        "n_quantiles",
        "n_bins",
        "noisy",
        "use_sde",
        "image_features",
        "critic_warmup",
        "constraints",
    ),
)
_FIXED_DATA = ("num_envs", "frame_stack", "pixels", "critic_only", "actor_only", *SCALING)
_GAME = ("policies", "agent_ids", "central_critic", "self_play", "opponents")
_FIXED = {
    "seed_everything",
    "init_from",
    *(f"model.{k}" for k in _FIXED_MODEL),
    *(f"data.{k}" for k in (*_FIXED_DATA, "stack_padding", *_GAME)),
}


@dataclass(frozen=True)
class ResumeSource:
    """A checkpoint to resume from, and a folder to write in. None stands for a new one."""

    checkpoint: Path | None
    folder: Path | None
    requested: bool = False
    """Whether `ckpt_path` asked for the resume, which lets learning settings change."""
    finished: bool = False
    """Whether the folder holds this run, finished without a checkpoint."""

    @property
    def in_place(self) -> bool:
        """Whether the checkpoint is the folder's own latest."""
        if self.checkpoint is None or self.folder is None:
            return False
        return self.checkpoint.resolve() == (self.folder / LAST).resolve()

    @classmethod
    def find(cls, ckpt_path: Any, run_dir: Any) -> "ResumeSource":
        """Only `last.ckpt` resumes in place. An earlier file forks, so no later result is lost."""
        folder = None if run_dir is None else local_folder("run_dir", run_dir)
        if ckpt_path is not None:
            checkpoint = locate(local_folder("ckpt_path", ckpt_path), LAST)
            if folder is not None and (folder / LAST).is_file():
                first: dict[str, Any] = next(
                    iter(RunFolder(folder).record().get("launches", ())), {}
                )
                if first.get("forked_from") == str(checkpoint.resolve()):  # the fork's own command
                    return cls(folder / LAST, folder)
            own = checkpoint.name == LAST and (checkpoint.parent / CONFIG).exists()
            return cls(checkpoint, folder or (checkpoint.parent if own else None), True)
        return cls(folder / LAST if folder and (folder / LAST).is_file() else None, folder)


def requeued_folder(parent: Path, settings: Settings) -> Path | None:
    """The folder in which this Slurm job had this run before it was requeued."""
    if not (job := slurm_job()) or not slurm_restarts():
        return None
    for path in sorted(parent.glob("version_*")):
        record = RunFolder(path).record()
        if record.get("slurm_job") == job and not learning_changes(
            RunFolder(path).settings(), with_horizon(settings, record["horizon"])
        ):
            return path
    return None


@dataclass
class Resume:
    """A checkpoint that has been read and found able to continue under the new settings.

    Attributes:
        evaluated: The step of its last evaluation. One on its own step may still be due.
        rescored: Whether scores are measured differently from now on.
    """

    path: Path
    section: dict[str, Any]
    evaluated: int
    rescored: bool
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def progress(self) -> dict[str, Any]:
        """What only a full checkpoint holds."""
        progress: dict[str, Any] = self.section["progress"]
        return progress

    @property
    def steps(self) -> int:
        """Where the run stands."""
        return int(self.section["steps"])

    def source_folder(self) -> Path | None:
        """The run that wrote it. A ModelCheckpoint's files lie one folder down."""
        parents = self.path.resolve().parents[:2]
        return next((path for path in parents if (path / RECORD).exists()), None)

    def refuse_standstill(self, drivers: Mapping[str, Schedule], max_steps: int) -> None:
        """Refuse to extend a run past the step from which one of its `drivers` is 0."""
        if max_steps <= self.section["settings"]["trainer"]["max_steps"]:
            return
        for name, schedule in drivers.items():
            length = schedule.steps or self.section["horizon"]
            if schedule.start > schedule.end == 0 and length < max_steps:
                raise InputError(
                    f"model.{name}: falls to 0 at step {length:,}, so a longer run would learn "
                    "nothing more. Start a new run in another folder, or resume with --ckpt_path "
                    f"and a value for the rest, such as --model.{name} {schedule.start / 10:.3g}"
                )

    def refuse_other_steps(self, checksum: int | None, requested: bool) -> None:
        """A dataset whose steps have changed counts as a changed setting."""
        saved = self.progress["ranks"][0]["learner"].get("dataset")
        if saved != checksum and "data.dataset" not in self.changes:
            change = {"data.dataset": (f"the checksum {saved}", f"the checksum {checksum}")}
            if not requested:
                folder = self.path.parent
                refuse_changes(change, folder, f", or change that run with --ckpt_path {folder}")
            self.changes |= change

    @classmethod
    def check(cls, origin: ResumeSource, checkpoint: Checkpoint, settings: Settings) -> "Resume":
        """Refuse a checkpoint without progress, and name each change that is not allowed."""
        path, section = origin.checkpoint, checkpoint[SECTION]
        assert path is not None
        if "progress" not in section:
            raise InputError(
                f"{path} holds weights only, so training cannot go on from it. Give the run's "
                f"folder or its {LAST} to resume, or use --init_from to start a new run from it."
            )
        changes = learning_changes(section["settings"], with_horizon(settings, section["horizon"]))
        if not origin.requested:
            refuse_changes(
                changes, path.parent, f", or change that run with --ckpt_path {path.parent}"
            )
        longer = with_horizon(settings, settings["trainer"]["max_steps"])
        open_ended = learning_changes(with_horizon(settings, section["horizon"]), longer)
        for key, (old, new) in changes.items():
            if key in open_ended:
                raise InputError(
                    f"{key}: a new schedule needs `steps` in a run that is extended. They count "
                    f"from step 0, and the run is at step {section['steps']:,}."
                )
            if key in _FIXED or (key == "model.optimizer" and _kind(old) != _kind(new)):
                raise InputError(
                    f"{key}: cannot change from {old!r} to {new!r} in a run that has started. "
                    "Start a new run, with --init_from to keep weights that still fit."
                )
        rescored = _scoring(section["settings"]) != _scoring(settings)
        evaluated = checkpoint["callbacks"][RUN_LOGGER]["closed_at"]
        return cls(path, section, evaluated, rescored, changes)


def _scoring(settings: Settings) -> list[Any]:
    """All that must be equal for two scores to be comparable."""
    task = [learning_settings(settings)[f"data.{key}"] for key in TASK]
    monitor = Monitor.from_setting(settings["trainer"].get("monitor"))
    metric = monitor.metric or "eval/mean_reward"
    scenarios = settings["data"].get("eval_scenarios") or {}
    scenario = [kwargs for name, kwargs in scenarios.items() if metric.startswith(f"eval/{name}/")]
    evaluates = bool(settings["data"]["eval_episodes"])
    if metric == HELD_OUT_LOSS or not (evaluates and settings["data"]["env"]):
        fraction = settings["model"]["init_args"].get("validation_fraction")
        task += [fraction, fraction and settings["data"].get("dataset")]
    return [task, scoring_settings(settings), evaluates, metric, monitor.mode, scenario]


def _kind(optimizer: Any) -> Any:
    """What decides the buffers that an optimizer keeps."""
    name, arguments = optimizer, {}
    if isinstance(optimizer, dict):
        name, arguments = optimizer["class_path"], optimizer["init_args"]
    return name.lower(), [bool(arguments.get(k)) for k in ("amsgrad", "centered", "momentum")]


def ended_unsaved(folder: RunFolder, settings: Settings) -> bool:
    """Whether the folder holds this run, finished with checkpointing off."""
    return not folder.record().get("saved_step") and folder.holds_finished(settings)


def refuse_other_run(folder: RunFolder, settings: Settings) -> None:
    """A run without a checkpoint may start again from step 0, but no other may replace it."""
    folder.check_free()
    if folder.has_results():
        new = with_horizon(settings, folder.record()["horizon"])
        refuse_changes(learning_changes(folder.settings(), new), folder.path)
