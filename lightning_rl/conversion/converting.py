"""`convert`: from a Stable-Baselines3 (SB3) model to a checkpoint, or a Zoo entry to a config."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl import __version__
from lightning_rl.conversion.zoo import translate_entry
from lightning_rl.errors import InputError, notice
from lightning_rl.paths import user_path
from lightning_rl.runs.atomic import write_text
from lightning_rl.runs.run_folder import FORMAT, local_folder
from lightning_rl.settings import layers, names
from lightning_rl.settings.config_file import dump_yaml
from lightning_rl.settings.foreign import is_sb3_model, refuse_sb3_file, refuse_sb3_object
from lightning_rl.settings.layers import Assignment
from lightning_rl.settings.values import Settings, plain

if TYPE_CHECKING:
    from lightning_rl.conversion.saved_model import SavedModel
    from lightning_rl.envs.spec import EnvSpec

PathLike = str | os.PathLike[str]
_YAML = (".yml", ".yaml")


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
        vecnormalize: The statistics that the model was trained under.
        trust_checkpoint: Load SB3's files, which are pickles and can run any code.
        data: Further `data` settings, such as `wrappers`.
    """
    refuse_sb3_object(source)
    path, target = local_folder("source", source), local_folder("--output", output)
    path = path if path.exists() or path.suffix else path.with_name(f"{path.name}.zip")
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Give a model's .zip, or a Zoo .yml file.")
    settings = layers.from_mapping({"data": data}, folder=Path.cwd())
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
    from lightning_rl.conversion.saved_model import SavedModel

    saved = SavedModel(path, user_path(vecnormalize) if vecnormalize else None)
    if model is not None and model.lower() != saved.algorithm.lower():
        raise InputError(f"--model: is {model}, but {path} holds a {saved.algorithm}.")
    settings += layers.from_mapping({"data.env": env}, folder=Path.cwd()) if env else []
    return _convert_model(saved, target, settings)


def _convert_settings(
    path: Path, target: Path, model: str | None, env: str | None, settings: Sequence[Assignment]
) -> str:
    if target.suffix.lower() not in _YAML or target.resolve() == path.resolve():
        raise InputError(f"--output: settings become a config, so name a new .yaml, not {target}.")
    name, translation = translate_entry(path, model, env)
    config = layers.merge([*layers.from_mapping(translation.config()), *settings])
    names.refuse_typos(config)
    heading = [f"{translation.algorithm}, from the entry {name} of {path.name}."]
    comments = "".join(f"# {' '.join(line.split())}\n" for line in heading + translation.unmatched)
    write_text(target, comments + dump_yaml(config))
    for line in translation.unmatched:
        notice(f"Warning: {line}")
    return f"Wrote {target}, from the entry {name}. Train with: lightning-rl fit --config {target}"


def _convert_model(saved: "SavedModel", target: Path, given: Sequence[Assignment]) -> str:
    import lightning

    import lightning_rl
    from lightning_rl.conversion.comparison import largest_difference
    from lightning_rl.conversion.weights import copy_weights
    from lightning_rl.runs.checkpoint import SECTION, write_checkpoint

    translation = saved.translation()
    config = layers.merge([*layers.from_mapping(translation.config()), *given])
    names.refuse_typos(config)
    spec, data = _spec(saved, config["data"])
    model = getattr(lightning_rl, saved.algorithm)(**config["model"]["init_args"])
    model.ensure_built(spec)
    copy_weights(saved, model)
    difference = largest_difference(saved, model.policy)
    settings = {**config, "seed_everything": 0, "model": model.settings(), "data": plain(data)}
    section = {
        "format": FORMAT,
        "version": __version__,
        "steps": saved.model.num_timesteps,
        "horizon": translation.steps,
        "settings": settings,
        "policy": model.policy.describe(),
        "converted_from": saved.path.name,
    }
    version = {"pytorch-lightning_version": lightning.__version__}
    write_checkpoint({**version, "state_dict": model.state_dict(), SECTION: section}, target)
    for line in translation.unmatched:
        notice(f"Warning: {line}")
    if spec.frame_stack > 1:
        notice("An episode's first stacks repeat its first frame here, where SB3 fills in zeros.")
    match = f"within {difference:.1g}" if difference else "exactly"
    return f"Wrote {target}. Its {saved.algorithm} matches the actions of {saved.path} {match}."


def _spec(saved: "SavedModel", data: Settings) -> tuple["EnvSpec", Settings]:
    """The environment's spaces if there is one, and else the model's, with the `data` settings."""
    from lightning_rl.conversion.comparison import frames_stacked
    from lightning_rl.data.module import EnvDataModule
    from lightning_rl.envs.spec import NORMALIZATIONS, EnvSpec

    theirs = saved.model
    scaling = {name: data.get(name, False) for name in NORMALIZATIONS}
    if data.get("env") is None:
        return EnvSpec(theirs.observation_space, theirs.action_space, **scaling), data
    with contextlib.closing(EnvDataModule(**{**data, "eval_episodes": 1})) as module:
        frame = module.open_evaluation().vector.observation_space
    if (depth := frames_stacked(theirs.observation_space, frame)) != module.env_config.frame_stack:
        data = {**data, "frame_stack": depth}
    with contextlib.closing(EnvDataModule(**{**data, "eval_episodes": 1})) as module:
        spec = module.open_evaluation().spec(**scaling)
    if spec.action_space != theirs.action_space:
        raise InputError(
            f"--env: the model acts in {theirs.action_space}, but the environment takes "
            f"{spec.action_space}. Give the environment that it was trained on."
        )
    return spec, data
