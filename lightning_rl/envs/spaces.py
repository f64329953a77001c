"""Gymnasium spaces as plain data, and nested observations as flat dictionaries of arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.errors import InputError

Leaves = dict[str, np.ndarray]
"""An observation, or a batch of them, with one array for each leaf of its space."""

SINGLE = "obs"
"""The leaf of an observation that is not nested."""

MASK = "<action mask>"
"""The leaf that carries the legal actions, so that they travel wherever the observation does."""

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Layout:
    """The leaves of an observation space. Nested keys are joined with dots."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.nested = not isinstance(space, ARRAY_SPACES)
        self.spaces: dict[str, Any] = {}
        self._leaves: list[tuple[str, tuple[Any, ...], np.dtype[Any]]] = []
        for path, leaf in _walk(space, ()):
            name = ".".join(map(str, path)) if path else SINGLE
            if name in self.spaces:
                raise InputError(f"data.env: two parts of the observation are both named {name}.")
            self.spaces[name] = leaf
            self._leaves.append((name, path, storage_dtype(leaf)))
        if not self.spaces:
            raise InputError("data.env: the observation space is empty.")

    def split(self, observation: Any) -> Leaves:
        """Copy one observation or a batch into leaves."""
        leaves = {}
        for name, path, dtype in self._leaves:
            value = observation
            for key in path:
                value = value[key]
            leaves[name] = np.array(value, dtype, order="C")
        return leaves


def storage_dtype(leaf: spaces.Space[Any]) -> np.dtype[Any]:
    """Floats are held as float32 and categories as int64. The rest keep their type."""
    dtype = np.dtype(leaf.dtype)
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) or dtype.str[1:] in ("u2", "u4"):
        return np.dtype(np.int64)  # torch has few operations for wide unsigned integers
    return np.dtype(np.float32) if dtype.kind == "f" or dtype == np.uint64 else dtype


def is_image(leaf: spaces.Space[Any]) -> bool:
    """Bytes from 0 to 255 with three or four axes, or two long ones."""
    if not isinstance(leaf, spaces.Box) or leaf.dtype != np.uint8:
        return False
    shaped = len(leaf.shape) in (3, 4) or (len(leaf.shape) == 2 and min(leaf.shape) >= 36)
    return shaped and bool((leaf.low == 0).all() and (leaf.high == 255).all())


def action_choices(space: spaces.Space[Any]) -> list[int]:
    """How many values each part of a discrete action has. A continuous action has no parts."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.flat]
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return []


def describe(space: spaces.Space[Any]) -> dict[str, Any]:
    """A space in the types of JSON."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "spaces": {key: describe(part) for key, part in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Box):
        bounds = {"low": _compact(space.low), "high": _compact(space.high)}
        return {"kind": "Box", "shape": list(space.shape), "dtype": dtype, **bounds}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"kind": "MultiDiscrete", "dtype": dtype, **sizes}
    assert isinstance(space, spaces.MultiBinary)
    return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}


def rebuild(description: dict[str, Any]) -> spaces.Space[Any]:
    """Undo `describe`."""
    fields = dict(description)
    match fields.pop("kind"):
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in fields["spaces"].items()])
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in fields["spaces"]])
        case "Box":
            low, high = (
                np.full(fields["shape"], fields[end], fields["dtype"]) for end in ("low", "high")
            )
            return spaces.Box(low, high, dtype=fields["dtype"])
        case "Discrete":
            return spaces.Discrete(**fields)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(**fields)
    return spaces.MultiBinary(**fields)


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def _walk(space: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            yield from _walk(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _walk(part, (*path, index))
    elif isinstance(space, ARRAY_SPACES):
        yield path, space
    else:
        where = f" at {'.'.join(map(str, path))!r}" if path else ""
        raise InputError(
            f"data.env: the observation space has a {type(space).__name__}{where}, which is not "
            "supported. Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, or drop that "
            "part with a wrapper such as gymnasium.wrappers.FilterObservation."
        )
