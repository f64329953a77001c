"""The recurrent memories. Their weights are those of torch's layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lightning_rl.envs.backends.returned_values import namespace
from lightning_rl.networks import recurrence
from lightning_rl.networks.memory import Memory, NumpyStep, Viewer
from lightning_rl.transfers import Array, is_array, is_host
from lightning_rl.validation import Count, validated

_WEIGHTS = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")


class Recurrent(Memory):
    """Layers of cells, each of which keeps a `[batch, size]` vector for each of `names`."""

    names: ClassVar[str]
    layer: ClassVar[Any]
    gates: ClassVar[int]

    @validated()
    def __init__(self, inputs: int, size: Count = 128, layers: Count = 1) -> None:
        super().__init__()
        self.size, self.layers, self.state_size = size, layers, len(self.names) * layers * size
        self.cells = nn.ParameterDict(list(self.layer(inputs, size, layers).named_parameters()))

    def cell(self, given: Array, hidden: Array, before: Sequence[Array]) -> tuple[Array, ...]:
        """One layer's next state, from the inputs' and the hidden state's share of its gates."""
        raise NotImplementedError

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self._step(x, state, self._weights())

    def in_numpy(self, view: Viewer) -> NumpyStep:
        weights = [[view(self.cells, f"{n}_l{i}") for n in _WEIGHTS] for i in range(self.layers)]
        return lambda x, state: self._step(x, state, weights)

    def unroll(self, x: Tensor, state: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
        # Half precision would drift from the states with which the policy acted.
        with torch.autocast(x.device.type, enabled=False):
            x = x.float()
            if not (is_host(x.device) and recurrence.is_available()):
                return super().unroll(x, state, start)
            keep, after = torch.ones_like(x[..., 0]) if start is None else (~start).float(), []
            first = torch.stack(tuple(self.parts(state.float()).values()), 1)
            for layer, (w_input, b_input, *own) in enumerate(self._weights()):
                inputs = nn.functional.linear(x, w_input, b_input)
                found = recurrence.recur(inputs, *own, keep, first[layer])
                x = found[0][1:]
                after.append(torch.stack([part[-1] for part in found[: len(self.names)]]))
            return x, self.joined(torch.stack(after, 1).unbind())

    def parts(self, state: Array) -> dict[str, Array]:
        """Each is `[layer, batch, size]`, as torch has it."""
        each = state.reshape(state.shape[0], len(self.names), self.layers, self.size)
        return {name: each[:, i].swapaxes(0, 1) for i, name in enumerate(self.names)}

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(tuple(parts)).permute(2, 0, 1, 3).flatten(1)

    @classmethod
    def sizes(cls, inputs: int, **arguments: Any) -> tuple[int, int, int]:
        size, layers = arguments["size"], arguments["layers"]
        return cls.gates * size * (inputs + size * (2 * layers - 1)), 4 * size * layers, size

    def _weights(self) -> list[list[Tensor]]:
        return [[self.cells[f"{name}_l{i}"] for name in _WEIGHTS] for i in range(self.layers)]

    def _step(self, x: Array, state: Array, weights: Sequence[Any]) -> tuple[Array, Array]:
        before, after = self._split(state), []
        for layer, (w_input, b_input, w_hidden, b_hidden) in enumerate(weights):
            own = before[layer :: self.layers]
            after.append(self.cell(x @ w_input.T + b_input, own[0] @ w_hidden.T + b_hidden, own))
            x = after[-1][0]
        parts = [part for each in zip(*after, strict=True) for part in each]
        return x, namespace(x).concatenate(parts, 1)

    def _split(self, x: Array) -> list[Array]:
        return [x[:, first : first + self.size] for first in range(0, x.shape[1], self.size)]


class GRU(Recurrent):
    """Gated recurrent units (Cho et al., 2014).

    Args:
        size: The width of each layer.
        layers: How many there are.
    """

    names, layer, gates = "h", nn.GRU, 3

    def cell(self, given: Array, hidden: Array, before: Sequence[Array]) -> tuple[Array, ...]:
        split = 2 * self.size
        reset, hold = self._split(_sigmoid(given[:, :split] + hidden[:, :split]))
        new = namespace(given).tanh(given[:, split:] + reset * hidden[:, split:])
        return (new + hold * (before[0] - new),)


class LSTM(Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997).

    Args:
        size: The width of each layer.
        layers: How many there are.
    """

    names, layer, gates = "hc", nn.LSTM, 4

    def cell(self, given: Array, hidden: Array, before: Sequence[Array]) -> tuple[Array, ...]:
        sums, tanh = given + hidden, namespace(given).tanh
        take, hold, _, give = self._split(_sigmoid(sums))
        cell = hold * before[1] + take * tanh(sums[:, 2 * self.size : 3 * self.size])
        return give * tanh(cell), cell


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * namespace(x).tanh(0.5 * x) if is_array(x) else x.sigmoid()
