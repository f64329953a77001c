"""The global random generators of one process."""

import random
from typing import Any

import numpy as np
import torch


def seed_streams(seed: int) -> None:
    """Seed Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def stream_states(device: torch.device) -> dict[str, Any]:
    """The state of each generator."""
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    return {**states, "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None}


def restore_streams(states: dict[str, Any], device: torch.device) -> None:
    """Undo `stream_states`, as far as the device allows."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)
