"""Which settings decide what a run learns, and how two runs differ in them."""

import math
from pathlib import PurePath
from typing import Any

from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.config.plain_values import Settings
from lightning_rl.errors import InputError

_SCORING_DATA = ("eval_env", "eval_env_kwargs", "eval_deterministic", "eval_max_steps")
_OPERATIONAL_DATA = {
    *("vectorization", "log_info", "step_timeout", "resume_env", "eval_episodes", "eval_seed"),
    *("num_workers", "eval_scenarios", "check_dataset_env", "eval_opponents"),
    *_SCORING_DATA,
}
_NAMES_CODE = {
    *("class_path", "env", "eval_env", "wrappers"),
    *("encoder", "actor_network", "critic_network", "optimizer", "activation", "memory"),
}


def with_horizon(settings: Settings, horizon: int) -> Settings:
    """Give each schedule that omits `steps` the run's first `max_steps`."""

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return [filled(item) for item in value]
        if not isinstance(value, dict) or "class_path" in value:
            return value
        if {"start", "end"} <= value.keys() <= {"kind", "start", "end", "steps", "every"}:
            return {**value, "steps": value.get("steps") or horizon}
        return {key: filled(item) for key, item in value.items()}

    model, data = settings["model"], settings.get("data", {})
    if isinstance(curriculum := data.get("curriculum"), dict):
        schedules = {name: filled(value) for name, value in curriculum.items()}
        settings = {**settings, "data": {**data, "curriculum": schedules}}
    return {**settings, "model": {**model, "init_args": filled(model["init_args"])}}


def learning_settings(settings: Settings) -> dict[str, Any]:
    """The settings that decide what is learned, by dotted key. The rest are operational.

    Code, datasets and checkpoints go by the last parts of their paths, so that a project can move.
    """
    model = settings.get("model", {})
    source = settings.get("init_from")
    found = {
        "init_from": _last_parts(source),
        "seed_everything": settings.get("seed_everything"),
        "trainer.precision": settings.get("trainer", {}).get("precision"),
        "model": _comparable("class_path", model.get("class_path")),
    }
    for key, value in model.get("init_args", {}).items():
        found[f"model.{key}"] = _comparable(key, value)
    for key, value in settings.get("data", {}).items():
        if key not in _OPERATIONAL_DATA:
            found[f"data.{key}"] = (
                _last_parts(value) if key == "dataset" else _comparable(key, value)
            )
    return found


def _last_parts(path: Any) -> Any:
    if isinstance(path, dict):  # a table
        files = path["path"] if isinstance(path["path"], list) else [path["path"]]
        reward = path.get("reward")
        reward = code_name(str(reward)) if ":" in str(reward) else reward
        return {**path, "path": list(map(_last_parts, files)), "reward": reward}
    return path and "/".join(PurePath(path).parts[-3:])


def scoring_settings(settings: Settings) -> dict[str, Any]:
    """The settings that change what an evaluation's score means, but not what is learned."""
    data = {"eval_deterministic": True, **settings.get("data", {})}
    return {f"data.{key}": _comparable(key, data.get(key)) for key in _SCORING_DATA}


def learning_changes(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """The learning settings that both have and that differ, with both values."""
    before, after = learning_settings(old), learning_settings(new)
    return {
        key: (value, after[key])
        for key, value in before.items()
        if after.get(key, value) != value and not _was_unnamed(key, value, after[key])
    }


def _was_unnamed(key: str, old: Any, new: Any) -> bool:
    """A placeholder for a model's argument says nothing of the value that it stood for."""
    group, _, name = key.partition(".")
    was, still = (bool(PLACEHOLDER.fullmatch(str(value))) for value in (old, new))
    return was and not still and group == "model" and name not in ("", *_NAMES_CODE)


def refuse_changes(changes: dict[str, tuple[Any, Any]], folder: PurePath, advice: str = "") -> None:
    """Name the first learning setting that differs from the run in `folder`."""
    for key, (old, new) in changes.items():
        raise InputError(
            f"{key}: is {new!r}, but the run in {folder} has {old!r}. "
            f"Choose another folder{advice}."
        )


def _comparable(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_comparable(key, item) for item in value] if value or key != "wrappers" else None
    if isinstance(value, dict):
        if "class_path" in value and not value.get("init_args"):
            return _comparable("class_path", value["class_path"])
        if key == "opponents":
            return {name: _last_parts(str(item)) for name, item in value.items()} or None
        return {name: _comparable(name, item) for name, item in value.items()} or None
    if isinstance(value, str) and key in _NAMES_CODE:
        name = code_name(value)
        return name.lower() if key in ("activation", "optimizer") else name
    return "NaN" if isinstance(value, float) and math.isnan(value) else value


def code_name(path: str) -> str:
    """`module:Name` for a user's class or function, and the bare name for a stock one or an id."""
    source, _, name = path.rpartition(":" if ":" in path else ".")
    if not name.isidentifier():
        return path.rpartition(":")[2]
    if not source or source.partition(".")[0] in (
        "lightning_rl",
        "lightning",
        "torch",
        "gymnasium",
    ):
        return name
    return (
        f"{PurePath(source).stem if source.endswith('.py') else source.rpartition('.')[2]}:{name}"
    )
