"""Action masks: one boolean for each value of each part of an action, true where it is legal."""

from typing import Any

import numpy as np

from lightning_rl.envs.values import MisfitError

MASK_KEY = "action_mask"
"""The key of the mask in `info`."""


def flat_mask(mask: Any, size: int, env: int | None = None) -> np.ndarray:
    """One row of booleans, from an array or from one array for each part of the action."""
    parts = mask if isinstance(mask, tuple | list) else [mask]
    flat = np.concatenate([np.ravel(part) for part in parts]).astype(bool)
    if flat.size != size:
        reason = (
            f"the action mask has {flat.size} entries, but the action space needs {size}: one for "
            "each value of each part of the action"
        )
        raise MisfitError(mask, "the action mask", reason, env)
    return flat
