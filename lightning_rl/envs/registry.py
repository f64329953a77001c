"""Looking an id up in Gymnasium's registry, with errors that say what to use."""

import importlib.util
import re

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from lightning_rl.config.imports import import_source
from lightning_rl.envs.atari import looks_like_atari, register_games
from lightning_rl.errors import InputError
from lightning_rl.validation import suggestion


def is_id(name: str) -> bool:
    """Whether `data.env` is an id or `module:id`, rather than the name of a class or function."""
    source, _, last = name.rpartition(":")
    return not source or not all(part.isidentifier() for part in last.split("."))


def find_registered(name: str, setting: str = "data.env") -> EnvSpec:
    """The registered environment `name`. In `module:id`, the module registers it."""
    source, _, env_id = name.rpartition(":")
    if source:
        import_source(setting, name)
    if looks_like_atari(env_id) or (
        env_id not in gym.registry and importlib.util.find_spec("ale_py")
    ):
        register_games()
    family = re.sub(r"-v\d+$", "", env_id)
    versions = [spec for spec in gym.registry.values() if re.sub(r"-v\d+$", "", spec.id) == family]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    spec = gym.registry.get(env_id)
    if spec is not None and "_raise_mujoco_py_error" not in str(spec.entry_point):
        return spec
    if newest is None:
        advice = suggestion(env_id, gym.registry)
        raise InputError(
            f"{setting}: no environment is registered as {env_id}.{advice} Another package's id "
            "goes as package:id, and your own environment as file.py:Name."
        )
    if spec is not None:
        raise InputError(f"{setting}: {env_id} needs the retired mujoco-py. Use {newest.id}.")
    problem = "has no version" if env_id == family else "is retired or does not exist"
    raise InputError(f"{setting}: {env_id} {problem}. Use {newest.id}.")
