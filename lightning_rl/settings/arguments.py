"""Remembering how an object was constructed, so that its settings can be saved."""

import functools
import inspect
from typing import Any, Self

from jsonargparse import ArgumentParser

from lightning_rl.settings.names import refuse_unknown
from lightning_rl.settings.values import plain


def default_arguments(cls: Any) -> dict[str, Any]:
    """Every argument of a class with its default, following `**kwargs` into its bases."""
    return dict(_parsed_defaults(cls))


@functools.cache
def _parsed_defaults(cls: Any) -> dict[str, Any]:
    parser = ArgumentParser(exit_on_error=False)
    names = parser.add_class_arguments(cls, fail_untyped=False, as_group=False)
    defaults = parser.get_defaults(skip_validation=True).as_dict()
    return {name: defaults.get(name) for name in dict.fromkeys(n.split(".")[0] for n in names)}


class RemembersArguments:
    """A subclass needs no call of its own to have its arguments saved."""

    _given: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        positional = list(inspect.signature(cls.__init__).parameters)[1:]
        vars(self)["_given"] = {**dict(zip(positional, args, strict=False)), **kwargs}
        return self

    def _refuse_unknown(self, group: str, unknown: dict[str, Any]) -> None:
        """Called with the keyword arguments that no constructor has taken."""
        if unknown:
            known = default_arguments(type(self)).keys() - unknown
            refuse_unknown(group, unknown, known, type(self).__name__ if group == "model" else None)

    def arguments(self) -> dict[str, Any]:
        """All constructor arguments, defaults included, as plain data."""
        arguments: dict[str, Any] = plain({**default_arguments(type(self)), **self._given})
        return arguments
