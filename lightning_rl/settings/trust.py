"""A checkpoint is data: find the code that it names before any of it is imported."""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError
from lightning_rl.settings.unnamed import PLACEHOLDER

_STOCK_HOMES = (
    "lightning_rl",
    "torch.nn",
    "torch.optim",
    "gymnasium.wrappers",
    "lightning.pytorch.accelerators",
    "lightning.pytorch.callbacks",
    "lightning.pytorch.loggers",
    "lightning.pytorch.plugins",
    "lightning.pytorch.plugins.environments",
    "lightning.pytorch.profilers",
    "lightning.pytorch.strategies",
)
_CODE_KEYS = {
    *("class_path", "model", "encoder", "optimizer", "activation", "wrappers"),
    *("callbacks", "logger", "plugins", "profiler", "strategy", "accelerator"),
}
_TEXT_KEYS = {
    *("default_root_dir", "init_from", "filename", "dirpath", "save_dir", "sub_dir"),
    *("monitor", "name", "prefix", "project", "version"),
}
_DOTTED = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")


def foreign_code(settings: Any) -> dict[str, str]:
    """Each name in `settings` that would import code from outside the stock parts, with its key."""
    return {name: key for key, name in _names(settings, ()) if not _is_stock(name)}


def refuse_foreign_code(path: Path, settings: Any, named_again: Any = None) -> None:
    """Refuse settings from the checkpoint at `path` that name code which the user has not named."""
    allowed = foreign_code(named_again)
    found = {name: key for name, key in foreign_code(settings).items() if name not in allowed}
    if found:
        listing = "".join(f"\n  {key}: {name}" for name, key in found.items())
        raise InputError(
            f"{path} names code that loading it would import:{listing}\n"
            "If you trust the file, pass --trust_checkpoint (trust_checkpoint=True in Python). "
            "Or name that code yourself, for example with --config and the run's config.yaml."
        )


def _names(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _names(item, (*keys, *str(key).rstrip("+").split(".")))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _names(item, keys)
    elif isinstance(value, str) and keys and _names_code(keys, value):
        yield ".".join(keys), value


def _names_code(keys: tuple[str, ...], value: str) -> bool:
    if PLACEHOLDER.fullmatch(value):
        return False
    if keys[-1] in ("env", "eval_env"):
        return ":" in value  # anything else is looked up in Gymnasium's registry
    if keys[-1] == "class_path":
        return not value.isidentifier()
    if keys[0] == "data" and keys[-1] != "wrappers":
        return False  # arguments of environments and wrappers are passed on as they are
    if keys[-1] in _CODE_KEYS:
        return not re.fullmatch(r"[\w-]+", value)
    # The parser imports a dotted name that is given for a callable argument, and reads a string
    # that holds a mapping as that mapping.
    return "class_path" in value or (keys[-1] not in _TEXT_KEYS and bool(_DOTTED.fullmatch(value)))


def _is_stock(name: str) -> bool:
    """Only classes that a stock package exports count: `torch.load` or `torch.os` do not."""
    source, _, attribute = name.replace(":", ".").rpartition(".")
    if source not in _STOCK_HOMES:
        return False
    target = getattr(importlib.import_module(source), attribute, None)
    package = source.partition(".")[0]
    return inspect.isclass(target) and target.__module__.partition(".")[0] == package
