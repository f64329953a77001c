"""Recognizing the files and objects of Stable-Baselines3, which only `convert` takes."""

import contextlib
import shlex
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError

_HEAD = 2048


def is_sb3_model(path: Path) -> bool:
    """Whether a file is what a model's `save` writes. Nothing in it is loaded."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"data", "policy.pth"} <= set(archive.namelist())
    return False


def is_zoo_entry(value: Any) -> bool:
    """Whether this is one environment's settings in a file of the RL Zoo."""
    return isinstance(value, Mapping) and bool(value.keys() & {"n_timesteps", "policy"})


def refuse_sb3_file(path: Path) -> None:
    """Point a saved model, or its VecNormalize statistics, to `convert`."""
    for name in (path, path.parent / f"{path.name}.zip"):  # its `load` adds the suffix
        if (name == path or not path.exists()) and name.is_file() and is_sb3_model(name):
            raise InputError(f"{name} is a model of Stable-Baselines3. {_advice(str(name))}")
    if path.suffix == ".pkl":
        with contextlib.suppress(OSError), path.open("rb") as file:
            if b"stable_baselines3" in file.read(_HEAD):
                advice = _advice("model.zip", "--vecnormalize", str(path))
                raise InputError(f"{path} was saved by Stable-Baselines3. {advice}")


def refuse_sb3_object(value: Any) -> None:
    """Point a model or a policy to `convert`."""
    bases = (value if isinstance(value, type) else type(value)).__mro__
    if any(base.__module__.startswith("stable_baselines3") for base in bases):
        raise InputError(
            f"{bases[0].__name__} belongs to Stable-Baselines3. Save a trained model with "
            f"model.save('model.zip'). {_advice('model.zip')}"
        )


def zoo_advice(path: str) -> str:
    """What to do with a settings file of the RL Zoo."""
    return (
        "This is a settings file of the RL Zoo. Turn an entry into a config with: lightning-rl "
        f"convert {shlex.quote(path)} --model ALGORITHM --env ID --output config.yaml"
    )


def _advice(*words: str) -> str:
    return (
        f"Make it a checkpoint with: lightning-rl convert {shlex.join(words)} --env ID "
        "--trust_checkpoint --output model.ckpt"
    )
