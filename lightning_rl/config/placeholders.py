"""What saved settings hold for an object that was passed in Python and has no importable name."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

PLACEHOLDER = re.compile(r"<python object [\w /-]*>")
"""It holds neither dots nor colons, so nothing can take it for a name to import."""

_ENV_ID = re.compile(r"[\w/:.-]+-v\d+")


def placeholder_for(target: Any) -> str:
    """Tells environments apart where it can, and is the same each time that a script runs."""
    words = dict.fromkeys([_own_name(target), *_environments(_mentioned_by(target))])
    text = re.sub(r"[^\w /-]", "", " ".join(words))
    return f"<python object {text}>"


def _own_name(target: Any) -> str:
    if _is_env(target) and not inspect.isclass(target):
        bare = getattr(target, "unwrapped", target)
        first = next(iter(getattr(bare, "envs", ())), bare)  # of a vector
        inner = getattr(first, "unwrapped", first)
        return str(getattr(getattr(inner, "spec", None), "id", type(inner).__name__))
    return str(getattr(target, "__name__", type(target).__name__))


def _mentioned_by(target: Any) -> list[Any]:
    """A partial's arguments, or the constants, defaults and variables that a function reads."""
    if isinstance(target, functools.partial):
        return [target.func, *_mentioned_by(target.func), *target.args, *target.keywords.values()]
    if not inspect.isfunction(target):
        return []
    read: list[Any] = []
    with contextlib.suppress(ValueError):  # one of its variables has no value yet
        variables = inspect.getclosurevars(target)
        read = [*variables.nonlocals.values(), *variables.globals.values()]
    return [*target.__code__.co_consts, *(target.__defaults__ or ()), *read]


def _environments(values: list[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str) and _ENV_ID.fullmatch(value):
            yield value
        elif inspect.isclass(value) and _is_env(value):
            yield value.__name__


def _is_env(target: Any) -> bool:
    return hasattr(target, "reset") and hasattr(target, "step")
