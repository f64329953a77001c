"""Acting on NumPy arrays. Collection, evaluation, video and `predict` all go through here."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.envs.spaces import Leaves
from lightning_rl.networks.lstm import Memory
from lightning_rl.networks.modes import evaluating, mode_dependent
from lightning_rl.policy.actions import ContinuousActions, DiscreteActions
from lightning_rl.policy.actors import Actor
from lightning_rl.policy.numpy_actor import NumpyActor
from lightning_rl.policy.observations import Preprocessor

State = tuple[np.ndarray, np.ndarray]
"""An LSTM's hidden and cell state, each `[layer, env, size]`."""


class Acting(Protocol):
    """What a player needs of a `Policy`."""

    preprocessor: Preprocessor
    encoder: nn.Module
    memory: Memory | None
    actor: Actor
    actions: ContinuousActions | DiscreteActions

    def act(self, obs: Mapping[str, Tensor], state: Any, noise: Tensor | None) -> Any: ...


def to_tensors(leaves: Leaves, device: torch.device) -> dict[str, Tensor]:
    """Arrays as tensors of the same type. Frames stay bytes until they are on the device."""
    return {name: torch.from_numpy(array).to(device) for name, array in leaves.items()}


class Player:
    """Runs a policy in evaluation mode over the steps of several environments.

    Attributes:
        state: The LSTM's, which it carries from step to step.
    """

    def __init__(self, policy: Acting) -> None:
        self.policy = policy
        self.state: State | None = None
        self._prepare()

    def refresh(self) -> None:
        """Pick up what an update has changed: layers, or weights that are not on the CPU."""
        shortcut, actor = self._shortcut, self.policy.actor
        if (
            shortcut is None
            or actor is not self._actor
            or self.policy.encoder is not self._encoder
            or not shortcut.network.follows(actor.network)
        ):
            self._prepare()

    def act(self, obs: Leaves, start: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Actions as the network gives them: samples drawn from `rng`, or without it the best.

        `start` marks the first step of an episode.
        """
        if self._shortcut is not None and not self._shortcut.network.has_its_weights():
            self._prepare()
        noise = None if rng is None else self._actor.noise(len(start), rng)
        if self._shortcut is not None:
            return self._shortcut.act(obs, noise)
        memory, device, state = self.policy.memory, self._device, None
        if memory is not None:
            before = self.state or memory.blank(len(start))
            state = tuple(torch.from_numpy(x * ~start[:, None]).to(device) for x in before)
        drawn = None if noise is None else torch.from_numpy(noise).to(device)
        with torch.no_grad(), evaluating(self._modal):
            action, after = self.policy.act(to_tensors(obs, device), state, drawn)
        if memory is not None:
            self.state = (after[0].numpy(force=True), after[1].numpy(force=True))
        found: np.ndarray = action.numpy(force=True)
        return found

    def _prepare(self) -> None:
        policy = self.policy
        self._actor = actor = policy.actor
        self._encoder = policy.encoder
        parts = (policy.preprocessor, policy.encoder, actor)
        is_stock = type(policy).act.__qualname__ == "Policy.act"
        plain = is_stock and policy.memory is None and NumpyActor.understands(*parts)
        self._shortcut = NumpyActor(policy.preprocessor, actor) if plain else None
        if not plain:
            self._device = next(actor.parameters()).device
            self._modal = [*mode_dependent(policy.encoder), *mode_dependent(actor)]
