"""Gymnasium spaces as plain data, and nested observations as flat dictionaries of arrays."""

import itertools
from collections.abc import Collection, Iterator
from enum import Enum
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.envs.backends.returned_values import MisfitError, numbers, refuse_entries
from lightning_rl.errors import InputError

Leaves = dict[str, Any]
"""An observation, or a batch of them, with one array for each leaf of its space.

The arrays are NumPy's, except that those of a tensor environment are tensors.
"""

SINGLE = "obs"
"""The leaf of an observation that is not nested."""

MASK = "<action mask>"
"""The leaf that carries the legal actions, so that they travel wherever the observation does."""

SEAT, STATE = "<seat>", "<state>"
"""In a game: which of its agents a policy plays, and what only a central critic sees."""

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def plain_key(key: Any) -> Any:
    """A Dict's key as a checkpoint holds it: an Enum's member goes by its value."""
    return key.value if isinstance(key, Enum) else key


def key_name(key: Any) -> str:
    """What a Dict's key is called in settings, files and messages."""
    return str(plain_key(key))


class Leaf:
    """One array of an observation space, and the checks of its values.

    A Box's bounds are not checked: the networks take a value beyond them as it is, and many
    environments overstep their own.
    """

    def __init__(self, path: tuple[Any, ...], space: Any) -> None:
        self.name = ".".join(map(key_name, path)) if path else SINGLE
        self.key = key_name(path[0]) if path else None
        """Its key at the top of the observation."""
        self.path, self.space = path, space
        self.shape: tuple[int, ...] = space.shape
        self.dtype = storage_dtype(space)
        self.place = f"the observation {self.name!r}"
        self.is_category = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self._declared = self.dtype if self.is_category else np.dtype(space.dtype)
        floats = (np.dtype(np.float32), np.dtype(np.float64)) if self._declared.kind == "f" else ()
        self._lossless = {self._declared, *floats}

    def find(self, observation: Any) -> Any:
        """This leaf's part of an observation, as it was given."""
        value = observation
        try:
            for key in self.path:
                if isinstance(value, dict) and key not in value:
                    value, key = {plain_key(k): x for k, x in value.items()}, plain_key(key)
                value = value[key]
        except (KeyError, IndexError, TypeError):
            reason = f"it has no {self.name!r}, so it does not fit observation_space"
            raise MisfitError(observation, "the observation", reason) from None
        return value

    def read(self, observation: Any) -> np.ndarray:
        """This leaf of one observation, checked for type and shape. It may be no copy."""
        value = self.find(observation) if self.path else observation
        if type(value) is np.ndarray and value.shape == self.shape:
            return value if value.dtype in self._lossless else self.cast(value)
        return self._shaped(self.cast(value), ())

    def read_batch(self, value: Any, count: int) -> np.ndarray:
        """A checked copy of this leaf's values for `count` environments."""
        return np.array(self._shaped(self.cast(value, True), (count,)), self.dtype, order="C")

    def cast(self, value: Any, batched: bool = False) -> np.ndarray:
        """`value` as an array, unless the space's type would change one of its numbers."""
        try:
            array = numbers(value, self.place)
        except MisfitError as error:
            error.reason += ", so it does not fit observation_space"
            raise
        if array.dtype in self._lossless or self._declared.kind == "f":
            return array
        with np.errstate(invalid="ignore"):
            cast = array.astype(self._declared)
        reason = f"observation_space says {self.space.dtype}, which cannot hold that value"
        refuse_entries(array, cast != array, self.place, reason, batched and array.ndim > 0)
        return cast

    def check_categories(self, values: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Refuse a value that has no place in a one-hot vector. `rows` picks those of a batch."""
        space = self.space
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        wrong = (values < space.start) | (values >= space.start + sizes)
        if np.count_nonzero(wrong):
            if rows is not None:
                wrong[~rows] = False
            reason = f"observation_space says {space}"
            refuse_entries(values, wrong, self.place, reason, values.ndim > len(self.shape))

    def _shaped(self, array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
        shape = (*batch, *self.shape)
        if array.shape == shape:
            return array
        # Leading axes of length 1 change no value: 0.5 stands for [0.5].
        own = array.shape[len(batch) :]
        if array.shape[: len(batch)] == batch and _trimmed(own) == _trimmed(self.shape):
            return array.reshape(shape)
        reason = f"it has shape {array.shape}, but observation_space says {shape}"
        raise MisfitError(array, self.place, reason)


class Layout:
    """The leaves of an observation space. Nested keys are joined with dots.

    Args:
        space: Of an observation or an action.
        only: The names of the leaves to take. The others may be of any kind.
    """

    def __init__(self, space: spaces.Space[Any], only: Collection[str] | None = None) -> None:
        self.nested = not isinstance(space, ARRAY_SPACES)
        self.leaves = [Leaf(path, part) for path, part in _walk(space, (), only)]
        self.spaces: dict[str, Any] = {}
        for leaf in self.leaves:
            if leaf.name in self.spaces:
                raise InputError(
                    f"data.env: two parts of the observation are both named {leaf.name}."
                )
            self.spaces[leaf.name] = leaf.space
        if not self.spaces:
            raise InputError("data.env: the observation space is empty.")

    def split(self, observation: Any) -> Leaves:
        """Copy one observation or a batch into leaves. Shapes are for the caller to check.

        Raises:
            MisfitError: For a missing key, a value that the space's type cannot hold, or a
                category that the space does not have.
        """
        leaves = {}
        for leaf in self.leaves:
            values = np.array(leaf.cast(leaf.find(observation)), leaf.dtype, order="C")
            if leaf.is_category and values.shape[values.ndim - len(leaf.shape) :] == leaf.shape:
                leaf.check_categories(values)
            leaves[leaf.name] = values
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
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [size for _, part in _walk(space, ()) for size in action_choices(part)]
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.flat]
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return []


def value_range(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each entry."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    low = np.broadcast_to(getattr(leaf, "start", 0), leaf.shape)
    return low, np.asarray(low + np.reshape(action_choices(leaf), leaf.shape) - 1)


def nest(space: spaces.Space[Any], leaves: Iterator[Any]) -> Any:
    """Values, in the order of a `Layout`'s leaves, in dicts and tuples like those of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, leaves) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, leaves) for part in space.spaces)
    return next(leaves)


def describe(space: spaces.Space[Any]) -> dict[str, Any]:
    """A space in the types of JSON."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "spaces": {plain_key(k): describe(x) for k, x in space.items()}}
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


def _trimmed(shape: tuple[int, ...]) -> list[int]:
    return list(itertools.dropwhile(lambda size: size == 1, shape))


def _compact(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def _walk(
    space: Any, path: tuple[Any, ...], only: Collection[str] | None = None
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _walk(part, (*path, key), only)
    elif only is not None and path and ".".join(map(key_name, path)) not in only:
        return
    elif isinstance(space, ARRAY_SPACES):
        yield path, space
    else:
        where = f" at {'.'.join(map(str, path))!r}" if path else ""
        raise InputError(
            f"data.env: the observation space has a {type(space).__name__}{where}, which is not "
            "supported. Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, or drop that "
            "part with a wrapper such as gymnasium.wrappers.FilterObservation."
        )
