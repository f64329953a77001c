"""What `run.json` says about where a run came from."""

import functools
import platform
import shlex
import subprocess
import sys
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import torch

from lightning_rl import __version__

_PACKAGES = ("torch", "lightning", "gymnasium", "numpy", "mujoco", "ale-py")


def describe_machine(device: torch.device, reads_files: bool) -> dict[str, Any]:
    """Package versions, the device, and the commit of the working folder.

    To look for changes, git runs programs that a repository names. A run that `reads_files` may
    have been started in a stranger's folder, so it records the commit alone.
    """
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"versions": _versions(), "device": name, "commit": _commit(not reads_files)}


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "lightning_rl": __version__}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def describe_launch(step: int) -> dict[str, Any]:
    """The command that is running, and since when."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    return {
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
        "started": started,
        "from_step": step,
    }


def _commit(with_changes: bool) -> str | None:
    try:
        described = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        command = described if with_changes else ["git", "rev-parse", "--verify", "HEAD"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
