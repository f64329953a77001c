"""A memory that attends to the latest steps."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.errors import InputError
from lightning_rl.networks.memory import Memory, episode_numbers
from lightning_rl.validation import Count, Several, validated

_HIDDEN = -1e9


class Transformer(Memory):
    """Causal self-attention with pre-norm blocks, and a learned bias for each distance in time.

    Its state holds what each layer has read at the earlier steps, as in Transformer-XL (Dai et
    al., 2019), and which of those steps exist.

    Args:
        size: The width of each layer.
        steps: How many steps a layer attends to, with the present one.
        heads: Attention heads, which share `size`.
        layers: Each one reaches `steps` further back.
    """

    @validated()
    def __init__(
        self,
        inputs: int,
        size: Count = 64,
        steps: Several = 16,
        heads: Count = 4,
        layers: Count = 1,
    ) -> None:
        super().__init__()
        if size % heads:
            raise InputError(f"size: {size} does not divide into {heads} heads.")
        self.size, self.steps, self.reach = size, steps, layers * (steps - 1) + 1
        self.state_size = (steps - 1) * (layers * size + 1)
        self.embedding = nn.Linear(inputs, size)
        self.blocks = nn.ModuleList(_Block(size, steps, heads) for _ in range(layers))

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, state = self.unroll(x[None], state, None)
        return output[0], state

    def unroll(self, x: Tensor, state: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor]:
        time, earlier = x.shape[0], self.steps - 1
        state = state.unflatten(1, (earlier, -1))
        places = torch.arange(earlier + time, device=x.device)
        distance = places[earlier:, None] - places
        exists = torch.cat([state[..., 0] > 0, torch.ones_like(x[..., 0].T, dtype=torch.bool)], 1)
        visible = exists[:, None] & (distance >= 0) & (distance <= earlier)  # [batch, query, key]
        if start is not None:
            episode = episode_numbers(start, earlier).T
            visible = visible & (episode[:, earlier:, None] == episode[:, None])
        hidden, read = self.embedding(x.transpose(0, 1)), []
        for block, past in zip(self.blocks, state[..., 1:].split(self.size, 2), strict=True):
            read.append(torch.cat([past, hidden], 1))
            hidden = block(read[-1], distance.clamp(0, earlier), visible)
        kept = visible[:, -1, time:, None].float()
        state = torch.cat([kept, *(one[:, time:] * kept for one in read)], 2)
        return hidden.transpose(0, 1), state.flatten(1)

    @staticmethod
    def sizes(inputs: int, **arguments: Any) -> tuple[int, int, int]:
        size, layers = arguments["size"], arguments["layers"]
        return size * (inputs + 8 * size * layers), layers * size * arguments["steps"], size


class _Block(nn.Module):
    def __init__(self, size: int, steps: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(size)
        self.query, self.key, self.value, self.out = (nn.Linear(size, size) for _ in range(4))
        # Each head starts out near another distance, so that order shows from the first update.
        distances = torch.arange(float(steps))
        preferred = (steps ** (torch.arange(heads) / heads)).round()[:, None]
        self.bias = nn.Parameter(-(distances - preferred).abs() * 2 / preferred)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size)
        )

    def forward(self, x: Tensor, distance: Tensor, visible: Tensor) -> Tensor:
        """From `[batch, key, size]` to `[batch, query, size]`. The queries are the last keys."""
        time, normed = distance.shape[0], self.norm(x)
        query, key, value = (
            one.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for one in (self.query(normed[:, -time:]), self.key(normed), self.value(normed))
        )
        scores = query @ key.transpose(2, 3) * query.shape[3] ** -0.5 + self.bias[:, distance]
        weights = torch.where(visible[:, None], scores.float(), _HIDDEN).softmax(3)
        x = x[:, -time:] + self.out((weights @ value).transpose(1, 2).flatten(2))
        output: Tensor = x + self.perceptron(x)
        return output
