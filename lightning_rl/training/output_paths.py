"""Where a run and its parts write."""

import glob
import os
from pathlib import Path, PurePath
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.profilers import Profiler

from lightning_rl.errors import InputError
from lightning_rl.storage.run_folder import CONFIG, URL, links_out, local_folder
from lightning_rl.training.lightning_patches.loggers import move_logger
from lightning_rl.training.trainer_base import TrainerBase


def is_inside(path: Any, folder: Any) -> bool:
    """Whether `path` lies in `folder` once links and `..` are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def check_folders(trainer: TrainerBase) -> None:
    """Refuse a checkpoint callback's URL, unless `settle` is going to replace it."""
    for part in trainer.checkpoint_callbacks:
        if (folder := getattr(part, "dirpath", None)) and part not in trainer.confined:
            local_folder(f"trainer.callbacks: {type(part).__name__}'s dirpath", folder)


def settle(trainer: TrainerBase) -> str | None:
    """Point into the run's folder each part that has no folder or may not choose one.

    Returns a notice if a checkpoint's choice was overruled.
    """
    run_dir, overruled = trainer.run_dir, []
    for part in (*trainer.callbacks, *trainer.loggers, trainer.profiler):
        if isinstance(part, ModelCheckpoint | OnExceptionCheckpoint):
            given, default = part.dirpath, "checkpoints"
        elif isinstance(part, CSVLogger | TensorBoardLogger):
            given, default = part.save_dir or ".", "logs"
        elif isinstance(part, Profiler):
            given, default = part.dirpath, "."
        else:
            continue
        if not given or given == getattr(part, "settled_in", None):
            _move(part, run_dir / default)
        elif part in trainer.confined and not _stays_inside(part, given, run_dir):
            _move(part, _moved_along(given, run_dir) or run_dir / default)
            overruled.append(f"{type(part).__name__} ({given})")
        if part in trainer.confined and (
            not _stays_inside(part, _folder_of(part), run_dir) or _has_link_out(part, run_dir)
        ):
            raise InputError(
                f"ckpt_path: {type(part).__name__} would write outside {run_dir}, through a link "
                f"in {_folder_of(part)}. Remove the link, or pass --trust_checkpoint."
            )
    if not overruled:
        return None
    return (
        f"A checkpoint does not choose where files go, so these write inside {run_dir}: "
        f"{', '.join(overruled)}. --config {run_dir / CONFIG} or --trust_checkpoint keeps the "
        "saved place."
    )


def _folder_of(part: Any) -> Any:
    return part.save_dir if isinstance(part, CSVLogger | TensorBoardLogger) else part.dirpath


def _stays_inside(part: Any, folder: Any, run_dir: Path) -> bool:
    text = os.fspath(folder)
    if URL.match(text) or "\0" in text:
        return False
    if isinstance(part, CSVLogger | TensorBoardLogger):
        text = os.path.join(text, part.name)
    expanded = os.path.expanduser(os.path.expandvars(text))  # as some parts read it
    return is_inside(text, run_dir) and is_inside(expanded, run_dir)


def _has_link_out(part: Any, run_dir: Path) -> bool:
    """At the top of the run's folder, its own check has looked."""
    folder = Path(_folder_of(part), part.name if isinstance(part, Logger) and part.name else "")
    if folder.resolve() == run_dir.resolve():
        named = run_dir.glob(f"*{glob.escape(str(getattr(part, 'filename', None) or 'version_'))}*")
        return any(any(links_out(path, run_dir)) for path in named)
    return any(links_out(folder, run_dir))


def _moved_along(saved: Any, run_dir: Path) -> Path | None:
    """The folder that `saved` has become, if it lay in the run's folder before that was moved."""
    names = PurePath(saved).parts
    tails = (run_dir.joinpath(*names[start:]) for start in range(1, len(names)))
    return next((path for path in tails if os.path.isdir(path) and is_inside(path, run_dir)), None)


def _move(part: Any, folder: Path) -> None:
    part.settled_in = place = os.path.abspath(folder)
    if isinstance(part, CSVLogger | TensorBoardLogger):
        move_logger(part, place)
    else:
        part.dirpath = place
