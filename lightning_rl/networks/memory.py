"""What every memory offers, the simplest one, and how a user's own module becomes one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.envs.backends.returned_values import namespace
from lightning_rl.transfers import Array
from lightning_rl.validation import Several, validated

NumpyStep = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
Viewer = Callable[[nn.Module, str], np.ndarray]
"""Gives a module's weight, by its name, as an array that follows training."""


class Memory(nn.Module):
    """Maps one step's inputs and a state to outputs and the next state.

    Attributes:
        state_size: A state is `[batch, state_size]`, in which zeros start an episode.
        reach: How many of the latest steps decide an output, or None if all do.
    """

    state_size: int
    reach: int | None = None

    def unroll(self, x: Tensor, state: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
        """The outputs for `[time, batch, inputs]`, and the last state, which is not trained.

        `start` is `[time, batch]`, true where the state is cleared before the step.
        """
        outputs = []
        for t, step in enumerate(x):
            output, state = self(step, state if start is None else state * ~start[t, :, None])
            outputs.append(output)
        return torch.stack(outputs), state

    def parts(self, state: Array) -> dict[str, Array]:
        """A state as exported files have it, in named arrays."""
        return {"memory": state}

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Undo `parts`, from their values."""
        return parts[0]

    def in_numpy(self, view: Viewer) -> NumpyStep | None:
        """`forward` on arrays, if it has such a form."""
        return None

    @staticmethod
    def sizes(inputs: int, **arguments: Any) -> tuple[int, int, int]:
        """Before it is built: its weights, the numbers that a step computes, and its outputs."""
        return 0, 1, 1


class Window(Memory):
    """Joins the latest inputs, oldest first. It has no weights.

    Args:
        steps: How many, with the present one.
    """

    @validated()
    def __init__(self, inputs: int, steps: Several = 8) -> None:
        super().__init__()
        self.inputs, self.steps, self.reach = inputs, steps, steps
        self.state_size = (steps - 1) * inputs

    def forward(self, x: Array, state: Array) -> tuple[Array, Array]:
        window = namespace(x).concatenate([state, x], 1)
        return window, window[:, self.inputs :]

    def unroll(self, x: Tensor, state: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
        whole = torch.cat([state.unflatten(1, (-1, self.inputs)).transpose(0, 1), x])
        windows = torch.stack([whole[i : i + len(x)] for i in range(self.steps)], 2)
        if start is not None:
            episode = episode_numbers(start, self.steps - 1)
            seen = torch.stack([episode[i : i + len(x)] for i in range(self.steps)], 2)
            windows = windows * (seen == seen[..., -1:])[..., None]
        return windows.flatten(2), windows[-1, :, 1:].flatten(1)

    def in_numpy(self, view: Viewer) -> NumpyStep:
        return self.forward

    @staticmethod
    def sizes(inputs: int, **arguments: Any) -> tuple[int, int, int]:
        return 0, inputs * arguments["steps"], inputs * arguments["steps"]


class OwnMemory(Memory):
    """A user's module, which knows only how to take one step."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module, self.state_size = module, int(module.state_size)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.module(x, state)
        return output, state


def episode_numbers(start: Tensor, earlier: int) -> Tensor:
    """`[earlier + time, batch]`, equal within an episode. The `earlier` steps are a state's."""
    return torch.cat([start.new_zeros(earlier, start.shape[1]), start]).cumsum(0)
