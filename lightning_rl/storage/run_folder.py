"""A run's folder: its name, its lock, and the record of its launches."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from lightning_rl.config.comparison import learning_changes, refuse_changes, with_horizon
from lightning_rl.config.config_file import dump_yaml, read_config
from lightning_rl.config.plain_values import Settings
from lightning_rl.errors import InputError, RunError
from lightning_rl.paths import user_path
from lightning_rl.storage import tables
from lightning_rl.storage.atomic import PARTIAL_SUFFIX, atomic_write, retried, write_text
from lightning_rl.storage.migrations import migrate_settings

URL = re.compile(r"[A-Za-z][\w+.-]+:[/\\:]")  # a Path keeps one slash, and C: is a drive

FORMAT = 3
"""The version of checkpoints and run folders. A change to either raises it and adds a migration."""

LAST = "last.ckpt"
BEST = "best.ckpt"
CONFIG = "config.yaml"
CONFIG_EVENTS = "config.tfevents"
"""The settings for TensorBoard, which reads every file with that word in its name."""
RECORD = "run.json"
TRACKERS = ("wandb", "mlflow")
"""The keys of `run.json` that hold the ids of the run in those services."""
KEPT_BEST = ".best.kept"
"""The `best.ckpt` that belongs with `last.ckpt`, once a later one has replaced it."""
_LOCK = ".lock"
_WRITTEN_THROUGH = ("*.replay", "checkpoints", "logs", "videos", "cell.log", "fit-*", _LOCK)
"""Every other file of a run is replaced whole, which leaves a link's target alone."""
_LIMITS = ("max_steps", "max_epochs", "max_episodes", "stop_reward")
_RUN_FILES = (LAST, BEST, CONFIG, CONFIG_EVENTS, tables.EPISODES, tables.EVALUATIONS)


def safe_name(text: str) -> str:
    """Text from a config as a single, harmless part of a path."""
    return system_name(re.sub(r"[^\w.=+,-]+", "_", readable_name(text)).strip("._")[:80] or "run")


def readable_name(name: str) -> str:
    """Undo `system_name`, so that a path can stand in a config."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def system_name(text: str) -> str:
    """A name that the system takes. Where the locale lacks its letters, it is spelled in UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def local_folder(setting: str, folder: Any) -> Path:
    """A path on this machine. A URL is refused, since atomic saves and locks need a disk."""
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"{setting}: expected a folder, got {folder!r}.")
    if URL.match(text := os.fspath(folder)):
        raise InputError(
            f"{setting}: {text} is a URL, and only local or mounted paths work. "
            "Give one, and copy the results afterwards."
        )
    return user_path(system_name(text))


def links_out(path: Path, folder: Path) -> Iterator[Path]:
    """The links at or below `path` that lead out of `folder`. A replay's files are only read."""
    for entry in (path, *path.rglob("*")) if not path.is_symlink() else (path,):
        is_out = not Path(os.path.realpath(entry)).is_relative_to(os.path.realpath(folder))
        if entry.is_symlink() and is_out and not (entry.suffix == ".npz" and entry.is_file()):
            yield entry


def refuse_links_out(folder: Path) -> None:
    """A stranger's folder may have links, which would lead writes and deletions anywhere."""
    for path in (path for pattern in _WRITTEN_THROUGH for path in folder.glob(pattern)):
        for link in links_out(path, folder):
            raise InputError(
                f"run_dir: {link} is a link out of the run's folder, and a run writes and deletes "
                "there. Remove the link, or put a copy of what it leads to in its place."
            )


def lock_folder(folder: Path, setting: str, wait: float = 0) -> filelock.BaseFileLock:
    """Create and lock a folder. The system frees the lock when its holder dies."""
    lock = filelock.FileLock(folder / _LOCK, timeout=wait, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"{setting}: another process is working in {folder}. "
            "Wait for it, stop it, or choose another folder. If it was killed, and the file "
            f"system has no locks of its own, delete {folder / _LOCK}"
        ) from error
    except OSError as error:
        raise InputError(
            f"{setting}: cannot write in {folder}: {error.strerror}. Choose another folder."
        ) from error
    return lock


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: filelock.BaseFileLock | None = None
        self._locked_file: os.stat_result | None = None

    @classmethod
    def new_version(cls, parent: Path) -> "RunFolder":
        """Claim the next `version_<n>` under `parent`, also when several runs start at once."""
        taken = [path.name.removeprefix("version_") for path in parent.glob("version_*")]
        number = max((int(name) for name in taken if name.isdigit()), default=-1) + 1
        try:
            parent.mkdir(parents=True, exist_ok=True)
            while True:
                with contextlib.suppress(FileExistsError):
                    (parent / f"version_{number}").mkdir()
                    return cls(parent / f"version_{number}")
                number += 1
        except OSError as error:
            raise InputError(
                f"trainer.default_root_dir: cannot write in {parent}: {error.strerror}. "
                "Choose another folder, or give --run_dir."
            ) from error

    def lock(self, holder_is_dead: bool = False) -> None:
        """Keep other processes out until `unlock`.

        Where the file system has no `flock`, the lock is a file that outlives a killed holder.
        """
        refuse_links_out(self.path)
        try:
            self._lock = self._lock or lock_folder(self.path, "run_dir")
            self._locked_file = (self.path / _LOCK).stat()
        except InputError as error:
            if not (holder_is_dead and isinstance(error.__cause__, filelock.Timeout)):
                raise
            (self.path / _LOCK).unlink(missing_ok=True)
            self.lock()

    def require_held(self) -> None:
        """Stop a run whose folder was moved or deleted, since its path may now be another run's."""
        with contextlib.suppress(OSError):
            if self._lock is None or self._locked_file is None:
                return
            if os.path.samestat(self._locked_file, (self.path / _LOCK).stat()):
                return
        raise RunError(
            f"{self.path} was moved or deleted while the run was writing to it, so the run stops. "
            "Resume it in its new place, from its last checkpoint."
        )

    def unlock(self) -> None:
        """Let other processes in."""
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def record(self) -> dict[str, Any]:
        """The contents of `run.json`, or nothing if there is none."""
        path = self.path / RECORD
        try:
            record = json.loads(retried(path.read_bytes))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Delete it to go on.") from error
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            raise InputError(f"{path} was not written by lightning_rl. Choose another folder.")
        if record["format"] > FORMAT:
            raise InputError(f"{path} comes from a newer lightning_rl. Upgrade this one.")
        return record

    def update_record(self, **fields: Any) -> None:
        """Set fields of `run.json`."""
        self.require_held()
        record = {"format": FORMAT, **self.record(), **fields}
        write_text(self.path / RECORD, json.dumps(record, indent=2) + "\n")

    def identify(self) -> dict[str, Any]:
        """Give the run an id, which it keeps when it is moved.

        A copy is a new run, so it gets a new id and no tracker's. Its old record is then returned.
        """
        record, here = self.record(), os.path.realpath(self.path)
        home = str(record.get("folder", here))
        original: dict[str, Any] = {}
        if os.path.realpath(home) != here:
            with contextlib.suppress(InputError):
                original = RunFolder(Path(home)).record()
        is_copy = "id" in original and original["id"] == record.get("id")
        if is_copy or not isinstance(record.get("id"), str):
            self.update_record(id=secrets.token_hex(8), folder=here, **dict.fromkeys(TRACKERS))
        elif home != here:
            self.update_record(folder=here)
        return record if is_copy else {}

    def write_config(self, settings: dict[str, Any]) -> None:
        """Write the settings that rerun this run."""
        write_text(self.path / CONFIG, dump_yaml(settings))
        self.update_record(format=FORMAT)

    def settings(self) -> Settings:
        """The contents of `config.yaml`, as they read in the present format."""
        settings = read_config(self.path / CONFIG)
        with contextlib.suppress(KeyError, TypeError, AttributeError):  # its reader says what lacks
            migrate_settings(settings, self.record().get("format", FORMAT))
        return settings

    def keep_best(self) -> None:
        """Before `best.ckpt` is replaced: a resume from `last.ckpt` will need the present one."""
        if (self.path / LAST).exists() and not (self.path / KEPT_BEST).exists():
            self.copy(self.path / BEST, KEPT_BEST)

    def drop_kept_best(self) -> None:
        """Once `last.ckpt` and `best.ckpt` belong together again."""
        (self.path / KEPT_BEST).unlink(missing_ok=True)

    def copy(self, source: Path, name: str) -> None:
        """Put a copy of a file into the folder, if there is such a file."""
        if source.is_file():
            with source.open("rb") as original, atomic_write(self.path / name) as file:
                shutil.copyfileobj(original, file)

    def check_free(self) -> None:
        """Refuse to start from step 0 where that would overwrite results."""
        record = self.record()
        present = [name for name in _RUN_FILES if (self.path / name).exists()]
        present += [path.name for path in self.path.glob(tables.EVENTS)]
        if LAST in present or record.get("saved_step") or record.get("status") == "finished":
            detail = "" if LAST in present else f" that cannot resume, since its {LAST} is gone"
            raise InputError(
                f"run_dir: {self.path} already holds a run{detail}. Choose another folder."
            )
        if present and not record:
            raise InputError(
                f"run_dir: a run would overwrite {present[0]} in {self.path}. "
                "Choose another folder, or move the file."
            )

    def holds_finished(self, settings: Settings) -> bool:
        """Whether this run is here, finished under the same limits. Another run is refused."""
        record = self.record()
        if not record.get("saved_step") and record.get("status") != "finished":
            return False
        saved, new = self.settings(), with_horizon(settings, record["horizon"])
        refuse_changes(learning_changes(saved, new), self.path)
        same = all(saved["trainer"].get(key) == new["trainer"].get(key) for key in _LIMITS)
        return record["status"] == "finished" and same

    def read_tables(self) -> dict[str, Any]:
        """The columns of each CSV file that is there. One that cannot be read is refused."""
        paths = (self.path / name for name in tables.COLUMNS)
        return {p.name: tables.read_columns(p) for p in paths if p.is_file()}

    def has_results(self) -> bool:
        """Whether a run that has no `last.ckpt` got far enough to be missed."""
        evaluated = len(self.read_tables().get(tables.EVALUATIONS, {}).get("step", ())) > 0
        return evaluated or (self.path / BEST).exists() or self.record().get("status") == "stopped"

    def rewind(self, step: int, evaluated: int) -> None:
        """Drop the logs past `step`, the scores past `evaluated`, and what is half written."""
        for path in (
            *(self.path / name for name in tables.COLUMNS),
            *self.path.glob(tables.EVENTS),
        ):
            if path.is_symlink():  # these files change in place, and a link's target must not
                content = path.read_bytes() if path.is_file() else b""
                with atomic_write(path) as file:
                    file.write(content)
        for name in tables.COLUMNS:
            tables.trim_table(self.path / name, evaluated if name == tables.EVALUATIONS else step)
            tables.append_rows(self.path / name, [])
        for path in self.path.glob(tables.EVENTS):
            tables.trim_events(path, step, evaluated)
        for path in self.path.glob(f".*{PARTIAL_SUFFIX}"):
            path.unlink()

    def inherit(self, source: Path) -> None:
        """Start a fork with the history of the run at `source`."""
        for name in (*tables.COLUMNS, *(path.name for path in source.glob(tables.EVENTS))):
            self.copy(source / name, name)

    def snapshot(self) -> dict[str, bytes]:
        """The files that a launch may rewrite before its first `last.ckpt`."""
        paths = [self.path / name for name in (CONFIG, CONFIG_EVENTS, RECORD, BEST)]
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def roll_back(self, snapshot: dict[str, bytes], step: int, evaluated: int) -> None:
        """Undo a launch that began at `step`, unless it has saved since."""
        self.lock()
        try:
            if self.record().get("saved_step") == step:
                self.rewind(step, evaluated)
                for name, content in snapshot.items():
                    with atomic_write(self.path / name) as file:
                        file.write(content)
        finally:
            self.unlock()

    def discard(self) -> None:
        """Remove the files of a run that was refused before its first checkpoint."""
        self.require_held()
        for name in (*_RUN_FILES, RECORD, _LOCK, *(p.name for p in self.path.glob(tables.EVENTS))):
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
        with contextlib.suppress(OSError):
            self.path.rmdir()
