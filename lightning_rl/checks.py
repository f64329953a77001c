"""Checks of single settings. Each returns the value in its plain form, or names what is wrong."""

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_rl.errors import InputError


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


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite number from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name}: expected a finite number, got {value!r}.{comma_advice(value)}")
    if not low <= float(value) <= high:
        span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise InputError(f"{name}: must be {span}, got {value!r}.")
    return float(value)


def positive(name: str, value: Any, high: float = math.inf) -> float:
    """A finite number above zero."""
    if number(name, value) <= 0:
        raise InputError(f"{name}: must be above 0, got {value!r}.")
    return number(name, value, 0, high)


def optional_positive(name: str, value: Any) -> float | None:
    """A finite number above zero, or None."""
    return None if value is None else positive(name, value)


def number_or_auto(name: str, value: Any, low: float = -math.inf) -> float | None:
    """A finite number, or None for `auto`."""
    if isinstance(value, str) and value.lower() != "auto":
        raise InputError(f"{name}: expected auto or a number, got {value!r}.{comma_advice(value)}")
    return None if isinstance(value, str) else number(name, value, low)


def fixed_or_learned(name: str, value: Any) -> tuple[float | None, float]:
    """A fixed number or else None, and the first value of a learned one: `auto_0.1` gives 0.1."""
    if isinstance(value, str) and value.lower().startswith("auto_"):
        try:
            return None, positive(name, float(value[5:]))
        except ValueError as error:
            raise InputError(
                f"{name}: expected a number above 0 after auto_, as in auto_0.1, got {value!r}."
            ) from error
    return number_or_auto(name, value, 0), 1.0


def count(name: str, value: Any, low: int = 1) -> int:
    """A whole number. `1e6` is one, and `1.5` is not."""
    if not number(name, value, low).is_integer():
        raise InputError(f"{name}: expected a whole number, got {value!r}.")
    return int(value)


def optional_count(name: str, value: Any, low: int = 1) -> int | None:
    """A whole number, or None."""
    return None if value is None else count(name, value, low)


def flag(name: str, value: Any) -> bool:
    """True or false."""
    if not isinstance(value, bool):
        raise InputError(f"{name}: expected true or false, got {value!r}.")
    return value


def choice(name: str, value: Any, names: Iterable[str]) -> str:
    """One of `names`, in any letter case."""
    by_lower = {option.lower(): option for option in names}
    if not isinstance(value, str) or value.lower() not in by_lower:
        known = list(by_lower.values())
        raise InputError(
            f"{name}: expected one of {', '.join(known)}, got {value!r}.{suggestion(value, known)}"
        )
    return by_lower[value.lower()]


def options(name: str, value: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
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
