"""An encoder with a memory behind it. A loss calls it like any other, on a batch's `obs`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_rl.networks.memory_choice import make_memory
from lightning_rl.policy.design import PolicyDesign
from lightning_rl.policy.observations import Observation
from lightning_rl.transfers import Array


class History(NamedTuple):
    """A batch's `obs` where the model has a memory: sequences, and each row's place in them.

    Attributes:
        steps: Prepared observations, `[sequence * time, ...]`.
        previous: `[sequence, time, size]`, the action that led to each, as `actions.taken` gives
            it. Zeros at an episode's first step.
        rows: `[batch]`, indices into `steps`.
        start: `[sequence, time]`, true where an episode starts. None if only at time 0.
        states: Those before time 0: the actor's, and any other. None for zeros.
    """

    steps: Observation
    previous: Tensor
    rows: Tensor
    start: Tensor | None = None
    states: tuple[Tensor, ...] | None = None

    @property
    def now(self) -> Observation:
        """The rows' own observations, which are what `obs` is without a memory."""
        if isinstance(self.steps, dict):
            return {name: x[self.rows] for name, x in self.steps.items()}
        return self.steps[self.rows]


Inputs = Observation | History


class Remembering(nn.Module):
    """The memory reads the encoder's features and the previous action.

    A policy's state is the memory's, followed by that action.

    Args:
        encoder: With `features` outputs. The actor's and the critic's may be the same module.
        design: Says which memory, and what it reads.
        action_size: That of `actions.taken`.
        role: Which of a `History`'s states is its own.

    Attributes:
        size: The number of features that it gives.
    """

    def __init__(
        self, encoder: nn.Module, features: int, design: PolicyDesign, action_size: int, role: int
    ) -> None:
        super().__init__()
        self.encoder, self.features, self.role = encoder, features, role
        self.action_size, self.bypass = action_size * design.previous_action, design.memory_bypass
        self.memory, outputs = make_memory(design.memory, features + self.action_size)
        self.size = outputs + features * self.bypass
        self.state_size = self.memory.state_size + self.action_size

    def forward(self, obs: Inputs) -> Tensor:
        """`[batch, size]`. Observations without a history count as their episodes' first."""
        if isinstance(obs, History):
            return self.recall(self.encoder(obs.steps), obs)
        return self.step(obs, None)[0]

    def recall(self, features: Tensor, history: History) -> Tensor:
        """`forward`, from the encoder's features of all the steps."""
        count, time = history.previous.shape[:2]
        if history.states is None:
            state = features.new_zeros(count, self.memory.state_size, dtype=torch.float32)
        else:
            state = history.states[self.role]
        start = None if history.start is None else history.start.T
        features = features.unflatten(0, (count, time)).transpose(0, 1)
        outputs = self.unroll(features, history.previous.transpose(0, 1), state, start)[0]
        return outputs[history.rows % time, history.rows // time]

    def unroll(
        self, features: Tensor, previous: Tensor, state: Tensor, start: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Over `[time, sequence, ...]`, from and to a state of the memory alone."""
        x = torch.cat([features, previous], 2) if self.action_size else features
        outputs, state = self.memory.unroll(x, state, start)
        return torch.cat([outputs, features], 2) if self.bypass else outputs, state

    def step(self, obs: Observation, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """From a policy's state, or None for zeros, to features and the memory's next state."""
        features, own = self.encoder(obs), self.memory.state_size
        if state is None:
            state = features.new_zeros(features.shape[0], self.state_size, dtype=torch.float32)
        x = torch.cat([features, state[:, own:]], 1) if self.action_size else features
        output, after = self.memory(x, state[:, :own])
        return torch.cat([output, features], 1) if self.bypass else output, after

    def parts(self, state: Array) -> dict[str, Array]:
        """A policy's state as `predict` and exported files have it, in named arrays."""
        own = self.memory.state_size
        action = {"action": state[:, own:]} if self.action_size else {}
        return self.memory.parts(state[:, :own]) | action

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Undo `parts`, from their values."""
        if not self.action_size:
            return self.memory.joined(parts)
        return torch.cat([self.memory.joined(parts[:-1]), parts[-1]], 1)
