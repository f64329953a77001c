"""`convert`: from a Stable-Baselines3 (SB3) model to a checkpoint, or a Zoo entry to a config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_rl.config import merging
from lightning_rl.config.config_file import dump_yaml
from lightning_rl.config.merging import Assignment
from lightning_rl.config.sb3_inputs import is_sb3_model, refuse_sb3_file, refuse_sb3_object
from lightning_rl.errors import InputError, notice
from lightning_rl.process_state import left_as_found
from lightning_rl.sb3.checkpoint import convert_model
from lightning_rl.sb3.saved_model import SavedModel
from lightning_rl.sb3.zoo import translate_entry
from lightning_rl.storage.atomic import write_text
from lightning_rl.storage.run_folder import local_folder

PathLike = str | os.PathLike[str]
_YAML = (".yml", ".yaml")


@left_as_found()
def convert(
    source: PathLike,
    output: PathLike,
    *,
    env: str | None = None,
    model: str | None = None,
    vecnormalize: PathLike | None = None,
    trust_checkpoint: bool = False,
    **data: Any,
) -> str:
    """Convert a saved SB3 model, or an entry of an RL Zoo file. Returns what was done, as text.

    Args:
        source: A model's `.zip`, or a Zoo `.yml`.
        output: A `.ckpt` file for a model, and a `.yaml` file for settings.
        env: The environment, as in `data.env`. In a Zoo file it chooses the entry.
        model: The algorithm of a Zoo file, unless its name says it.
        vecnormalize: The statistics that the model was trained under, or `"none"`.
        trust_checkpoint: Load SB3's files, which are pickles and can run any code.
        data: Further `data` settings, such as `wrappers`.
    """
    refuse_sb3_object(source)
    path, target = local_folder("source", source), local_folder("--output", output)
    path = path if path.exists() or path.suffix else path.with_name(f"{path.name}.zip")
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Give a model's .zip, or a Zoo .yml file.")
    settings = merging.from_mapping({"data": data}, folder=Path.cwd())
    if path.suffix.lower() in _YAML:
        if vecnormalize is not None:
            raise InputError("--vecnormalize: belongs with a model, not with a settings file.")
        return _convert_settings(path, target, model, env, settings)
    if not is_sb3_model(path):
        refuse_sb3_file(path)
        raise InputError(f"{path} is neither a whole model of Stable-Baselines3 nor a .yml file.")
    if target.suffix != ".ckpt":
        raise InputError(f"--output: a model becomes a checkpoint, so name a .ckpt, not {target}.")
    if not trust_checkpoint:
        raise InputError(
            f"{path} holds pickles, as all files of Stable-Baselines3 do, and loading one can run "
            "any code. If you trust it, pass --trust_checkpoint (trust_checkpoint=True in Python). "
            "The checkpoint that it becomes needs no such trust."
        )
    saved = SavedModel(path, vecnormalize)
    if model is not None and model.lower() != saved.algorithm.lower():
        raise InputError(f"--model: is {model}, but {path} holds a {saved.algorithm}.")
    settings += merging.from_mapping({"data.env": env}, folder=Path.cwd()) if env else []
    return convert_model(saved, target, settings)


def _convert_settings(
    path: Path, target: Path, model: str | None, env: str | None, settings: Sequence[Assignment]
) -> str:
    if target.suffix.lower() not in _YAML or target.resolve() == path.resolve():
        raise InputError(f"--output: settings become a config, so name a new .yaml, not {target}.")
    name, translation = translate_entry(path, model, env, settings)
    config = translation.config(settings)
    heading = [f"{translation.algorithm}, from the entry {name} of {path.name}."]
    comments = "".join(f"# {' '.join(line.split())}\n" for line in heading + translation.unmatched)
    write_text(target, comments + dump_yaml(config))
    for line in translation.unmatched:
        notice(f"Warning: {line}")
    return f"Wrote {target}, from the entry {name}. Train with: lightning-rl fit --config {target}"
