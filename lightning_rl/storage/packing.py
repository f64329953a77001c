"""State in the types that `torch.load(weights_only=True)` accepts, and back."""

from collections import deque
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from lightning_rl.errors import RunError

_KIND = "__packed__"


def pack(value: Any, where: str = "checkpoint") -> Any:
    """Rewrite arrays, bytes, deques, sets and generators. `where` names the value in errors."""
    if value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device):
        return value
    if isinstance(value, torch.Tensor):
        whole = value.untyped_storage().nbytes() == value.numel() * value.element_size()
        return value.detach() if whole else value.detach().clone()  # a slice saves all its storage
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return {
            _KIND: "array" if isinstance(value, np.ndarray) else "scalar",
            "dtype": value.dtype.str,
            "shape": list(value.shape),
            "data": _bytes_tensor(value.tobytes()),
        }
    if isinstance(value, bytes):
        return {_KIND: "bytes", "data": _bytes_tensor(value)}
    if isinstance(value, np.random.Generator):
        return {_KIND: "generator", "state": pack(value.bit_generator.state)}
    if isinstance(value, Mapping):
        return {_key(key, where): pack(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple | deque | set):
        items = [pack(item, where) for item in value]
        if isinstance(value, deque):
            return {_KIND: "deque", "items": items, "maxlen": value.maxlen}
        if isinstance(value, set):
            return {_KIND: "set", "items": items}
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Enum):
        return pack(value.value, where)
    if isinstance(value, PurePath):
        return str(value)
    raise RunError(
        f"{where} holds a {type(value).__name__}, which a checkpoint cannot store. Return numbers, "
        "strings, arrays and tensors, in lists and dicts, from state_dict()."
    )


def unpack(value: Any) -> Any:
    """Undo `pack`."""
    if isinstance(value, list | tuple):
        return type(value)(unpack(item) for item in value)
    if not isinstance(value, dict):
        return value
    match value.get(_KIND):
        case "array" | "scalar" as kind:
            raw = bytearray(value["data"].numpy())
            array = np.frombuffer(raw, value["dtype"]).reshape(value["shape"])
            return array if kind == "array" else array[()]
        case "bytes":
            return value["data"].numpy().tobytes()
        case "generator":
            state = unpack(value["state"])
            known = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox)
            bits = {kind.__name__: kind for kind in (*known, np.random.SFC64)}
            generator = np.random.Generator(bits[state["bit_generator"]]())
            generator.bit_generator.state = state
            return generator
        case "deque":
            return deque(unpack(value["items"]), value["maxlen"])
        case "set":
            return set(unpack(value["items"]))
    return {key: unpack(item) for key, item in value.items()}


def _bytes_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _key(key: Any, where: str) -> Any:
    if isinstance(key, tuple):
        return tuple(_key(part, where) for part in key)
    return key.item() if isinstance(key, np.generic) else pack(key, where)
