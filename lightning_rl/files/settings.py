"""Settings as plain data, and which of them decide what a run learns."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from lightning_rl.files.imports import name_of

Settings = dict[str, Any]

ALGORITHMS = ("A2C", "PPO", "RecurrentPPO", "DDPG", "TD3", "SAC", "DQN")

_OPERATIONAL_DATA = {
    *("vectorization", "log_info", "step_timeout", "resume_env", "eval_env", "eval_episodes"),
    *("eval_env_kwargs", "eval_seed", "eval_deterministic", "eval_max_steps"),
}
_NAMES_CODE = {"class_path", "env", "encoder", "optimizer", "activation", "wrappers"}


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


def with_horizon(value: Any, horizon: int) -> Any:
    """Give every schedule that omits `steps` the run's first `max_steps`."""
    if isinstance(value, list):
        return [with_horizon(item, horizon) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() >= {"start", "end"} and value.keys() <= SCHEDULE_KEYS:
        return {**value, "steps": value.get("steps") or horizon}
    return {key: with_horizon(item, horizon) for key, item in value.items()}


SCHEDULE_KEYS = frozenset({"kind", "start", "end", "steps", "every"})


def learning_settings(settings: Settings) -> dict[str, Any]:
    """The settings that decide what is learned, by dotted key. The rest are operational.

    Code goes by its own name, without its file, so that a project can move.
    """
    model = settings.get("model", {})
    found = {
        "seed_everything": settings.get("seed_everything"),
        "trainer.precision": settings.get("trainer", {}).get("precision"),
        "model": _comparable("class_path", model.get("class_path")),
    }
    for key, value in model.get("init_args", {}).items():
        found[f"model.{key}"] = _comparable(key, value)
    for key, value in settings.get("data", {}).items():
        if key not in _OPERATIONAL_DATA:
            found[f"data.{key}"] = _comparable(key, value)
    return found


def learning_changes(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """The learning settings that both have and that differ, with both values."""
    before, after = learning_settings(old), learning_settings(new)
    return {
        key: (value, after[key]) for key, value in before.items() if after.get(key, value) != value
    }


def _comparable(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_comparable(key, item) for item in value] if value or key != "wrappers" else None
    if isinstance(value, dict):
        if "class_path" in value and not value.get("init_args"):
            return _comparable("class_path", value["class_path"])
        return {name: _comparable(name, item) for name, item in value.items()} or None
    if isinstance(value, str) and key in _NAMES_CODE:
        name = value.rpartition(":")[2]
        name = name if key == "env" else name.rpartition(".")[2]
        return name.lower() if key in ("activation", "optimizer") else name
    return value
