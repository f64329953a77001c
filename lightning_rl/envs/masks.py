"""Action masks: one boolean for each value of each part of an action, true where it is legal."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lightning_rl.envs.backends.returned_values import MisfitError, is_tensor, namespace
from lightning_rl.envs.spaces import Layout, action_choices

MASK_KEY = "action_mask"
"""The key of the mask in `info`, or in a Dict observation."""


def as_flags(mask: Any, env: int | None = None) -> np.ndarray:
    """Booleans. A mask that is added to logits, of 0 and -inf, would come out inverted."""
    array = np.asarray(mask)
    if array.dtype.kind in "if" and not (array >= 0).all():
        reason = "it must be 1 for a legal action, and 0 for an illegal one"
        raise MisfitError(mask, "the action mask", reason, env)
    return array.astype(bool)


def in_order(mask: Any, action_space: Space[Any]) -> Any:
    """A mask that is nested like a Dict or Tuple action, as one `[..., choice]` array or tensor.

    Continuous parts are left out, or None. A mask in any other form comes back as it is.
    """
    if isinstance(action_space, spaces.Tuple) and isinstance(mask, tuple):
        if len(mask) != len(action_space):
            return mask
    elif not (isinstance(action_space, spaces.Dict) and isinstance(mask, Mapping)):
        return mask
    parts: list[Any] = []
    for leaf in Layout(action_space).leaves:
        if action_choices(leaf.space):
            try:
                part = leaf.find(mask)
            except MisfitError:
                reason = f"it has no entry for the discrete part {leaf.name!r} of the action"
                raise MisfitError(mask, "the action mask", reason) from None
            is_split = isinstance(part, tuple) and np.ndim(part[0]) > 0  # as MultiDiscrete's are
            parts += part if is_split else [part]
    parts = [part if is_tensor(part) else np.asarray(part) for part in parts]
    return namespace(parts[0]).concatenate(parts, -1)


def flat_mask(mask: Any, size: int, env: int | None = None) -> np.ndarray:
    """One row of booleans, from an array or from one array for each part of the action."""
    parts = mask if isinstance(mask, tuple | list) else [mask]
    flat = as_flags(np.concatenate([np.ravel(part) for part in parts]), env)
    if flat.size != size:
        reason = (
            f"the action mask has {flat.size} entries, but the action space needs {size}: one for "
            "each value of each part of the action"
        )
        raise MisfitError(mask, "the action mask", reason, env)
    return flat


class ObservedMask:
    """The mask that a Dict observation holds as `action_mask`, as in PettingZoo and RLlib.

    Args:
        observation_space: After frame stacking.
        action_space: The environment's own.
        frame_stack: How many frames one observation holds. The newest has the mask.

    Attributes:
        names: Its leaves. There are none unless they have one entry for each value of each part.
    """

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], frame_stack: int
    ) -> None:
        self.sizes, self.stacked = action_choices(action_space), frame_stack > 1
        leaves = [
            leaf
            for leaf in Layout(observation_space).leaves
            if leaf.key == MASK_KEY and isinstance(leaf.space, spaces.Box | spaces.MultiBinary)
        ]
        fits = sum(math.prod(leaf.shape) for leaf in leaves) == frame_stack * sum(self.sizes)
        self.names = [leaf.name for leaf in leaves if fits]

    def read(self, obs: Mapping[str, Any]) -> Any:
        """`[batch, choice]`, from arrays or tensors.

        Zeros alone, as an agent gets out of its turn, forbid nothing.
        """
        frames = [obs[name][:, -1] if self.stacked else obs[name] for name in self.names]
        join = namespace(frames[0]).concatenate
        # Older ONNX runtimes cannot compare int8.
        frames = [x if isinstance(x, np.ndarray) else x.float() for x in frames]
        mask = join([x.reshape(x.shape[0], -1) > 0 for x in frames], 1)
        return join([part | ~part.any(1)[:, None] for part in mask_parts(mask, self.sizes)], 1)


def mask_parts(mask: Any, sizes: Sequence[int]) -> list[Any]:
    """The entries of each part of the action, from a `[..., choice]` array or tensor."""
    return [mask[..., start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
