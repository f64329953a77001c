"""Moving values between the host, where they are NumPy arrays, and a device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any
"""A tensor or a NumPy array. Code that keeps to arithmetic and slices works on either."""

HOST = "cpu"
"""The type of device whose tensors can be read without waiting."""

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


def quick_views(*tensors: Any) -> tuple[Array, ...]:
    """NumPy views of tensors that are all on the host, or else the tensors themselves.

    A NumPy operation on a few numbers takes a fifth of the time of torch's.
    """
    if torch.compiler.is_compiling() or not is_host(tensors[0].device):
        return tensors
    plain = all(x.is_cpu and not x.requires_grad for x in tensors)
    return tuple(x.numpy() for x in tensors) if plain else tensors
