"""Settings from checkpoints, files and flags, merged in that order of precedence."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_rl import checks
from lightning_rl.errors import InputError
from lightning_rl.settings.config_file import read_config
from lightning_rl.settings.imports import anchored
from lightning_rl.settings.values import Settings

GROUPS = ("model", "data", "trainer")
LAUNCH_KEYS = ("run_dir", "ckpt_path", "init_from", "trust_checkpoint")
_COMPONENTS = {
    *("encoder", "optimizer", "activation", "wrappers"),
    *("callbacks", "logger", "plugins", "profiler", "strategy"),
}
_NAMES_CODE = {*_COMPONENTS, "class_path", "env", "eval_env"}


class Assignment(NamedTuple):
    """One setting, such as `model.gamma`, and the file that it came from, if any."""

    key: str
    value: Any
    source: str | None = None


def from_file(path: Path) -> list[Assignment]:
    """The settings in a config file."""
    config = read_config(path)
    if list(config) == ["fit"] and isinstance(config["fit"], dict):
        config = config["fit"]
    return from_mapping(config, str(path), path.parent)


def from_mapping(
    config: Mapping[Any, Any], source: str | None = None, folder: Path | None = None
) -> list[Assignment]:
    """Settings that are nested, dotted or both. Code is looked for in `folder` first."""
    found: dict[str, Assignment] = {}
    prefix = f"{source}: " if source else ""
    for key, value in _entries(config, prefix):
        if key in found:
            raise InputError(f"{prefix}{key} is set twice. Keep one.")
        last = key.rstrip("+").rpartition(".")[2]
        found[key] = Assignment(key, _anchored(last, value, folder) if folder else value, source)
    return list(found.values())


def merge(assignments: Iterable[Assignment]) -> Settings:
    """Apply assignments in order. `key+` appends to a list."""
    flat: Settings = {group: {} for group in GROUPS}
    for key, value, source in assignments:
        try:
            _assign(flat, key.split("."), copy.deepcopy(value))
        except (TypeError, AttributeError, IndexError) as error:
            prefix = f"{source}: " if source else ""
            raise InputError(f"{prefix}{key}: cannot set this part ({error}).") from error
    flat["model"] = {
        "class_path": flat["model"].pop("class_path", None),
        "init_args": flat["model"],
    }
    return flat


def with_source(error: InputError, assignments: Iterable[Assignment]) -> InputError:
    """Put in front of a message the file that set the key which the message starts with."""
    key = str(error).partition(":")[0]
    key = "model.class_path" if key == "model" else key
    related = [
        a for a in assignments if f"{key}.".startswith(f"{a.key}.") or a.key.startswith(f"{key}.")
    ]
    return InputError(f"{related[-1].source}: {error}") if related and related[-1].source else error


def _entries(config: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for raw, value in config.items():
        parts = str(raw).split(".")
        if parts[0] not in (known := (*GROUPS, "seed_everything", *LAUNCH_KEYS)):
            advice = checks.suggestion(parts[0], known) or (
                " Settings go under model, data or trainer, as in trainer.max_steps."
            )
            raise InputError(f"{prefix}{raw}: unknown setting.{advice}")
        if parts[0] in GROUPS and parts[1:2] in (["init_args"], ["dict_kwargs"]):
            del parts[1]
        if parts == ["model"] and isinstance(value, str):
            yield "model.class_path", value
        elif len(parts) > 1 or parts[0] not in GROUPS:
            yield ".".join(parts), value
        elif isinstance(value, Mapping):
            yield from _entries({f"{parts[0]}.{key}": item for key, item in value.items()}, prefix)
        elif value is not None:
            raise InputError(f"{prefix}{raw}: expected `key: value` settings, got {value!r}.")


def _anchored(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, dict) and not key.endswith("env_kwargs"):
        return {name: _anchored(str(name), item, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchored(key, item, folder) for item in value]
    return anchored(value, folder) if isinstance(value, str) and key in _NAMES_CODE else value


def _assign(node: dict[str, Any], parts: list[str], value: Any) -> None:
    key, rest = parts[0], parts[1:]
    if key.endswith("+") and not rest:
        old = node.get(key[:-1]) or []
        node[key[:-1]] = [*_listed(old), *_listed(value)]
    elif not rest:
        node[key] = value
    else:
        holder: Any = node
        place: Any = key
        if isinstance(node.get(key), list) and key not in _COMPONENTS:
            raise TypeError(f"{key} is a list, so give it whole")
        if isinstance(node.get(key), list):  # as in Lightning, an option goes to the last one added
            holder, place = node[key], -1
        child = holder[place] if place == -1 else node.get(key)
        if isinstance(child, str) and key in _COMPONENTS:
            child = {"class_path": child}
        elif child is None or isinstance(child, bool | int | float):
            child = {}
        holder[place] = child
        if key in _COMPONENTS and rest[0] not in ("class_path", "init_args", "dict_kwargs"):
            rest = ["init_args", *rest]
        _assign(child, rest, value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
