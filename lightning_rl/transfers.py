"""Moving values between the host, where they are NumPy arrays, and a device."""

import math
import mmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any
"""A tensor or a NumPy array. Code that keeps to arithmetic and slices works on either."""

HOST = "cpu"
"""The type of device whose tensors can be read without waiting."""

_LAZY_BYTES = 2**20
_MOST_PINNED = 2**26
"""Bytes. Pinned memory is never given back, so a larger transfer goes without it."""


def is_host(device: torch.device) -> bool:
    """Whether reading a tensor on `device` is free."""
    return device.type == HOST


def upload(values: Array, device: torch.device) -> Tensor:
    """`values` as a tensor on `device`. The host does not wait for a GPU to receive them."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes <= _MOST_PINNED:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(values: Array) -> np.ndarray:
    """`values` as an array. The host waits until a GPU has done all that it was given."""
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def beside(values: Array, other: Array) -> Array:
    """`values` in the form of `other`: an array, or a tensor on its device."""
    return upload(values, other.device) if isinstance(other, Tensor) else download(values)


def where(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """`np.where` or `torch.where`, whichever suits `otherwise`."""
    select: Any = torch.where if isinstance(otherwise, Tensor) else np.where
    return select(beside(condition, otherwise), beside(chosen, otherwise), otherwise)


def download_together(groups: list[dict[str, Array]]) -> list[dict[str, np.ndarray]]:
    """Columns of one shape. Tensors come in one piece, as float64, so the host waits only once."""
    columns = [x for group in groups for x in group.values()]
    if isinstance(columns[0], np.ndarray):
        return groups
    rows = iter(download(torch.stack([x.double() for x in columns])))
    return [{name: next(rows) for name in group} for group in groups]


def stacked(rows: list[Array]) -> Array:
    """Arrays or tensors of one shape, along a new first axis."""
    return torch.stack(rows) if isinstance(rows[0], Tensor) else np.array(rows)


def blank_rows(like: Array, *leading: int, lazy: bool = True) -> Array:
    """Zeros of the shape `[*leading, ...]`. On the host, `lazy` ones take memory once written.

    `np.zeros` does not promise that: it clears recycled memory, and asks for huge pages.
    """
    shape = (*leading, *like.shape)
    if isinstance(like, Tensor):
        return like.new_zeros(shape)
    if (size := like.nbytes * math.prod(leading)) < _LAZY_BYTES or not lazy:
        return np.zeros(shape, like.dtype)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), like.dtype).reshape(shape)


def write_rows(target: Array, values: Array, needed: Array) -> None:
    """Copy at least the rows that are `needed`. A GPU would have to wait for their number."""
    if isinstance(target, Tensor):
        target.copy_(values)
    else:
        target[needed] = values[needed]


def selected_rows(marks: Tensor) -> Tensor | slice | None:
    """An index of at least the marked rows, or None for none. Off the host, shapes stay fixed."""
    if torch.compiler.is_compiling() or not is_host(marks.device):
        return slice(None)
    return marks if marks.any() else None


def quick_views(*tensors: Any) -> tuple[Array, ...]:
    """NumPy views of tensors that are all on the host, or else the tensors themselves.

    A NumPy operation on a few numbers takes a fifth of the time of torch's.
    """
    if torch.compiler.is_compiling() or not is_host(tensors[0].device):
        return tensors
    plain = all(x.is_cpu and not x.requires_grad for x in tensors)
    return tuple(x.numpy() for x in tensors) if plain else tensors
