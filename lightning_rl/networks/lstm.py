"""An LSTM that runs one step at a time, or over sequences of unequal length."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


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
    """States are pairs of `[layer, batch, size]`."""

    def __init__(self, inputs: int, size: int, layers: int) -> None:
        super().__init__()
        self.size, self.layers = size, layers
        self.lstm = nn.LSTM(inputs, size, layers)

    def blank(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The state at the start of an episode."""
        zeros = np.zeros((self.layers, count, self.size), np.float32)
        return zeros, zeros.copy()

    def forward(
        self, features: Tensor, state: tuple[Tensor, ...] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """One step. As a cell it exports, and is quicker than a sequence of length one."""
        if state is None:
            state = tuple(features.new_zeros(2, self.layers, len(features), self.size))
        hidden, cells = [], []
        for layer in range(self.layers):
            weights = [getattr(self.lstm, f"{name}_l{layer}") for name in CELL_WEIGHTS]
            features, cell = torch.lstm_cell(features, (state[0][layer], state[1][layer]), *weights)
            hidden.append(features)
            cells.append(cell)
        return features, (torch.stack(hidden), torch.stack(cells))

    def unroll(self, features: Tensor, states: Tensor, sequences: Sequences) -> Tensor:
        """Run `[row, features]` in one call, from the stored `[row, 2, layer, size]` states."""
        h, c = states[sequences.first].permute(1, 2, 0, 3).contiguous()
        # Half precision would drift from the states that were stored in float32.
        with torch.autocast(features.device.type, enabled=False):
            outputs: Tensor = self.lstm(features.float()[sequences.rows], (h, c))[0]
        return outputs.flatten(0, 1)[sequences.places]
