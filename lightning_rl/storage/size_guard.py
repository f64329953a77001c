"""A checkpoint may state networks and spaces only as large as the weights that it holds."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lightning_rl.errors import InputError

_SPARE_BYTES, _COPIES = 2**28, 16
"""Building takes more than the weights: trial inputs, and the members of an ensemble."""

_SPARE_ENTRIES = 2**25
"""Of a space, whose images need few weights. It is a 4K frame in color."""

_BYTES_PER_TENSOR = 2**14  # which bounds the number of layers, however narrow
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full)


class _Overstated(BaseException):
    """No `Exception`, so that nothing blames a network for it."""


class _Budget(TorchFunctionMode):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._left = size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            self._left -= 4 * math.prod(shape) + _BYTES_PER_TENSOR
            if self._left < 0:
                raise _Overstated
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def sized_by(path: Path | None) -> Iterator[None]:
    """Build networks for the weights in `path`, and stop before they outgrow that file."""
    try:
        with (
            _Budget(_SPARE_BYTES + _COPIES * path.stat().st_size)
            if path
            else contextlib.nullcontext()
        ):
            yield
    except _Overstated:
        raise InputError(
            f"{path} does not fit these networks: they are far larger than all its weights. "
            "Unless you have set their sizes yourself, the file is damaged."
        ) from None


def require_plausible_spaces(spec: dict[str, Any], file_size: int) -> None:
    """Raise `ValueError` for described spaces that would take far more memory than their file."""
    entries = _entries(spec["observation_space"]) + _entries(spec["action_space"])
    if entries > _SPARE_ENTRIES + file_size:
        raise ValueError(f"its spaces have {entries:.3g} entries, far more than it has weights")


def _entries(space: dict[str, Any]) -> float:
    if parts := space.get("spaces"):
        return sum(map(_entries, parts.values() if isinstance(parts, dict) else parts))
    if "nvec" in space:  # its parts are padded to the largest
        return float(np.size(space["nvec"]) * np.max(np.array(space["nvec"], float)))
    return float(np.prod(np.array(space.get("shape", space.get("n", 0)), float)))
