"""A dataset in one `.npz` file, with a row for each step."""

import contextlib
import functools
import math
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lightning_rl.datasets.source import DatasetSource, Rows
from lightning_rl.envs.masks import MASK_KEY
from lightning_rl.envs.spaces import MASK, SINGLE, Leaves
from lightning_rl.errors import InputError, first_line
from lightning_rl.limits import Need, require_memory

_OPTIONAL = ("rewards", "terminations", "truncations", "next_observations")
_D4RL_NAMES = {"terminals": "terminations", "timeouts": "truncations"}
_MASKS = {"action_masks": "observations", "next_action_masks": "next_observations"}
_BYTES_AT_ONCE = 2**24


class NpzSource(DatasetSource):
    """A part of a Dict or Tuple is a column of its own, such as `observations.camera`."""

    declares_spaces = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._members: dict[str, dict[str, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        with self._reading(), zipfile.ZipFile(path) as archive:
            found = [name.removesuffix(".npy") for name in archive.namelist()]
            for member in found:
                column, _, leaf = member.replace("/", ".").partition(".")
                column = _D4RL_NAMES.get(column, column)
                if column in _MASKS:
                    column, leaf = _MASKS[column], MASK
                if column in ("observations", "actions", *_OPTIONAL):
                    self._members.setdefault(column, {})[leaf or SINGLE] = member
                    self._read_header(archive, member)
        for column in ("observations", "actions"):
            if not self._members.get(column, {}).keys() - {MASK}:
                raise self.refusal(f"has no `{column}`. It holds {', '.join(found) or 'nothing'}.")
        self.missing = tuple(column for column in _OPTIONAL if column not in self._members)
        self._check_columns()
        what = f"reading the {self.steps:,} steps of {path}"
        require_memory([Need("data.dataset", what, self.reading_bytes, advice="Use fewer steps.")])

    def shapes(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        return self._leaf_shapes("observations"), self._leaf_shapes("actions")

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        observed = {n: x for n, x in self._columns["observations"].items() if n != MASK}
        actions = nested_space(
            {name: inferred_action_space(x) for name, x in self._columns["actions"].items()}
        )
        masks = self._columns["observations"].get(MASK, observed.get(MASK_KEY))
        if masks is not None and isinstance(actions, spaces.Discrete):  # some may never be taken
            actions = spaces.Discrete(masks[0].size, start=actions.start)
        return nested_space({name: _observation_space(x) for name, x in observed.items()}), actions

    def keep(self, names: Collection[str]) -> None:
        for column in self._members.keys() & _MASKS.values():
            members = self._members[column].items()
            self._members[column] = {n: x for n, x in members if n in (*names, SINGLE, MASK)}
        vars(self).pop("_columns", None)

    def has_masks(self) -> bool:
        return MASK in self._members["observations"]

    def rows(self, needs_ends: bool) -> Iterator[Rows]:
        columns = self._columns
        del self._columns  # so that the arrays are freed once they have been read
        obs, following = columns["observations"], columns.get("next_observations", {})
        reward, *flags = (
            columns.get(name, {SINGLE: np.zeros(self.steps)})[SINGLE].reshape(-1)
            for name in _OPTIONAL[:3]
        )
        done = (flags[0] != 0) | (flags[1] != 0)
        if needs_ends and not done.any():
            raise self.no_ends()
        episode = done.cumsum() - done
        place = np.stack([episode, np.arange(self.steps) - episode.searchsorted(episode)], 1)
        for name, values in zip(_OPTIONAL[1:3], flags, strict=True):
            for row in np.flatnonzero((values != 0) & (values != 1))[:1]:
                raise self.refusal(
                    f"episode {place[row, 0]}, step {place[row, 1]}: `{name}` holds {values[row]}, "
                    "which is neither true nor false."
                )
        done[-1] = True
        size = max(1, _BYTES_AT_ONCE * self.steps // max(1, self.reading_bytes))
        for first in range(0, self.steps, size):
            own = slice(first, first + size)
            later = np.arange(first + 1, min(first + size, self.steps) + 1).clip(max=self.steps - 1)
            next_obs = {n: following[n][own] if n in following else obs[n][later] for n in obs}
            cut = done[own].copy()
            for name, x in next_obs.items():  # a row that does not continue the one before it
                cut |= (x.astype(obs[name].dtype) != obs[name][later]).reshape(len(x), -1).any(1)
            seen, taken = ({n: x[own] for n, x in one.items()} for one in (obs, columns["actions"]))
            yield Rows(seen, taken, reward[own], next_obs, flags[0][own] != 0, cut, place[own])

    @functools.cached_property
    def _columns(self) -> dict[str, Leaves]:
        with self._reading(), np.load(self.path) as archive:
            return {
                column: {leaf: archive[member] for leaf, member in members.items()}
                for column, members in self._members.items()
            }

    def _leaf_shapes(self, column: str) -> dict[str, tuple[int, ...]]:
        members = self._members[column].items()
        return {leaf: self._shapes[member][1:] for leaf, member in members if leaf != MASK}

    def _read_header(self, archive: zipfile.ZipFile, member: str) -> None:
        with archive.open(f"{member}.npy") as file:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            formats = (np.lib.format.read_array_header_2_0, np.lib.format.read_array_header_1_0)
            shape, _, dtype = formats[is_first](file)
        if dtype.kind not in "biuf" or not shape or 0 in shape[1:]:
            raise self.refusal(
                f"`{member}` must be an array of numbers with a row for each step, but it has the "
                f"type {dtype} and the shape {shape}. Join the episodes with np.concatenate, and "
                f"save each part of a dict as a column of its own, such as `{member}.position`."
            )
        self._shapes[member] = shape
        self.reading_bytes += math.prod(shape) * dtype.itemsize

    def _check_columns(self) -> None:
        first = next(iter(self._members["observations"].values()))
        self.steps = self._shapes[first][0]
        for member, shape in self._shapes.items():
            if shape[0] != self.steps:
                raise self.refusal(
                    f"the columns differ in length: `{first}` has {self.steps:,} rows and "
                    f"`{member}` has {shape[0]:,}. Each needs one row for each step."
                )
        for column in self._members.keys() & _OPTIONAL[:3]:
            shapes = self._leaf_shapes(column)
            if {leaf: math.prod(shape) for leaf, shape in shapes.items()} != {SINGLE: 1}:
                raise self.refusal(f"`{column}` must hold one number for each step.")
        if "next_observations" in self._members:
            before, after = map(self._leaf_shapes, ("observations", "next_observations"))
            if before != after:
                raise self.refusal(
                    f"a row of `observations` has the shapes {before}, but one of "
                    f"`next_observations` has {after}."
                )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise self.refusal(
                f"is cut short, damaged or no .npz file ({first_line(error)}). Copy it again."
            ) from error


def nested_space(leaves: dict[str, Space[Any]]) -> Space[Any]:
    """Undo the dots in the names. Parts that are numbered from 0 make a Tuple."""
    if list(leaves) == [SINGLE]:
        return leaves[SINGLE]
    groups: dict[str, dict[str, Space[Any]]] = {}
    for name, leaf in leaves.items():
        key, _, rest = name.partition(".")
        groups.setdefault(key, {})[rest or SINGLE] = leaf
    parts = {key: nested_space(group) for key, group in groups.items()}
    numbers = [str(index) for index in range(len(parts))]
    return (
        spaces.Tuple(map(parts.__getitem__, numbers))
        if {*numbers} == {*parts}
        else spaces.Dict(parts)
    )


def _observation_space(values: np.ndarray) -> Space[Any]:
    if values.dtype == np.uint8:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,))


def inferred_action_space(values: np.ndarray) -> Space[Any]:
    """Integers are choices. Other numbers get round bounds that hold them all."""
    if values.dtype.kind != "f":
        start, highest = np.minimum(values.min(0), 0).astype(int), values.max(0).astype(int)
        if start.size == 1:
            return spaces.Discrete((highest - start + 1).item(), start=start.item())
        return spaces.MultiDiscrete(highest - start + 1, start=start)
    finite = np.nan_to_num(values, posinf=0, neginf=0).reshape(-1, *(values.shape[1:] or (1,)))
    low, high = finite.min(0).astype(float), finite.max(0).astype(float)
    largest = np.maximum(-low, high)
    # Actions of both signs, and those that never change, are taken to lie around 0.
    centered = ((low < 0) & (high > 0)) | (low == high)
    largest = np.where(largest > 0, largest, 1)
    unit = 10 ** np.floor(np.log10(np.where(centered, largest, high - low)))
    low, high = np.where(centered, -largest * (low < 0), low), np.where(centered, largest, high)
    low, high = np.floor(low / unit + 1e-6) * unit, np.ceil(high / unit - 1e-6) * unit
    return spaces.Box(low.astype(np.float32) + 0, high.astype(np.float32) + 0)  # never -0
