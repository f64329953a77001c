"""Copies of the user's values, so that no two environments or episodes share one."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any


def generators_in(value: Any, shared: Sequence[Any] = ()) -> list[Any]:
    """The random generators that a deep copy of `value` would reach, as far as it can be made."""
    memo: dict[int, Any] = {id(one): one for one in shared}
    with contextlib.suppress(Exception):
        copy.deepcopy(value, memo)
    originals = memo.get(id(memo), ())  # where `deepcopy` keeps them alive
    return [
        one for one in originals if type(one).__name__ in ("Generator", "RandomState", "Random")
    ]


def own_copy(value: Any, shared: Sequence[Any] = ()) -> Any:
    """A deep copy, but for `shared` and for what cannot have one, such as a connection."""
    try:
        return copy.deepcopy(value, {id(one): one for one in shared})
    except Exception:
        shared = (*shared, value)
    if type(value) is dict:
        return {key: own_copy(item, shared) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(own_copy(item, shared) for item in value)
    return value
