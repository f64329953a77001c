"""Reading the numbers that an environment returns, whatever their type."""

import sys
from typing import Any

import numpy as np

from lightning_rl.errors import InputError

_SCALARS = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})
"""The usual types of a single number, which need no closer look."""


class MisfitError(InputError):
    """A value that does not fit its space.

    Attributes:
        value: The value, as short text.
        place: Where it was, such as "the reward".
        reason: What is wrong with it.
        env: The index of the environment that returned it, where that is known.
    """

    def __init__(self, value: Any, place: str, reason: str, env: int | None = None) -> None:
        text = " ".join(str(value).split())
        self.value = text if len(text) <= 80 else f"{text[:76]} ..."
        self.place, self.reason, self.env = place, reason, env

    def __str__(self) -> str:
        return f"{self.place} holds {self.value}: {self.reason}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.value, self.place, self.reason, self.env)


def numbers(value: Any, place: str) -> np.ndarray:
    """A number, a list, an array or a tensor, as an array of booleans, integers or floats."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype.kind == "O" and value is not None:
            array = array.astype(np.float64)
        if array.dtype.kind in "biuf":
            return array
    except (TypeError, ValueError):
        pass
    raise MisfitError(repr(value), place, "it must be a number or an array of numbers")


def one_number(value: Any, name: str) -> Any:
    """A reward or a flag as a scalar."""
    if type(value) in _SCALARS:
        return value
    array = numbers(value, f"the {name}")
    if array.size != 1:
        raise MisfitError(value, f"the {name}", f"step() must return a single {name} value")
    return array.item()


def info_number(value: Any, key: str) -> float:
    """The mean of one value of `info`. It is NaN for None, which says that there is no value."""
    if type(value) in _SCALARS:
        return float(value)
    if value is None:
        return np.nan
    try:
        array = numbers(value, key)
    except MisfitError:
        raise MisfitError(repr(value), "info", f"info[{key!r}] must be a number") from None
    return float(array.mean()) if array.size else np.nan


def success_in(info: Any) -> float:
    """Whether an episode succeeded, or NaN. A `success` that is no number means something else."""
    if info.get("is_success") is not None:
        return info_number(info["is_success"], "is_success")
    try:
        return info_number(info.get("success"), "success")
    except MisfitError:
        return np.nan


def refuse_entries(
    array: np.ndarray, wrong: np.ndarray, place: str, reason: str, batched: bool
) -> None:
    """Refuse the first entry of `array` that is `wrong`. A batch has one row for each env."""
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise MisfitError(array[index], place, reason, index[0] if batched else None)


def is_tensor(value: Any) -> bool:
    """Whether `value` is torch's. A worker never imports torch for the sake of asking."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def namespace(array: Any) -> Any:
    """NumPy or torch, for the functions that both have, such as `where` and `concatenate`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]
