"""Acting on NumPy arrays. Collection, evaluation, video and `predict` all go through here."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.spaces import MASK, SINGLE, Leaves
from lightning_rl.policy.actors import Rng
from lightning_rl.policy.mirror import mirror

if TYPE_CHECKING:
    from lightning_rl.policy.policy import Policy

State = tuple[np.ndarray, np.ndarray]
"""An LSTM's hidden and cell state, each `[layer, env, size]`."""


def to_tensors(leaves: Leaves, device: torch.device) -> dict[str, Tensor]:
    """Arrays as tensors of the same type. Frames stay bytes until they are on the device."""
    return {name: torch.from_numpy(array).to(device) for name, array in leaves.items()}


class Player:
    """Runs a policy over the steps of several environments, and carries its LSTM state.

    A plain perceptron is evaluated in NumPy, on views of the policy's own weights: calling
    modules would cost more than a step of most environments.
    """

    def __init__(self, policy: "Policy") -> None:
        self.policy = policy
        self.state: State | None = None
        self._device = next(policy.parameters()).device
        self._choose = policy.actor.choose
        self._mirror()
        # Dropout and BatchNorm act differently in training, and only a user's encoder has them.
        self._modal = policy.design.encoder is not None

    def refresh(self) -> None:
        """Pick up new weights. Views of CPU weights follow by themselves."""
        if self._device.type != "cpu":
            self._mirror()

    def _mirror(self) -> None:
        self._network = mirror(self.policy, self.policy.actor.network)
        self.policy.actor.mirror()

    def act(self, obs: Leaves, start: np.ndarray, rng: Rng) -> np.ndarray:
        """Actions as the network gives them. `start` marks the first step of an episode."""
        network = self._network
        output = self._through_torch(obs, start) if network is None else network(obs[SINGLE])
        return self._choose(output, obs.get(MASK), rng)

    def _through_torch(self, obs: Leaves, start: np.ndarray) -> np.ndarray:
        policy, device = self.policy, self._device
        switch = self._modal and policy.encoder.training
        if switch:
            policy.encoder.eval()
        try:
            with torch.no_grad():
                features = policy.encoder(policy.preprocessor(to_tensors(obs, device)))
                if policy.memory is not None:
                    h, c = self.state or policy.memory.blank(len(start))
                    state = tuple(torch.from_numpy(x * ~start[:, None]).to(device) for x in (h, c))
                    features, after = policy.memory(features, state)
                    self.state = (after[0].numpy(force=True), after[1].numpy(force=True))
                output: np.ndarray = policy.actor.network(features).float().numpy(force=True)
        finally:
            if switch:
                policy.encoder.train()
        return output
