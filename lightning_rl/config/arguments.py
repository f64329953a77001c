"""Remembering how an object was constructed, so that its settings can be saved."""

import contextlib
import dataclasses
import functools
import inspect
import typing
from enum import Enum, EnumType
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import docstring_parser
from jsonargparse import ArgumentParser

from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.config.plain_values import plain
from lightning_rl.config.unknown_names import refuse_unknown
from lightning_rl.validation import is_checked, members


def default_arguments(cls: Any) -> dict[str, Any]:
    """Every argument of a class with its default, following `**kwargs` into its bases."""
    return dict(_parsed_defaults(cls))


@functools.cache
def _parsed_defaults(cls: Any) -> dict[str, Any]:
    parser = ArgumentParser(exit_on_error=False)
    names = parser.add_class_arguments(cls, fail_untyped=False, as_group=False)
    defaults = parser.get_defaults(skip_validation=True).as_dict()
    return {name: defaults.get(name) for name in dict.fromkeys(n.split(".")[0] for n in names)}


class Declared(NamedTuple):
    """A constructor's argument. `is_own` says that this package declares it.

    Attributes:
        checked_as: The type with its bounds, if the constructor holds a value to that itself.
    """

    hint: Any = Any
    default: Any = None
    is_own: bool = False
    checked_as: Any = None


@functools.cache
def declared(cls: Any, name: str) -> Declared:
    """An argument as the class, or the first base that takes it, declares it."""
    for base in cls.__mro__:
        init = inspect.unwrap(vars(base).get("__init__", len))
        if inspect.isfunction(init) and (found := inspect.signature(init).parameters.get(name)):
            alone = SimpleNamespace(__annotations__={name: init.__annotations__.get(name, Any)})
            with contextlib.suppress(NameError, AttributeError):  # a name only type checkers know
                hint = typing.get_type_hints(alone, init.__globals__)[name]
                is_own, whole = base.__module__.startswith("lightning_rl."), found.annotation
                bounded = whole if is_own and is_checked(whole) else None
                return Declared(hint, found.default, is_own, bounded)
            break
    return Declared()


@functools.cache
def meanings(cls: Any) -> dict[str, str]:
    """What each setting means, from the first docstring that says, in the class or its bases."""
    return {
        one.arg_name: " ".join((one.description or "").split())
        for base in reversed(cls.__mro__)
        if not base.__module__.startswith(("lightning.", "torch."))
        for one in docstring_parser.parse(vars(base).get("__doc__") or "").params
        if one.args[0] == "param"
    }


def takes_record(cls: Any, name: str) -> bool:
    """Whether an argument is declared as an enum or a dataclass, whose type can rebuild it."""
    kinds = members(declared(cls, name).hint)
    return any(isinstance(kind, EnumType) or dataclasses.is_dataclass(kind) for kind in kinds)


def fields_of(record: Any) -> dict[str, Any]:
    """The arguments that make a dataclass's instance."""
    return {one.name: getattr(record, one.name) for one in dataclasses.fields(record) if one.init}


def _as_data(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _as_data(item) for name, item in fields_of(value).items()}
    return value.name if isinstance(value, Enum) else value


class RemembersArguments:
    """A subclass needs no call of its own to have its arguments saved."""

    _given: dict[str, Any]
    _taken: dict[str, Any]
    """Values from a run or a policy, in place of those that were left to default."""
    _resolved: dict[str, Any]
    """Values to save in place of defaults that depend on other arguments."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        positional = list(inspect.signature(cls.__init__).parameters)[1:]
        vars(self)["_given"] = {**dict(zip(positional, args, strict=False)), **kwargs}
        vars(self).update(_taken={}, _resolved={})
        return self

    def _refuse_unknown(self, group: str, unknown: dict[str, Any]) -> None:
        """Called with the keyword arguments that no constructor has taken."""
        if unknown:
            known = default_arguments(type(self)).keys() - unknown
            refuse_unknown(group, unknown, known, type(self).__name__ if group == "model" else None)

    def unset(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Those of another object's saved arguments that this one was left to default."""
        known = default_arguments(type(self)).keys() - self._given.keys()
        return {k: v for k, v in saved.items() if k in known and not PLACEHOLDER.search(str(v))}

    def rebuild_with(self, arguments: dict[str, Any]) -> None:
        """Run the constructor again, with these arguments besides those that it has."""
        taken = {**self._taken, **arguments}
        type(self).__init__(self, **{**self._given, **taken})
        vars(self)["_taken"] = taken

    def default_to(self, arguments: dict[str, Any]) -> None:
        """Take these arguments for good, where it was given none."""
        vars(self)["_given"] = {**arguments, **self._given}
        self.rebuild_with({})

    def give_back(self) -> None:
        """Undo every `rebuild_with`."""
        if self._taken:
            vars(self)["_taken"] = {}
            self.rebuild_with({})

    def arguments(self) -> dict[str, Any]:
        """All constructor arguments, defaults included, as plain data."""
        cls = type(self)
        found = {**default_arguments(cls), **self._given, **self._taken}
        found |= {name: value for name, value in self._resolved.items() if name in found}
        return {k: plain(_as_data(v) if takes_record(cls, k) else v) for k, v in found.items()}
