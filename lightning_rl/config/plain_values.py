"""Settings as plain data."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from lightning_rl.config.imports import name_of

Settings = dict[str, Any]

ALGORITHMS = (
    *("A2C", "PPO", "RecurrentPPO", "DDPG", "TD3", "SAC", "TQC", "CrossQ", "FlashSAC"),
    *("DQN", "QRDQN", "PQN", "BC", "ReBRAC"),
)


def plain(value: Any) -> Any:
    """A setting in the types of YAML. Classes and functions become their names."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | range):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return {"seconds": value.total_seconds()}
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist())
    return name_of(value)


def dotted(settings: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Nested settings by their whole paths, as loggers show them: `model/init_args/gamma`."""
    found: Settings = {}
    for key, value in settings.items():
        if value and isinstance(value, list) and all(isinstance(x, Mapping) for x in value):
            value = dict(enumerate(value))
        name = f"{prefix}{key}"
        found |= dotted(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
    return found
