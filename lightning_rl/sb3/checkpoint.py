"""From a model of Stable-Baselines3 (SB3) to a checkpoint that acts and judges alike."""

import contextlib
import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning
import numpy as np
from gymnasium import Space, spaces

import lightning_rl
from lightning_rl.config.imports import name_of
from lightning_rl.config.merging import Assignment
from lightning_rl.config.plain_values import Settings, plain
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.envs.spaces import MASK, Layout
from lightning_rl.envs.spec import SCALING, EnvSpec
from lightning_rl.errors import InputError, notice
from lightning_rl.sb3.comparison import largest_difference
from lightning_rl.sb3.games import frames_per_step, wrapped_game
from lightning_rl.sb3.saved_model import SavedModel
from lightning_rl.sb3.saved_settings import translate_model
from lightning_rl.sb3.stack import Stack
from lightning_rl.sb3.unmasked import Unmasked
from lightning_rl.sb3.weights import copy_weights
from lightning_rl.storage.checkpoint import SECTION, write_checkpoint
from lightning_rl.storage.run_folder import FORMAT


def convert_model(saved: SavedModel, target: Path, given: Sequence[Assignment]) -> str:
    """Write the checkpoint, unless it differs from the original. Returns what was done."""
    translation = translate_model(saved)
    config = translation.config(given)
    with contextlib.closing(_Setting(saved, config["data"])) as setting:
        model = getattr(lightning_rl, saved.algorithm)(**config["model"]["init_args"])
        model.ensure_built(setting.spec)
        copy_weights(setting.stack, model)
        difference = largest_difference(setting.stack, model, setting.frame, setting.env)
    settings = {"seed_everything": 0, "model": model.settings(), "data": plain(setting.data)}
    section = {
        "format": FORMAT,
        "version": lightning_rl.__version__,
        "steps": saved.model.num_timesteps,
        "horizon": translation.steps,
        "settings": {**config, **settings},
        "policy": model.policy.describe(),
        "converted_from": saved.path.name,
    }
    version = {"pytorch-lightning_version": lightning.__version__}
    write_checkpoint({**version, "state_dict": model.state_dict(), SECTION: section}, target)
    for line in translation.unmatched:
        notice(f"Warning: for further training, {line}")
    match = f"within {difference:.1g}" if difference else "exactly"
    said = f"Wrote {target}. Its {saved.algorithm} matches the actions and values of {saved.path}"
    if game := setting.spec.preprocessing.get("atari"):
        return f"{said} {match}, on the same frames. A step is {game['frame_skip']} frames."
    return f"{said} {match}."


class _Setting:
    """The model's surroundings in both libraries.

    Attributes:
        data: The `data` settings, with what SB3's wrappers stand for.
        spec: The environment's spaces if there is one, and else the model's.
        frame: The space of one observation here.
        env: One environment as SB3 had it, or None.
    """

    def __init__(self, saved: SavedModel, data: Settings) -> None:
        theirs, self.data = saved.model, dict(data)
        self.env: gym.Env[Any, Any] | None = None
        if data.get("env") is None:
            self.frame = theirs.observation_space
            self.stack, spec = Stack(saved, self.frame), EnvSpec(self.frame, theirs.action_space)
        else:
            spec = self._open(saved)
        _require_same_actions(theirs.action_space, spec.action_space)
        space = spec.observation_space
        if isinstance(space, spaces.Dict):  # the networks join its parts in the model's order
            space = spaces.Dict([(key, space[key]) for key in theirs.observation_space])
        scaling = {name: data[name] for name in SCALING if name in data}
        self.spec = replace(spec, observation_space=space, **scaling)

    def close(self) -> None:
        if self.env is not None and self.env is not self.data["env"]:
            self.env.close()

    def _open(self, saved: SavedModel) -> EnvSpec:
        data, config = self.data, self._module().env_config
        stated = data["atari"] if isinstance(data.get("atari"), dict) else {}
        if config.atari:
            size = next(iter(Layout(saved.model.observation_space).leaves)).shape[1:2]
            skip = stated.get("frame_skip") or frames_per_step(config)
            data["atari"] = {"frame_skip": skip, "screen_size": (*size, 84)[0], **stated}
        with contextlib.closing(self._module()) as module:
            envs = module.open_evaluation()
            self.frame = frame = envs.vector.observation_space
            config, is_single = module.env_config, not envs.came_as_vector
            if not config.atari and MASK in envs.reset(0):
                data["wrappers"] = [*(data.get("wrappers") or ()), name_of(Unmasked)]
        # Gray frames have a channel axis in SB3, unless Gymnasium's wrappers stacked them.
        is_gray = (config.atari or config.pixels) and len(frame.shape or ()) == 2
        if has_channel := is_gray and data.get("stack_padding") != "reset":
            frame = spaces.Box(0, 255, (*(frame.shape or ()), 1), np.uint8)
        self.stack = Stack(saved, frame)
        data["frame_stack"] = self.stack.depth
        if self.stack.depth > 1:
            data.setdefault("stack_padding", self.stack.padding())
        with contextlib.closing(self._module()) as module:
            spec, game = module.open_evaluation().spec(), module.arguments()["atari"]
        if config.atari:
            data["atari"] = game
        if config.atari and has_channel and not config.wrappers:
            self.env = wrapped_game(config, stated)
        elif is_single:
            built: Any = config.build()
            shape = frame.shape or ()
            self.env = gym.wrappers.ReshapeObservation(built, shape) if has_channel else built
        return spec

    def _module(self) -> EnvDataModule:
        return EnvDataModule(**{**self.data, "eval_episodes": 1})


def _require_same_actions(theirs: Space[Any], own: Space[Any]) -> None:
    given: Any = copy.deepcopy(theirs)
    if hasattr(given, "start"):
        given.start = given.start * 0  # SB3 gives each choice's index, whatever the start is
    if own == theirs != given:
        raise InputError(
            f"--env: SB3 ignores the start of {theirs}, so the model acts in {given}. Give an "
            "environment that declares that space and takes the same numbers."
        )
    if own != given:
        raise InputError(
            f"--env: the model acts in {given}, but the environment takes {own}. Give the "
            "environment that it was trained on."
        )
