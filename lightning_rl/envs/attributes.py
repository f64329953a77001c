"""Reading, setting and calling an environment's attributes, through its wrappers."""

import copy
import os
from collections import deque
from collections.abc import MutableMapping
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lightning_rl.envs.chain import layers
from lightning_rl.errors import InputError
from lightning_rl.validation import suggestion


class Request(NamedTuple):
    """Something to do with an attribute. It can travel to a worker.

    Attributes:
        verb: `has`, `get`, `set`, `call`, `map`, which calls once for each row of the arguments,
            or `restore`, which sets a value from a checkpoint.
        name: The attribute. Dots lead into it, as in `cfg.terrain.roughness`.
        args: The value to set, or the arguments of the call.
        kwargs: Those by name.
    """

    verb: str
    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None


class Attribute:
    """Belongs to the outermost wrapper that has it, or else to the environment inside."""

    owner: Any

    def __init__(self, env: Any, name: str) -> None:
        first, *rest = name.split(".")
        game = vars(env).get("bare_game")
        self.owner = next(
            (layer for layer in ([game] if game else layers(env)) if _has(layer, first)), None
        )
        self.key, names = first, list[Any]()
        for key in rest if self.owner is not None else ():
            inner = self.get()
            names = list(inner) if isinstance(inner, MutableMapping) else dir(inner)
            self.owner, self.key = inner, key
            if not _has(inner, key):
                self.owner = None
                break
        if self.owner is None:
            names = names or [key for layer in layers(env) for key in dir(layer)]
            advice = suggestion(self.key, [key for key in names if isinstance(key, str)])
            raise UnknownAttributeError(f"The environment has no attribute {name!r}.{advice}")

    def get(self) -> Any:
        """Its value."""
        is_entry = isinstance(self.owner, MutableMapping)
        return self.owner[self.key] if is_entry else getattr(self.owner, self.key)

    def set(self, value: Any) -> None:
        """Give it a copy of `value`, so that no two environments share one list or array."""
        if isinstance(self.owner, MutableMapping):
            self.owner[self.key] = copy.deepcopy(value)
            return
        try:
            setattr(self.owner, self.key, copy.deepcopy(value))
        except AttributeError as error:
            raise InputError(f"The environment's {self.key!r} cannot be set: {error}.") from error


class UnknownAttributeError(InputError):
    """No layer of the environment has an attribute of this name."""


def answer(env: Any, request: Request) -> Any:
    """Carry a request out on one environment, or on a vector that is one object."""
    verb, name, args, kwargs = request
    try:
        attribute = Attribute(env, name)
    except UnknownAttributeError:
        if verb in ("has", "restore"):  # a resumed run may have another environment
            return False
        raise
    if verb == "get":
        return attribute.get()
    if verb == "call":
        if not callable(method := attribute.get()):
            raise InputError(f"The environment's {name!r} is no method. Use get_attr.")
        return method(*args, **(kwargs or {}))
    if verb == "map":
        return list(map(attribute.get(), *args))
    if verb == "set" or (verb == "restore" and may_restore(attribute.owner, attribute.key, *args)):
        attribute.set(*args)
    return True


def may_restore(layer: Any, name: str, saved: Any) -> bool:
    """A checkpoint must not choose where files are written, so Gymnasium's wrappers take no text.

    That holds for the attributes that a subclass adds, too. A path object is never replaced.
    """
    current = layer[name] if isinstance(layer, MutableMapping) else getattr(layer, name)
    if isinstance(layer, gym.wrappers.RecordVideo) and name in ("recording", "recorded_frames"):
        return False  # a clip cannot go on without its name
    if any(base.__module__.startswith("gymnasium.wrappers") for base in type(layer).__mro__):
        return is_numeric(saved) and not isinstance(current, str | os.PathLike)
    return not isinstance(current, os.PathLike)


def is_numeric(value: Any) -> bool:
    """Whether a value holds nothing but numbers."""
    if isinstance(value, list | tuple | deque | dict):
        return all(map(is_numeric, value.values() if isinstance(value, dict) else value))
    return value is None or np.asarray(value).dtype.kind in "biuf"


def _has(owner: Any, key: str) -> bool:
    """A name may come from a checkpoint, so it never leads into Python's own objects."""
    if key.startswith("__") or isinstance(owner, ModuleType | type):
        return False
    return key in owner if isinstance(owner, MutableMapping) else hasattr(owner, key)
