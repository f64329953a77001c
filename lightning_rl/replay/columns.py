"""The shapes of a replay's columns, and their allocation and reading."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.spaces import MASK, Layout, action_choices, storage_dtype
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.transfers import zeros


class Field(NamedTuple):
    """What a column holds for one step."""

    dtype: np.dtype[Any] | type[np.generic]
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        """The size of one step's value."""
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def zeros(self, leading: tuple[int, ...], device: torch.device) -> Tensor:
        """A column of zeros."""
        return zeros((*leading, *self.shape), self.dtype, device)


def frame_fields(spec: EnvSpec) -> dict[str, Field]:
    """One frame of each leaf of an observation, and the action mask, which is never stacked."""
    fields = {
        name: Field(storage_dtype(leaf), leaf.shape[1:] if spec.frame_stack > 1 else leaf.shape)
        for name, leaf in Layout(spec.observation_space).spaces.items()
    }
    if spec.masked:
        fields[MASK] = Field(np.bool_, (sum(action_choices(spec.action_space)),))
    return fields


def step_fields(spec: EnvSpec) -> dict[str, Field]:
    """The rest of a step. Its `age` counts the steps of its episode before it."""
    parts = Layout(spec.action_space).spaces.values()
    continuous = sum(math.prod(part.shape) for part in parts if not action_choices(part))
    size = continuous + len(action_choices(spec.action_space))
    action = Field(np.float32 if continuous else np.int64, (size,))
    return {
        "age": Field(np.int16),
        "action": action,
        "reward": Field(np.float32),
        "terminated": Field(np.bool_),
    }
