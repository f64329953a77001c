"""From settings to objects: each value takes the type that its constructor declares."""

import contextlib
import dataclasses
import functools
import inspect
import typing
from collections import abc
from enum import Enum
from types import NoneType
from typing import Any

from jsonargparse.typing import get_registered_type

from lightning_rl.config.arguments import (
    declared,
    default_arguments,
    fields_of,
    takes_record,
)
from lightning_rl.config.config_file import parse_yaml
from lightning_rl.config.imports import component, resolve
from lightning_rl.config.trust import STOCK, chose_folder
from lightning_rl.errors import InputError, summary
from lightning_rl.validation import comma_advice, completed, members

_PLAIN = {NoneType: "null", bool: "true or false", int: "a whole number", float: "a number"}
_PLAIN |= {str: "text in quotes"}
_VERBATIM = (
    "data.env",
    "data.eval_env",
    "data.dataset",
    "data.log_info",
    "trainer.default_root_dir",
    *STOCK,
)


class _MisfitError(Exception):
    """A value is not of the type that was tried."""


class Builder:
    """Builds objects from settings that have been read and merged.

    Attributes:
        confined: The parts whose folder an untrusted checkpoint chose.
    """

    def __init__(self) -> None:
        self.confined: list[Any] = []

    def build(
        self, key: str, cls: Any, arguments: abc.Mapping[str, Any], make: Any = None, **extra: Any
    ) -> Any:
        """Call `cls`, or `make` in its place. `key` is the setting that holds the arguments."""
        values, misfit = {}, None
        for name, value in arguments.items():
            hint, default, is_own, checked_as = declared(cls, name)
            setting = f"{key}.{name}"
            values[name] = value = _unquoted(setting, value) if is_own else value
            if value is None and not is_own:  # `k: int = None` is common, and a run saves it
                continue
            if checked_as is not None:
                continue
            if dataclasses.is_dataclass(default) and isinstance(value, dict):
                value = (
                    value
                    if "class_path" in value
                    else {**fields_of(default), **value.get("init_args", value)}
                )
            try:
                values[name] = self._typed(setting, value, hint)
            except _MisfitError:
                misfit = misfit or InputError(
                    f"{setting}: expected {_described(hint)}, got {value!r}." + comma_advice(value)
                )
        try:
            # A constructor's own check explains a wrong value better than its type does.
            built = (make or cls)(**values, **extra)
        except InputError:
            raise
        except Exception as error:
            raise misfit or InputError(f"{key}: {cls.__name__}: {summary(error)}") from error
        if misfit:
            raise misfit
        return built

    def _typed(self, key: str, value: Any, hint: Any) -> Any:
        kinds = members(hint)
        if Any in kinds or type(value) in kinds:
            return value
        if isinstance(value, str) and not any(map(_reads_text, kinds)):
            value = _read(key, value)
        for kind in kinds:
            with contextlib.suppress(_MisfitError):
                return self._as(key, value, kind)
        raise _MisfitError

    def _as(self, key: str, value: Any, kind: Any) -> Any:
        origin, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
        if origin in _PLAIN or value is None:
            return _plain(value, origin)
        if origin is typing.Literal:
            return _required(value in inner, value)
        if registered := get_registered_type(origin):  # paths, durations and the like
            with contextlib.suppress(ValueError, TypeError):
                return registered.deserializer(value)
            raise _MisfitError
        if origin in (type, abc.Callable):
            found, arguments = component(key, _required(not isinstance(value, list), value))
            results = tuple(filter(inspect.isclass, members(inner[-1]))) if inner else ()
            if origin is type or not inspect.isclass(found) or _is_a(found, results, issubclass):
                return functools.partial(found, **arguments) if arguments else found
            return self._part(key, value, object)  # its instances are what is called
        if not inspect.isclass(origin):
            return value
        if issubclass(origin, Enum):
            return _required(str(value) in origin.__members__, origin.__members__.get(str(value)))
        if hasattr(origin, "_fields") and isinstance(value, list):  # a NamedTuple
            return origin(*_required(len(value) == len(origin._fields), value))
        if origin.__module__ not in ("builtins", "collections", "collections.abc"):
            return value if _is_a(value, origin) else self._part(key, value, origin)
        if issubclass(origin, abc.Mapping):
            items = _required(isinstance(value, abc.Mapping), value).items()
            keys, values = inner if len(inner) == 2 else (Any, Any)
            keys = Any if keys is str else keys  # JSON and flags can only write text there
            return {
                self._typed(key, k, keys): self._typed(f"{key}.{k}", v, values) for k, v in items
            }
        _required(isinstance(value, list | tuple) and issubclass(origin, abc.Iterable), value)
        fixed = origin is tuple and inner and inner[-1] is not ...
        hints = inner if fixed else (inner[:1] or (Any,)) * len(value)
        _required(len(hints) == len(value), value)
        found = [self._typed(key, *pair) for pair in zip(value, hints, strict=True)]
        container: Any = list if inspect.isabstract(origin) else origin
        return container(found)

    def _part(self, key: str, value: Any, base: type) -> Any:
        """An object from its class's name or `{class_path, init_args}`, or from its arguments."""
        spec = {"class_path": value} if isinstance(value, str) else value
        _required(isinstance(spec, dict), spec)
        if "class_path" not in spec and key not in STOCK:
            spec = {"class_path": base, "init_args": spec.get("init_args", spec)}
        fields = completed(key, spec, dict.fromkeys(("class_path", "init_args", "dict_kwargs")))
        cls = fields["class_path"]
        if not inspect.isclass(cls):
            cls = resolve(key, str(cls), base.__module__.rpartition(".")[0])
        if not inspect.isclass(cls) and base is not object and _is_a(cls, base):
            return cls  # a constant, such as torch.float32
        _required(inspect.isclass(cls) and _is_a(cls, base, issubclass), cls)
        given, extra = fields["init_args"] or {}, fields["dict_kwargs"] or {}
        completed(f"{key}.init_args", given, default_arguments(cls))
        arguments = {**given, **_required(isinstance(extra, dict), extra)}
        for name, parameter in inspect.signature(cls).parameters.items():
            named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if named and parameter.default is parameter.empty and name not in arguments:
                raise InputError(f"{key}: {cls.__name__} needs `{name}` in its init_args.")
        confined = key.startswith("trainer.") and chose_folder(key, arguments)
        part = self.build(key, cls, arguments)
        self.confined += [part] * confined
        return part


def revived(cls: Any, arguments: abc.Mapping[str, Any]) -> dict[str, Any]:
    """A model's saved arguments, with the enums and dataclasses that it declares as objects."""
    records = {k: v for k, v in arguments.items() if takes_record(cls, k)}
    return {**arguments, **Builder().build("model", cls, records, dict)}


def _unquoted(key: str, value: Any) -> Any:
    """The package's own settings hold numbers and keywords, so quotes around one mean nothing."""
    if key in _VERBATIM:
        return value
    value = _read(key, value) if isinstance(value, str) else value
    if isinstance(value, dict) and not key.endswith("env_kwargs"):
        return {k: _read(key, v) if isinstance(v, str) else v for k, v in value.items()}
    return value


def _read(key: str, text: str) -> Any:
    """What was meant by text in a place that takes none. Text that means nothing else stays."""
    with contextlib.suppress(InputError):
        return parse_yaml(text, key)
    return text


def _reads_text(kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    return origin not in (*_PLAIN, list, tuple, set, dict, abc.Sequence, abc.Mapping)


def _plain(value: Any, kind: Any) -> Any:
    # 1000000.0 is a count. 1.0 is left alone, since Lightning means a share of an epoch by it.
    whole = kind is int and type(value) is float and value.is_integer() and value > 1
    if whole or (kind is float and type(value) is int):
        return kind(value)
    return _required(type(value) is kind, value)


def _is_a(value: Any, base: Any, test: Any = isinstance) -> bool:
    """A protocol or a TypedDict cannot be tested against, so it takes any class or any mapping."""
    try:
        return bool(test(value, base))
    except TypeError:
        return test is issubclass or typing.is_typeddict(base)


def _required(fits: bool, value: Any) -> Any:
    if not fits:
        raise _MisfitError
    return value


def _described(hint: Any) -> str:
    names: list[str] = []
    for kind in members(hint):
        origin: Any = typing.get_origin(kind) or kind
        if origin is typing.Literal or (inspect.isclass(origin) and issubclass(origin, Enum)):
            names += map(str, typing.get_args(kind) or kind.__members__)
        else:
            name = _PLAIN.get(origin) or f"a {getattr(origin, '__name__', origin)}"
            names.append(
                f"{name} (each {_described(kind.__args__[0])})"
                if origin is list and kind is not list
                else name
            )
    return " or ".join(dict.fromkeys(names))
