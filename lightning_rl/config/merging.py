"""Settings from checkpoints, files and flags, merged in that order of precedence."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_rl.config.comparison import code_name
from lightning_rl.config.config_file import read_config
from lightning_rl.config.imports import anchored, anchored_path
from lightning_rl.config.plain_values import Settings
from lightning_rl.config.sb3_inputs import is_zoo_entry, zoo_advice
from lightning_rl.errors import InputError
from lightning_rl.validation import suggestion

GROUPS = ("model", "data", "trainer")
LAUNCH_KEYS = ("run_dir", "ckpt_path", "init_from", "trust_checkpoint")
_COMPONENTS = {
    *("encoder", "actor_network", "critic_network", "optimizer", "activation", "wrappers"),
    *("memory", "callbacks", "logger", "plugins", "profiler", "strategy"),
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
        if key.startswith("data.dataset") and folder:
            value = _anchored_dataset(last, value, folder)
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


def over_saved(saved: Settings, assignments: Sequence[Assignment]) -> list[Assignment]:
    """A checkpoint's settings, followed by the user's."""
    own = {key: value for key, value in saved.items() if key in (*GROUPS, "seed_everything")}
    given = merge(assignments)
    for group, _, key in (one.key[:-1].partition(".") for one in assignments if one.key[-1] == "+"):
        # The same command again must not append what its first launch has appended.
        if group != "model" and isinstance(own.get(group, {}).get(key), list):
            added = {_class_name(item) for item in _listed(given[group][key] or [])}
            kept = [item for item in own[group][key] if _class_name(item) not in added]
            own[group] = {**own[group], key: kept}
    return [*from_mapping(own, "the checkpoint"), *assignments]


def as_evaluated(assignments: Sequence[Assignment]) -> Settings:
    """Merge, so that `env` and `env_kwargs` are what evaluation plays in.

    Within one source the `eval_` settings beat the plain ones. A later source beats both.
    """
    settings = merge(assignments)
    data = settings["data"]
    eval_env, eval_kwargs = data.pop("eval_env", None), _kwargs(data, "eval_env_kwargs")
    sources = [list(group) for _, group in itertools.groupby(assignments, lambda one: one.source)]
    named = [merge(source)["data"] for source in sources]
    latest = next((own for own in reversed(named) if own.keys() & {"env", "eval_env"}), data)
    apart = eval_env is not None and "eval_env" in latest
    kwargs: Settings = {}
    for source, own in zip(sources, named, strict=True):
        plain = merge([Assignment("data.env_kwargs", kwargs), *source])["data"]
        # Another environment gets none of the arguments that were meant for the training one.
        kwargs = dict(eval_kwargs) if apart and own is latest else _kwargs(plain, "env_kwargs")
        # Nor does the training environment get those of an `eval_env` that has been replaced.
        if apart or own.get("eval_env") is None:
            kwargs |= {
                k: eval_kwargs[k] for k in _kwargs(own, "eval_env_kwargs") if k in eval_kwargs
            }
    data |= {"env": eval_env if apart else data.get("env"), "env_kwargs": kwargs}
    data.pop("eval_env_kwargs", None)
    return settings


@contextlib.contextmanager
def blamed_on(assignments: Sequence[Assignment]) -> Iterator[None]:
    """Put in front of a refusal the file that set the key which its message starts with."""
    try:
        yield
    except InputError as error:
        key = str(error).partition(":")[0]
        key = "model.class_path" if key == "model" else key
        related = [
            one.source
            for one in assignments
            if f"{key}.".startswith(f"{one.key}.") or one.key.startswith(f"{key}.")
        ]
        if related and related[-1]:
            raise InputError(f"{related[-1]}: {error}") from error.__cause__
        raise


def _kwargs(data: Settings, key: str) -> Settings:
    if not isinstance(found := data.get(key) or {}, dict):
        raise InputError(f"data.{key}: expected a mapping, got {found!r}.")
    return found


def _class_name(value: Any) -> str:
    return code_name(str(value.get("class_path") if isinstance(value, dict) else value))


def _entries(config: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for raw, value in config.items():
        parts = str(raw).split(".")
        if parts[0] not in (known := (*GROUPS, "seed_everything", *LAUNCH_KEYS)):
            if is_zoo_entry(value):
                raise InputError(prefix + zoo_advice(prefix[:-2] or "FILE"))
            advice = suggestion(parts[0], known) or (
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


def _anchored_dataset(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, dict) and key == "dataset":
        return {name: _anchored_dataset(name, item, folder) for name, item in value.items()}
    if isinstance(value, list) and key == "path":
        return [_anchored_dataset(key, item, folder) for item in value]
    if isinstance(value, str) and key in ("dataset", "path", "reward"):
        return anchored(value, folder) if key == "reward" else anchored_path(value, folder)
    return value


def _anchored(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, dict) and key in ("opponents", "eval_opponents"):
        texts = {name: x for name, x in value.items() if isinstance(x, str) and x != "random"}
        return value | {k: anchored_path(anchored(x, folder), folder) for k, x in texts.items()}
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
        elif isinstance(child, str) and key == "dataset":
            child = {"path": child}
        elif child is None or isinstance(child, bool | int | float):
            child = {}
        holder[place] = child
        if key in _COMPONENTS and rest[0] not in ("class_path", "init_args", "dict_kwargs"):
            rest = ["init_args", *rest]
        _assign(child, rest, value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
