"""From raw observations to the floats that an encoder takes."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from lightning_rl.envs.spaces import SEAT, SINGLE, Layout, Leaf, is_image
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.policy.normalizer import EPSILON, Normalizer, Summation

Observation = Tensor | dict[str, Tensor]
"""A batch as encoders take it: float32, and a dict by dotted key if the space is nested."""

_SCALARS = ("count", "epsilon")
_MANY_LEAVES = 8
"""From this many vectors on, joining them costs less than converting each one."""


class Vector(nn.Module):
    """Numbers. With a `clip` they are standardized, up to that size."""

    def __init__(self, space: Any, clip: float | None) -> None:
        super().__init__()
        self.shape = space.shape or (1,)
        self.normalizer = Normalizer(self.shape, clip=clip) if clip else None
        self.space = spaces.Box(-np.inf, np.inf, self.shape)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float().reshape(x.shape[0], *self.shape)
        return x if self.normalizer is None else self.normalizer(x)

    def samples(self, x: Tensor) -> Tensor:
        """Observations with any leading axes, as the normalizer takes them."""
        return x.reshape(-1, *self.shape)


class JoinedVectors(nn.Module):
    """Many float leaves, normalized as one vector and handed back by key."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], clip: float | None) -> None:
        super().__init__()
        self.shapes, self.sizes = shapes, [math.prod(shape) for shape in shapes.values()]
        self._flat = all(len(shape) == 1 for shape in shapes.values())
        self.normalizer = Normalizer((sum(self.sizes),), clip=clip) if clip else None

    def forward(self, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.normalizer is None:
            parts = [leaves[name] for name in self.shapes]
        else:
            parts = self.normalizer(self.samples(leaves)).split(self.sizes, 1)
        return {
            name: x if len(shape) == 1 else x.reshape(x.shape[0], *(shape or (1,)))
            for (name, shape), x in zip(self.shapes.items(), parts, strict=True)
        }

    def samples(self, leaves: Mapping[str, Tensor]) -> Tensor:
        """Observations with any leading axes, as the normalizer takes them."""
        parts = [leaves[name] for name in self.shapes]
        leading = parts[0].ndim - len(next(iter(self.shapes.values())))
        if not self._flat:
            parts = [x.reshape(*x.shape[:leading], -1) for x in parts]
        return torch.cat(parts, leading).flatten(0, leading - 1)


class Categories(nn.Module):
    """Each category as a one-hot vector, side by side."""

    part: Tensor
    value: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        starts = np.ravel(space.start)
        values = np.concatenate([np.arange(n) + s for n, s in zip(sizes, starts, strict=True)])
        parts = np.repeat(np.arange(len(sizes)), sizes)
        self.register_buffer("part", torch.as_tensor(parts), persistent=False)
        self.register_buffer("value", torch.as_tensor(values), persistent=False)
        self.parts = len(sizes)
        self.space = spaces.Box(0.0, 1.0, (len(values),))

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(x.shape[0], self.parts)[:, self.part] == self.value).float()


class Image(nn.Module):
    """Any layout to `[batch, channel, height, width]`. Bytes go from 0 to 1, unless normalized."""

    def __init__(self, name: str, space: Any, stacked: bool, clip: float | None) -> None:
        super().__init__()
        shape, self.is_bytes = space.shape, is_image(space)
        frame = shape[1:] if stacked or len(shape) == 4 else shape
        self.channels_last = len(frame) == 3 and _has_channels_last(name, frame)
        self.height, self.width = shape[-3:-1] if self.channels_last else shape[-2:]
        self.channels = math.prod(shape) // (self.height * self.width)
        self.shape = (self.channels, self.height, self.width)
        # Channels come last in the statistics, as they lie in memory in a compiled update.
        last = (*self.shape[1:], self.channels)
        self.normalizer = Normalizer(last, clip=clip, epsilon=EPSILON) if clip else None
        low, high = (-clip, clip) if clip else (0.0, 1.0) if self.is_bytes else (-np.inf, np.inf)
        self.space = spaces.Box(low, high, self.shape)

    def forward(self, x: Tensor, shift: int = 0, run: int = 1) -> Tensor:
        if self.channels_last:
            x = x.movedim(-1, -3)
        x = x.reshape(x.shape[0], *self.shape)
        floats = _floats if self.is_bytes else Tensor.float
        if self.normalizer is None:
            return floats(random_shift(x, shift, run) if shift else x)
        # Statistics belong to a place in the frame, so the shift must come after them.
        x = self.normalizer(floats(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return random_shift(x, shift, run) if shift else x

    def samples(self, x: Tensor) -> Tensor:
        """Observations with any leading axes, as the normalizer takes them."""
        images = (x.movedim(-1, -3) if self.channels_last else x).reshape(-1, *self.shape)
        return torch.stack(images.unbind(1), -1).double().div_(255 if self.is_bytes else 1)


def _floats(images: Tensor) -> Tensor:
    compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    if compiling and images.is_cpu and images.shape[1] == 4 and images.dtype == torch.uint8:
        floats: Tensor = interleaved_floats(images)
        return floats
    return images.float() / 255


def _interleaved_floats(images: Tensor) -> Tensor:
    """Four channels of bytes as floats, laid out last in memory, where convolutions want them."""
    a, b, c, d = images.int().contiguous().unbind(1)
    words = a | (b << 8) | (c << 16) | (d << 24)
    return words[..., None].view(torch.uint8).float().div_(255).permute(0, 3, 1, 2)


# An operator is opaque to the compiler, whose own code for bytes is three times slower on a CPU.
interleaved_floats = torch.library.custom_op(
    "lightning_rl::interleaved_floats", _interleaved_floats, mutates_args=()
)
interleaved_floats.register_fake(_interleaved_floats)


def random_shift(images: Tensor, pixels: int, run: int = 1) -> Tensor:
    """Move each image by up to `pixels`, repeating its edges (Kostrikov et al., 2021).

    Each `run` of consecutive images moves alike, so that a sequence keeps its motion.
    """
    batch, channels, height, width = images.shape
    offsets = torch.randint(-pixels, pixels + 1, (2, batch // run, 1), device=images.device)
    offsets = offsets.repeat_interleave(run, 1)
    rows = (torch.arange(height, device=images.device) + offsets[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + offsets[1]).clamp(0, width - 1)
    source = (rows[:, :, None] * width + columns[:, None, :]).reshape(batch, 1, -1)
    return images.flatten(2).gather(2, source.expand(-1, channels, -1)).reshape(images.shape)


class Preprocessor(nn.Module):
    """Converts each leaf of an observation according to its space.

    Args:
        spec: The spaces.
        grids: Where no leaf is an image of bytes, take those with a height and a width as images.
    """

    def __init__(self, spec: EnvSpec, grids: bool = False) -> None:
        super().__init__()
        layout = Layout(spec.observation_space)
        self.nested = layout.nested
        self.names = list(layout.spaces)
        grids = grids and not spec.has_images
        parts = [_converter(leaf, spec, grids) for leaf in layout.leaves]
        self.parts = nn.ModuleList(parts)
        by_name: dict[str, Any] = {n: part.space for n, part in zip(self.names, parts, strict=True)}
        self.space = spaces.Dict(list(by_name.items())) if self.nested else by_name[SINGLE]
        self.images = [n for n, p in zip(self.names, parts, strict=True) if isinstance(p, Image)]
        self.joined: JoinedVectors | None = None
        self.seat: int | None = None  # for a policy that has been given one agent's
        hidden = {*spec.critic_only, *spec.actor_only}  # a caller may leave those out
        vectors = {
            leaf.name: leaf.shape
            for leaf, part in zip(layout.leaves, parts, strict=True)
            if isinstance(part, Vector) and leaf.dtype.kind == "f" and leaf.key not in hidden
            if spec.normalizes(leaf) == spec.normalize_obs
        }
        self._unjoined = set(self.names)
        if len(vectors) >= _MANY_LEAVES:
            self.joined = JoinedVectors(vectors, spec.clip_obs if spec.normalize_obs else None)
            self._unjoined -= vectors.keys()
        if self.joined is not None and spec.normalize_obs:
            for name, part in zip(self.names, parts, strict=True):
                if name in vectors and isinstance(part, Vector):
                    part.normalizer = None
            self.register_state_dict_post_hook(_split_statistics)
            self.register_load_state_dict_pre_hook(_join_statistics)

    def forward(self, leaves: Mapping[str, Tensor], shift: int = 0, run: int = 1) -> Observation:
        """`shift` and `run` are those of `random_shift`. An absent leaf stays absent."""
        if self.seat is not None:
            like = next(iter(leaves.values()))
            leaves = {**leaves, SEAT: like.new_full(like.shape[:1], self.seat, dtype=torch.long)}
        converted = {
            name: part(leaves[name], shift, run) if name in self.images else part(leaves[name])
            for name, part in zip(self.names, self.parts, strict=True)
            if name in self._unjoined and name in leaves
        }
        if self.joined is not None:
            both = converted | self.joined(leaves)
            converted = {name: both[name] for name in self.names if name in both}
        return converted if self.nested else converted[SINGLE]

    def update(self, leaves: Mapping[str, Tensor], summed: Summation | None = None) -> None:
        """Add observations, with any leading axes, to the running statistics."""
        for name, part in zip(self.names, self.parts, strict=True):
            if name in self._unjoined and isinstance(part, Vector | Image) and part.normalizer:
                part.normalizer.update(part.samples(leaves[name]), summed)
        if self.joined is not None and self.joined.normalizer is not None:
            self.joined.normalizer.update(self.joined.samples(leaves), summed)


def _split_statistics(module: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """A checkpoint holds statistics for each leaf, however they are computed."""
    for field, joined, keys in _statistics_keys(module, prefix):
        whole, shapes = state.pop(joined), module.joined.shapes.values()
        if field in _SCALARS:
            state.update({key: whole.clone() for key in keys})
        else:
            pieces = zip(keys, whole.split(module.joined.sizes), shapes, strict=True)
            state.update({key: x.reshape(shape or (1,)).clone() for key, x, shape in pieces})


def _join_statistics(module: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for field, joined, keys in _statistics_keys(module, prefix):
        if all(key in state for key in keys):
            pieces = [state.pop(key).reshape(-1) for key in keys]
            state[joined] = pieces[0][0] if field in _SCALARS else torch.cat(pieces)


def _statistics_keys(module: Any, prefix: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each statistic, with its key in the joined normalizer and its keys for the leaves."""
    places = [i for i, name in enumerate(module.names) if name in module.joined.shapes]
    for field, _ in module.joined.normalizer.named_buffers():
        keys = [f"{prefix}parts.{place}.normalizer.{field}" for place in places]
        yield field, f"{prefix}joined.normalizer.{field}", keys


def _converter(leaf: Leaf, spec: EnvSpec, grids: bool) -> Vector | Categories | Image:
    space, stacked = leaf.space, spec.frame_stack > 1
    for_pixels = spec.clip_obs if spec.normalize_images else None
    for_numbers = spec.clip_obs if spec.normalizes(leaf) else None
    if is_image(space):
        return Image(leaf.name, space, stacked, for_pixels)
    if leaf.is_category:
        return Categories(space)
    if grids and len(leaf.shape) - stacked in (2, 3):
        return Image(leaf.name, space, stacked, for_pixels or for_numbers)
    return Vector(space, for_numbers if isinstance(space, spaces.Box) else None)


def _has_channels_last(name: str, shape: tuple[int, ...]) -> bool:
    """The channel axis is the first or the last, whichever is the shortest of all."""
    if shape[0] < min(shape[1:]):
        return False
    if shape[2] < min(shape[:2]):
        return True
    raise InputError(
        f"data.env: the image {name!r} has shape {shape}, which could be (channels, height, width) "
        "or (height, width, channels). The channel axis must be the shortest. If it is no image, "
        "add gymnasium.wrappers.FlattenObservation to data.wrappers."
    )
