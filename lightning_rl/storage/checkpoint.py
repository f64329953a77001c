"""The checkpoint format: Lightning's dictionary, plus one versioned section of this package."""

import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from lightning_rl.config.plain_values import plain
from lightning_rl.config.sb3_inputs import refuse_sb3_file, refuse_sb3_object
from lightning_rl.errors import InputError, first_line
from lightning_rl.paths import user_path
from lightning_rl.storage.atomic import atomic_write
from lightning_rl.storage.migrations import migrate
from lightning_rl.storage.packing import pack, unpack
from lightning_rl.storage.run_folder import BEST, FORMAT, LAST, system_name
from lightning_rl.storage.size_guard import require_plausible_spaces
from lightning_rl.validation import Count, checked

SECTION = "lightning_rl"
RUN_LOGGER = "Journal"
"""The key of the run logger's state among a checkpoint's `callbacks`."""

Checkpoint = dict[str, Any]


def locate(path: str | os.PathLike[str], default: str = BEST) -> Path:
    """The checkpoint file that `path` means: itself, or `default` inside a run folder."""
    refuse_sb3_object(path)
    found = user_path(system_name(os.fspath(path)))
    refuse_sb3_file(found)
    if found.is_dir():
        if not (found / default).is_file():
            others = sorted(found.glob("*.ckpt")) or sorted(found.glob(f"*/{default}"))
            advice = f"Did you mean {others[-1]}?" if others else "Give a run folder or a file."
            raise InputError(f"There is no {default} in {found}. {advice}")
        return found / default
    if not found.is_file():
        raise InputError(f"There is no checkpoint at {found}. Give a run folder or a .ckpt file.")
    return found


def each_policy(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The checkpoint, and one like it for each further policy of a game."""
    section = checkpoint[SECTION]
    return [checkpoint] + [
        {
            "state_dict": one["weights"],
            SECTION: {**section, "policy": one["policy"], "place": place},
        }
        for place, one in enumerate(section.get("teammates", ()), 1)
    ]


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Save atomically, in types that load without running code."""
    packed = {
        key: value if key == "state_dict" else pack(value, key) for key, value in checkpoint.items()
    }
    with atomic_write(path) as file:
        torch.save(packed, file)


def read_checkpoint(path: Path) -> Checkpoint:
    """Load onto the CPU. A cut, altered, foreign or newer file is refused with the cause."""
    try:
        with path.open("rb") as file:
            archive, size = zipfile.ZipFile(file), path.stat().st_size
            if sum(member.file_size for member in archive.infolist()) > size:
                raise zipfile.BadZipFile("its members are larger than the file")
            # torch.load does not verify the archive's checksums.
            if (member := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"wrong checksum in {member}")
            file.seek(0)
            loaded = torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a lightning_rl checkpoint: it holds Python objects, which are never "
            f"loaded. Give a {BEST} or {LAST} written by `fit`."
        ) from error
    except Exception as error:
        raise InputError(
            f"{path} is damaged, cut short or not a checkpoint ({first_line(error)}). "
            "Copy it again, or use the run's other checkpoint."
        ) from error
    section = loaded.get(SECTION) if isinstance(loaded, dict) else None
    if not isinstance(section, dict) or not isinstance(section.get("format"), int):
        raise InputError(
            f"{path} is not a lightning_rl checkpoint. Give a {BEST} or {LAST} written by `fit`."
        )
    if section["format"] > FORMAT:
        raise InputError(
            f"{path} has format {section['format']}, from a newer lightning_rl "
            f"({section.get('version')}). This one reads up to format {FORMAT}. Upgrade it."
        )
    missing = {"settings", "policy", "steps"} - set(section) or {"state_dict"} - set(loaded)
    if missing:
        raise InputError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}.")
    try:
        found = {key: item if key == "state_dict" else unpack(item) for key, item in loaded.items()}
        # Settings are checked and built as the plain data that a config holds.
        section = found[SECTION]
        settings = section["settings"] = plain(section["settings"])
        design = section["policy"]["design"]
        groups = (settings["model"]["init_args"], settings["data"], settings["trainer"], design)
        if not all(isinstance(group, dict) for group in groups):
            raise TypeError("a group of settings is not a mapping")
        checked("trainer.max_steps", settings["trainer"]["max_steps"], Count)
        if not all(
            isinstance(x, torch.Tensor) or "_extra_state" in k
            for k, x in found["state_dict"].items()
        ):
            raise TypeError("a weight is not a tensor")
        for view in each_policy(found):
            described = view[SECTION]["policy"]
            described["design"] = plain(described["design"])
            for seats in ({}, described["spec"].get("seats") or {}):
                require_plausible_spaces(described["spec"] | seats, size)
        migrate(found, section["format"])
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}).") from error
    return found
