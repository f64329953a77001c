"""An LSTM that runs one step at a time, or over sequences of unequal length."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.transfers import Array

NumpyStep = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Sequences(NamedTuple):
    """How consecutive rows split into sequences, padded to `[time, sequence]`."""

    first: Tensor
    """The first row of each sequence."""
    rows: Tensor
    """The row at each place of the padded grid."""
    places: Tensor
    """The place of each row in the flattened grid."""

    @classmethod
    def split(cls, begins: np.ndarray, device: torch.device) -> "Sequences":
        """Start a sequence at row 0, and at each row that `begins` marks."""
        begins = np.concatenate([[True], begins[1:]])
        first = np.flatnonzero(begins)
        sequence = np.cumsum(begins) - 1
        time = np.arange(len(begins)) - first[sequence]
        rows = np.minimum(first + np.arange(time.max() + 1)[:, None], len(begins) - 1)
        parts = (first, rows, time * len(first) + sequence)
        return cls(*(torch.as_tensor(part, device=device) for part in parts))


class Memory(nn.Module):
    """An LSTM. Its state is one `[batch, state_size]` tensor, in which zeros start an episode.

    Only this class knows what those numbers are.
    """

    def __init__(self, inputs: int, size: int, layers: int) -> None:
        super().__init__()
        self.size, self.layers, self.state_size = size, layers, 2 * layers * size
        self.lstm = nn.LSTM(inputs, size, layers)

    def parts(self, state: Array) -> dict[str, Array]:
        """A state as users and exported files have it: named `[layer, batch, size]` arrays."""
        pair = state.reshape(state.shape[0], 2, self.layers, self.size)
        return {"h": pair[:, 0].swapaxes(0, 1), "c": pair[:, 1].swapaxes(0, 1)}

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Undo `parts`, from their values."""
        return torch.stack(tuple(parts)).permute(2, 0, 1, 3).flatten(1)

    def forward(self, features: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One step. As a cell it exports, and is quicker than a sequence of length one."""
        if state is None:
            state = features.new_zeros(len(features), self.state_size)
        before, hidden, cells = state.split(self.size, 1), [], []
        for layer in range(self.layers):
            weights = [getattr(self.lstm, f"{name}_l{layer}") for name in _CELL_WEIGHTS]
            features, cell = torch.lstm_cell(features, before[layer :: self.layers], *weights)
            hidden.append(features)
            cells.append(cell)
        return features, torch.cat([*hidden, *cells], 1)

    def unroll(self, features: Tensor, states: Tensor, sequences: Sequences) -> Tensor:
        """Run `[row, features]` in one call, from the stored `[row, state_size]` states."""
        h, c = (x.contiguous() for x in self.parts(states[sequences.first]).values())
        # Half precision would drift from the states that were stored in float32.
        with torch.autocast(features.device.type, enabled=False):
            outputs: Tensor = self.lstm(features.float()[sequences.rows], (h, c))[0]
        return outputs.flatten(0, 1)[sequences.places]

    def in_numpy(self, view: Callable[[nn.Module, str], np.ndarray]) -> NumpyStep:
        """`forward` on arrays. `view` gives a module's weight by its name."""
        cells = [
            [view(self.lstm, f"{name}_l{layer}").T for name in _CELL_WEIGHTS]
            for layer in range(self.layers)
        ]

        def step(x: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            before = state.reshape(len(x), 2, len(cells), -1)
            after = np.empty_like(before)
            for layer, (w_input, w_hidden, b_input, b_hidden) in enumerate(cells):
                gates = x.dot(w_input) + before[:, 0, layer].dot(w_hidden) + (b_input + b_hidden)
                gates = gates.reshape(len(x), 4, -1).swapaxes(0, 1)
                take, keep, _, give = 0.5 + 0.5 * np.tanh(0.5 * gates)  # sigmoids
                after[:, 1, layer] = cell = keep * before[:, 1, layer] + take * np.tanh(gates[2])
                after[:, 0, layer] = x = give * np.tanh(cell)
            return x, after.reshape(len(x), -1)

        return step
