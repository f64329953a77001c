"""Acting, step by step. Collection, evaluation, video and `predict` all go through here."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.envs.spaces import Leaves
from lightning_rl.networks.modes import evaluating, mode_dependent
from lightning_rl.policy.actions import Actions
from lightning_rl.policy.actors import Actor
from lightning_rl.policy.numpy_actor import NumpyActor
from lightning_rl.policy.observations import Preprocessor
from lightning_rl.policy.remembering import Remembering
from lightning_rl.transfers import Array, beside, is_array, is_host, upload

Behavior = Callable[[Leaves, Array], Array]
"""Chooses actions from observations, and from which of them start an episode."""


class Acting(Protocol):
    """What a player needs of a `Policy`."""

    preprocessor: Preprocessor
    encoder: nn.Module
    actor: Actor
    actions: Actions

    @property
    def memory(self) -> Remembering | None: ...

    def act(self, obs: Mapping[str, Tensor], state: Any, noise: Tensor | None) -> Any: ...

    def parameters(self) -> Iterator[nn.Parameter]: ...

    def buffers(self) -> Iterator[Tensor]: ...


def to_tensors(leaves: Leaves, device: torch.device) -> dict[str, Tensor]:
    """Arrays as tensors of the same type. Frames stay bytes until they are on the device."""
    return {name: upload(array, device) for name, array in leaves.items()}


class Player:
    """Runs a policy in evaluation mode over the steps of several environments.

    Args:
        policy: What acts.
        copies_weights: Whether it may act from a copy of a GPU's weights, which pays only if they
            seldom change.

    Attributes:
        state: `[env, size]`, which a policy with a memory carries from step to step.
        capture: Turns the policy's step into a CUDA graph, from the next `refresh` on.
    """

    def __init__(self, policy: Acting, copies_weights: bool = True) -> None:
        self.policy, self._copies_weights = policy, copies_weights
        self.capture: Callable[[Any], Callable[..., Any]] | None = None
        self._step: Callable[..., Any] = _step
        self._captured: list[int] = []
        self.state: Array | None = None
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

    def act(self, obs: Leaves, start: Array, rng: np.random.Generator | None) -> Array:
        """Actions as the network gives them: samples drawn from `rng`, or without it the best.

        `start` marks the first step of an episode. Arrays give an array, and tensors a tensor.
        """
        noise = None if rng is None else self.policy.actor.noise(len(start), rng)
        return self.act_with(obs, start, noise)

    def state_at(self, start: Array) -> Array:
        """The state from which the next action is chosen: zeros where an episode starts."""
        memory, state = self._memory, self.state
        assert memory is not None
        if state is None:
            state = np.zeros((len(start), memory.state_size), np.float32)
        return beside(state, start) * ~start[:, None]

    def act_with(self, obs: Leaves, start: Array, noise: Array | None) -> Array:
        """`act`, with random numbers like those of the actor's `noise`."""
        if self._shortcut is not None and not self._shortcut.network.has_its_weights():
            self._prepare()
        device, state = self._device, None if self._memory is None else self.state_at(start)
        if self._shortcut is not None and is_array(start):
            action, self.state = self._shortcut.act(obs, state, noise)
            return action
        state, drawn = (None if x is None else upload(x, device) for x in (state, noise))
        with torch.no_grad(), evaluating(self._modal):
            chosen, *after = self._step(self.policy, to_tensors(obs, device), state, drawn)
        self.state = beside(after[0], start) if after else None
        return beside(chosen, start)

    def follow(self, behavior: Behavior, obs: Leaves, start: Array) -> Array:
        """The action of `behavior`, which the memory takes for its own, however it was chosen."""
        before, memory = self.state, self._memory
        action = beside(behavior(obs, start), start)
        if memory is None:
            return action
        if self.state is before:
            self.act_with(obs, start, None)
        if memory.action_size:
            assert self.state is not None
            self.state[:, -memory.action_size :] = self.policy.actions.taken(action)
        return action

    def _prepare(self) -> None:
        policy = self.policy
        self._actor = actor = policy.actor
        self._encoder, self._memory = policy.encoder, policy.memory
        self._device = next(actor.parameters()).device
        is_stock = type(policy).act.__qualname__ == "Policy.act"
        reaches = self._copies_weights or is_host(self._device)
        plain = is_stock and reaches and NumpyActor.understands(policy)
        self._shortcut = NumpyActor(policy) if plain else None
        self._modal = [] if plain else [*mode_dependent(policy.encoder), *mode_dependent(actor)]
        if self.capture is not None:
            # A graph reads the memory in which the weights lay when it was captured.
            addresses = [x.data_ptr() for x in (*policy.parameters(), *policy.buffers())]
            if addresses != self._captured:
                self._step, self._captured = self.capture(_step), addresses


def _step(policy: Acting, obs: Mapping[str, Tensor], state: Any, noise: Any) -> tuple[Tensor, ...]:
    action, after = policy.act(obs, state, noise)
    return (action,) if after is None else (action, after)
