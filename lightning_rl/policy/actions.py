"""From a network's actions, flat and near the origin, to the environment's own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightning_rl.envs.backends.returned_values import namespace
from lightning_rl.envs.spaces import ARRAY_SPACES, Layout, action_choices, nest
from lightning_rl.errors import InputError
from lightning_rl.transfers import Array, beside, cast, is_array, upload

_UNBOUNDED = 1e30  # some environments write infinity as the largest float32


def is_bounded(space: spaces.Box) -> bool:
    """Whether every bound is finite."""
    return bool((np.abs([space.low, space.high]) < _UNBOUNDED).all())


class Constants:
    """Arrays that are moved to each device once."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self._arrays = [x.astype(np.float32) if x.dtype.kind == "f" else x for x in arrays]
        self._moved: dict[torch.device, list[Tensor]] = {}

    def on(self, device: torch.device) -> list[Tensor]:
        """The arrays as tensors."""
        if torch.compiler.is_compiling():  # an export must not leave its stand-ins here
            return [torch.tensor(x.tolist(), device=device) for x in self._arrays]
        if device not in self._moved:
            self._moved[device] = [upload(x, device) for x in self._arrays]
        return self._moved[device]


class ContinuousActions:
    """Maps -1 and 1 to the bounds where they are finite, and clips."""

    def __init__(self, space: spaces.Box, squash: bool) -> None:
        self.space, self.squash = space, squash
        self.size = self.taken_size = int(np.prod(space.shape))
        self._whole = np.dtype(space.dtype).kind != "f"
        precision = np.float32 if space.dtype == np.float32 else np.float64
        self._low, self._high = (
            b.astype(precision).reshape(1, -1) for b in (space.low, space.high)
        )
        finite = (np.abs(self._low) < _UNBOUNDED) & (np.abs(self._high) < _UNBOUNDED)
        low, high = np.where(finite, self._low, -1), np.where(finite, self._high, 1)
        self._center, self._radius = (high + low) / 2, (high - low) / 2
        self._scales = bool(self._center.any() or (self._radius != 1).any())
        self._batch_shape, self._is_bounded = (-1, *space.shape), bool(finite.all())
        self._tensors = Constants(self._center, self._radius, self._low, self._high)

    def to_env(self, action: Array) -> Array:
        """`[batch, size]` to a batch in the environment's space."""
        if not is_array(action):
            return self.to_env_tensor(action)
        scaled = np.tanh(action) if self.squash else action
        if self._scales:
            scaled = self._center + self._radius * scaled
        scaled = np.minimum(np.maximum(scaled, self._low), self._high)
        scaled = scaled.round() if self._whole else scaled
        return scaled.astype(self.space.dtype, copy=False).reshape(self._batch_shape)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        """`to_env`, in operations that export."""
        center, radius, low, high = self._tensors.on(action.device)
        scaled = center + radius * (action.tanh() if self.squash else action)
        scaled = torch.minimum(torch.maximum(scaled, low), high)
        scaled = scaled.round().long() if self._whole else scaled
        return scaled.reshape(action.shape[0], *self.space.shape)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """A batch in the environment's space to `[batch, size]`, with the bounds at -1 and 1."""
        flat = action.reshape(-1, self.size) - self._center
        return (flat / np.where(self._radius > 0, self._radius, 1)).astype(np.float32)

    def taken(self, action: Array) -> Array:
        """`[..., size]` as a memory reads it: what the environment got, with bounds of -1 and 1."""
        if self.squash:
            return namespace(action).tanh(action)
        return action.clip(-1, 1) if self._is_bounded else action

    @property
    def log_scale(self) -> float:
        """The logarithm of the volume by which `to_env` stretches a density."""
        return float(np.log(self._radius[self._radius > 0]).sum())

    def uniform(self, count: int, mask: Array | None, rng: np.random.Generator) -> Array:
        """Random actions that cover the environment's space evenly."""
        action = rng.uniform(-1, 1, (count, self.size))
        return (np.arctanh(action.clip(-1 + 1e-6)) if self.squash else action).astype(np.float32)


class ChoiceGrid:
    """Lays the flat choices of an action's parts out as `[part, choice]`, padded where uneven."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.shape = (len(sizes), max(sizes))
        self.even = min(sizes) == max(sizes)
        self.exists = np.arange(max(sizes)) < np.array(sizes)[:, None]
        self.index = (np.cumsum([0, *sizes[:-1]])[:, None] + np.arange(max(sizes))) * self.exists

    def highest(self, scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """The index of each part's highest legal score, `[batch, part]`."""
        if mask is not None:
            scores = np.where(mask, scores, -np.inf)
        if not self.even:
            scores = np.where(self.exists, scores[:, self.index], -np.inf)
        return scores.reshape(-1, *self.shape).argmax(2)


class DiscreteActions:
    """Maps each part's index to its value."""

    log_scale = 0.0

    def __init__(self, space: Any) -> None:
        self.space = space
        self.sizes = action_choices(space)
        self.size = len(self.sizes)
        self._start = np.ravel(getattr(space, "start", 0)).astype(np.int64)
        self._grid = ChoiceGrid(self.sizes)
        self._tensors, self.taken_size = Constants(self._start), sum(self.sizes)

    def to_env(self, action: Array) -> Array:
        """`[batch, part]` to a batch in the environment's space."""
        if not is_array(action):
            return self.to_env_tensor(action)
        values = (action + self._start).astype(self.space.dtype, copy=False)
        return values.reshape(-1, *self.space.shape)

    def to_env_tensor(self, action: Tensor) -> Tensor:
        """`to_env`, in operations that export."""
        values = action + self._tensors.on(action.device)[0]
        return values.reshape(action.shape[0], *self.space.shape)

    def from_env(self, action: np.ndarray) -> np.ndarray:
        """A batch in the environment's space to `[batch, part]`."""
        index = action.reshape(-1, self.size) - self._start
        if ((index < 0) | (index >= self.sizes) | (index % 1 != 0)).any():
            raise InputError(f"action: {action.tolist()} is not in {self.space}.")
        return index.astype(np.int64)

    def taken(self, action: Array) -> Array:
        """`[..., part]` as a memory reads it: one-hot."""
        xp = namespace(action)
        parts = [
            action[..., i : i + 1] == xp.arange(size, device=action.device)
            for i, size in enumerate(self.sizes)
        ]
        return cast(xp.concatenate(parts, -1), "float32")

    def uniform(self, count: int, mask: Array | None, rng: np.random.Generator) -> Array:
        """Random actions, each legal one equally likely."""
        scores = rng.gumbel(size=(count, sum(self.sizes)))
        if mask is None or is_array(mask):
            return self._grid.highest(scores, mask)
        legal = upload(scores, mask.device).where(mask, -torch.inf)
        return torch.stack([part.argmax(1) for part in legal.split(self.sizes, 1)], 1)


class NestedActions:
    """A Dict or Tuple. The network's action holds the continuous parts, and then the discrete."""

    size: int
    taken_size: int
    log_scale: float

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space, self._leaves = space, Layout(space).leaves
        self._parts = [make_actions(leaf.space, False) for leaf in self._leaves]
        self._order = sorted(self._parts, key=lambda part: isinstance(part, DiscreteActions))
        ends = dict(zip(self._order, accumulate(part.size for part in self._order), strict=True))
        self._columns = [slice(ends[part] - part.size, ends[part]) for part in self._parts]
        self._continuous = [part for part in self._parts if isinstance(part, ContinuousActions)]
        self.size = sum(part.size for part in self._parts)
        self.taken_size = sum(part.taken_size for part in self._parts)
        self.log_scale = sum(part.log_scale for part in self._continuous)
        choices = action_choices(space)
        self._discrete = DiscreteActions(spaces.MultiDiscrete(choices)) if choices else None

    def to_env(self, action: Array) -> Any:
        """`[batch, size]` to dicts and tuples of batches, like the environment's space."""
        values = []
        for part, columns in zip(self._parts, self._columns, strict=True):
            own = action[:, columns]
            values.append(
                part.to_env(cast(own, "int64") if isinstance(part, DiscreteActions) else own)
            )
        return nest(self.space, iter(values))

    to_env_tensor = to_env

    def from_env(self, action: Any) -> np.ndarray:
        """A nested batch in the environment's space to `[batch, size]`."""
        found = {
            part: part.from_env(np.asarray(leaf.find(action)))
            for part, leaf in zip(self._parts, self._leaves, strict=True)
        }
        dtype = np.float32 if self._continuous else np.int64
        return np.concatenate([found[part] for part in self._order], 1, dtype=dtype)

    def taken(self, action: Array) -> Array:
        """`[..., size]` as a memory reads it."""
        pairs = zip(self._parts, self._columns, strict=True)
        return namespace(action).concatenate(
            [part.taken(action[..., at]) for part, at in pairs], -1
        )

    def uniform(self, count: int, mask: Array | None, rng: np.random.Generator) -> Array:
        """Random actions that cover each part evenly."""
        parts = [part.uniform(count, None, rng) for part in self._continuous]
        if self._discrete is None:
            return np.concatenate(parts, 1)
        choices = self._discrete.uniform(count, mask, rng)
        if not parts:
            return choices
        joined = namespace(choices).concatenate([*(beside(x, choices) for x in parts), choices], 1)
        return cast(joined, "float32")


Actions = ContinuousActions | DiscreteActions | NestedActions


def make_actions(space: spaces.Space[Any], squash: bool) -> Actions:
    """The mapping that suits an action space."""
    if isinstance(space, spaces.Box):
        return ContinuousActions(space, squash)
    return DiscreteActions(space) if isinstance(space, ARRAY_SPACES) else NestedActions(space)
