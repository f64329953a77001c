"""Where data lies: on the host as NumPy arrays, or as tensors on a device.

Outside the environments' back ends, only this file asks which, so other code serves both.
"""

import math
import mmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Array = Any
"""A tensor or a NumPy array. Code that keeps to arithmetic and slices works on either."""

HOST = "cpu"
"""The type of device whose tensors can be read without waiting."""

_GPU_SHARE = 0.5
"""Of a GPU's free memory, for a replay. Updates and a simulator need the rest."""

_LAZY_BYTES = 2**20
_MOST_PINNED = 2**26
"""Bytes. Pinned memory is never given back, so a larger transfer goes without it."""


def is_host(device: torch.device) -> bool:
    """Whether reading a tensor on `device` is free."""
    return device.type == HOST


def device_with_room(learner: torch.device, size: int) -> torch.device:
    """The learner's GPU if `size` bytes leave plenty of room there, and otherwise the CPU."""
    fits = learner.type == "cuda" and size <= _GPU_SHARE * torch.cuda.mem_get_info(learner)[0]
    return learner if fits else torch.device("cpu")


class Place(NamedTuple):
    """Where a replay keeps its steps, and how it works on them.

    Attributes:
        in_numpy: On NumPy views, where a small operation costs a third as much. Otherwise in
            operations that neither wait for a value nor have a shape that depends on one.
    """

    device: torch.device
    in_numpy: bool

    @classmethod
    def for_steps(cls, learner: torch.device, size: int, from_tensors: bool) -> "Place":
        """For `size` bytes of steps. Those from tensors are never read, even on a CPU."""
        home = device_with_room(learner, size)
        return cls(home, home != learner or (is_host(home) and not from_tensors))

    def array(self, values: Array) -> Array:
        """`values` in the form that is worked on here."""
        return download(values) if self.in_numpy else upload(values, self.device)

    def arange(self, start: int, stop: int) -> Array:
        """Whole numbers in that form."""
        if self.in_numpy:
            return np.arange(start, stop)
        return torch.arange(start, stop, device=self.device)

    def fill(self, tensor: Tensor, value: int) -> None:
        """Set every element, without a copy from the host."""
        (tensor.numpy().fill if self.in_numpy else tensor.fill_)(value)

    def running_max(self, values: Array) -> Array:
        """Along the first axis."""
        return np.maximum.accumulate(values) if self.in_numpy else values.cummax(0).values


class Traffic(NamedTuple):
    """What a run's loop may spend on passing data between its environments and its learner.

    Attributes:
        defers_reads: The loop stays on the device, and the host reads only when it must.
        waits_for_actions: The host steps the environments, with actions from a GPU.
        has_arrays: The environments take and give NumPy arrays.
    """

    defers_reads: bool
    waits_for_actions: bool
    has_arrays: bool

    @classmethod
    def between(cls, learner: torch.device, tensors: object | None) -> "Traffic":
        """`tensors` is the environments' back end, if it is one of tensors."""
        on_gpu, has_arrays = not is_host(learner), tensors is None
        return cls(on_gpu or not has_arrays, on_gpu and has_arrays, has_arrays)


def upload(values: Array, device: torch.device) -> Tensor:
    """`values` as a tensor on `device`. The host does not wait for a GPU to receive them."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes <= _MOST_PINNED:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(values: Array) -> np.ndarray:
    """`values` as an array. The host waits until a GPU has done all that it was given."""
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def as_tensor(values: Array) -> Tensor:
    """`values` as a tensor where they lie, without a copy."""
    return values if isinstance(values, Tensor) else torch.from_numpy(values)


def is_array(values: Array) -> bool:
    """Whether NumPy, which is quicker on few numbers, can take `values` as they are."""
    return isinstance(values, np.ndarray)


def cast(values: Array, dtype: str) -> Array:
    """`values` with the type of that name, such as `float32`."""
    return values.to(getattr(torch, dtype)) if isinstance(values, Tensor) else values.astype(dtype)


def zeros(shape: tuple[int, ...], dtype: Any, device: torch.device) -> Tensor:
    """Zeros of a NumPy type. On the host they take no memory until they are written."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, dtype))
    return torch.zeros(shape, dtype=torch.from_numpy(np.zeros((), dtype)).dtype, device=device)


def take(column: Tensor, index: Array, leading: int = 2) -> Array:
    """The values at flat indices into a column's `leading` axes, in the form of `index`."""
    if isinstance(index, np.ndarray):
        values = column.numpy()
        return values.reshape(-1, *values.shape[leading:]).take(index, 0)
    flat = column.flatten(0, leading - 1)
    return flat.index_select(0, index.flatten()).unflatten(0, index.shape)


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


def upload_marked(
    columns: dict[str, Array], marks: Array, like: dict[str, Tensor]
) -> dict[str, Tensor]:
    """`[time, env, ...]` columns beside `like`, which is one longer. Only marked rows travel."""
    device = next(iter(like.values())).device if like else torch.device(HOST)
    if is_host(device) or isinstance(marks, Tensor):
        return {name: upload(x, device) for name, x in columns.items()}
    if not len((marked := marks.nonzero())[0]):
        return {name: x[1:] for name, x in like.items()}
    places = tuple(upload(np.stack(marked), device))
    return {
        name: torch.zeros_like(like[name][1:]).index_put_(places, upload(x[marked], device))
        for name, x in columns.items()
    }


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
