"""A setting's type and bounds stand in its signature. Pydantic holds values to them."""

import difflib
import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar

from annotated_types import Interval

from lightning_rl.errors import InputError


class Bounds(Interval):
    """The range of a number, which reads well in `--help` and in messages."""

    def __repr__(self) -> str:
        if self.gt is not None:
            return f"above {self.gt}" + ("" if self.le is None else f" and at most {self.le}")
        if self.ge is None:
            return "finite"
        return f"at least {self.ge}" if self.le is None else f"from {self.ge} to {self.le}"


Count = Annotated[int, Bounds(ge=1)]
Whole = Annotated[int, Bounds(ge=0)]
CountOrAll = Annotated[int, Bounds(ge=-1)]
Several = Annotated[int, Bounds(ge=2)]
Number = Annotated[float, Bounds()]
Positive = Annotated[float, Bounds(gt=0)]
NonNegative = Annotated[float, Bounds(ge=0)]
Fraction = Annotated[float, Bounds(ge=0, le=1)]
PositiveFraction = Annotated[float, Bounds(gt=0, le=1)]
Mode = Literal["max", "min"]

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record", bound=tuple[Any, ...])

_KINDS = {bool: "true or false", int: "a whole number", float: "a finite number", list: "a list"}
_OUT_OF_BOUNDS = ("greater_than", "greater_than_equal", "less_than_equal")


def validated(prefix: str = "") -> Callable[[Function], Function]:
    """Check each argument whose type `is_checked`. Messages put `prefix` before its name."""

    def decorate(function: Function) -> Function:
        hints = {k: hint for k, hint in function.__annotations__.items() if is_checked(hint)}
        positions = list(inspect.signature(function).parameters)

        def valid(name: str, value: Any) -> Any:
            return checked(prefix + name, value, hints[name]) if name in hints else value

        @functools.wraps(function)
        def checking(*args: Any, **kwargs: Any) -> Any:
            given = [*map(valid, positions, args), *args[len(positions) :]]
            return function(*given, **{name: valid(name, x) for name, x in kwargs.items()})

        return typing.cast(Function, checking)

    return decorate


def is_checked(hint: Any) -> bool:
    """Whether a type is made of flags, choices and the bounded numbers of this file."""
    return all(
        kind in (bool, NoneType) or typing.get_origin(kind) in (Annotated, Literal)
        for kind in members(hint)
    )


def members(hint: Any) -> list[Any]:
    """The types in a union."""
    if typing.get_origin(hint) in (typing.Union, UnionType):
        return [kind for member in typing.get_args(hint) for kind in members(member)]
    return [Any if hint is object else hint]


def checked(name: str, value: Any, hint: Any) -> Any:
    """The value in its plain form: `1e6` is a count, and a choice has any letter case."""
    from pydantic import ValidationError  # which `--help` and workers need not wait for

    literals = [kind for kind in members(hint) if typing.get_origin(kind) is Literal]
    choices = {str(word).lower(): word for kind in literals for word in typing.get_args(kind)}
    plain = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(plain, str):
        plain = choices.get(plain.lower(), plain)
    elif isinstance(plain, float) and plain.is_integer() and abs(plain) < 2**63:
        plain = int(plain)
    try:
        return _adapter(hint).validate_python(plain)
    except ValidationError as error:
        is_beyond = any(found["type"] in _OUT_OF_BOUNDS for found in error.errors())
    if is_beyond:
        bounds = next(kind.__metadata__[0] for kind in members(hint) if _bare(kind) is not kind)
        raise InputError(f"{name}: must be {bounds}, got {value!r}.")
    words = list(choices.values())
    kinds = [_KINDS[kind] for kind in map(_bare, members(hint)) if kind in _KINDS]
    kinds += ["one of " * (len(words) > 1) + ", ".join(words)] if words else []
    advice = comma_advice(value) or suggestion(value, words)
    raise InputError(f"{name}: expected {' or '.join(kinds)}, got {value!r}.{advice}")


def choice(name: str, value: Any, words: Iterable[str]) -> str:
    """One of `words`, where those are known only at run time."""
    return checked(name, value, Literal[tuple(words)])


def record_from(name: str, value: Any, record: type[Record]) -> Record:
    """A mapping of options as the `NamedTuple` that declares them. True takes its defaults."""
    hints, defaults = record.__annotations__, vars(record)["_field_defaults"]
    given = completed(name, {} if value is True else value, dict.fromkeys(hints) | defaults)
    return record(
        **{
            key: checked(f"{name}.{key}", item, hints[key]) if is_checked(hints[key]) else item
            for key, item in given.items()
        }
    )


def completed(name: str, value: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A mapping with no key outside `defaults`, completed from them."""
    if not isinstance(value, Mapping):
        raise InputError(f"{name}: expected a mapping of {', '.join(defaults)}, got {value!r}.")
    for key in value:
        if key not in defaults:
            advice = suggestion(key, defaults) or f" The keys are {', '.join(defaults)}."
            if str(key).isdigit() and value[key] is None:  # YAML reads {a: 0,5} as two keys
                advice = comma_advice("0,5")
            raise InputError(f"{name}.{key}: unknown setting.{advice}")
    return {**defaults, **value}


def suggestion(word: object, names: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `word`, or nothing."""
    by_lower = {name.lower(): name for name in names}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=0.55)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def comma_advice(value: object) -> str:
    """A sentence on how to write a number, if `value` is one written with commas."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(,\d+)+([eE][-+]?\d+)?", value.strip()):
        return " A comma is ambiguous: write decimals as 0.5 and thousands as 1_000."
    return ""


@functools.cache
def _adapter(hint: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))


def _bare(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind
