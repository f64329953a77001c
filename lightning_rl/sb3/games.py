"""The `AtariWrapper` of Stable-Baselines3 (SB3), in terms of `data.atari`."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from lightning_rl.envs.atari import STICKY
from lightning_rl.envs.config import EnvConfig
from lightning_rl.errors import InputError
from lightning_rl.sb3.saved_model import sb3

WRAPPER_SKIP = 4


def frames_per_step(config: EnvConfig, wrapper_skip: int = WRAPPER_SKIP) -> int:
    """SB3's wrapper repeats the id's own steps, which may skip frames already."""
    skip = {**config.source.kwargs, **config.kwargs}.get("frameskip", 4)
    if not isinstance(skip, int):
        raise InputError(
            f"--env: {config.source.id} skips a random number of frames, which the Atari pipeline "
            "never does. If the model was made with frameskip=1, add --data.env_kwargs.frameskip 1."
            " To accept a fixed number, give it, as in --data.atari.frame_skip 12."
        )
    return skip * wrapper_skip


def wrapped_game(config: EnvConfig, stated: Mapping[str, Any]) -> gym.Env[Any, Any]:
    """The game as `make_atari_env` builds it. `stated` holds the user's own `data.atari`."""
    assert config.atari is not None
    kwargs = {**config.kwargs, STICKY: config.atari[STICKY]}
    options = {key: config.atari[key] for key in ("screen_size", "noop_max")}
    if "frame_skip" in stated:
        kwargs["frameskip"], options["frame_skip"] = 1, stated["frame_skip"]
    game: gym.Env[Any, Any] = sb3("common.atari_wrappers").AtariWrapper(
        gym.make(config.source, **kwargs), **options
    )
    return game
