"""Acting on NumPy arrays. Collection, evaluation, video and `predict` all go through here."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.envs.spaces import MASK, SINGLE, Leaves
from lightning_rl.policy.actors import Rng
from lightning_rl.policy.normalizer import CLIP
from lightning_rl.policy.observations import Vector

if TYPE_CHECKING:
    from lightning_rl.policy.policy import Policy

State = tuple[np.ndarray, np.ndarray]
"""An LSTM's hidden and cell state, each `[layer, env, size]`."""

_Stage = Callable[[np.ndarray], np.ndarray]
# An array is a quicker operand than a Python number, which NumPy must convert on every call.
_ZERO, _LOW, _HIGH = (np.array(x, np.float32) for x in (0, -CLIP, CLIP))
_ACTIVATIONS: dict[type, _Stage] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, _ZERO)}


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
        self._stages = _numpy_stages(self.policy)
        self.policy.actor.mirror()

    def act(self, obs: Leaves, start: np.ndarray, rng: Rng) -> np.ndarray:
        """Actions as the network gives them. `start` marks the first step of an episode."""
        if self._stages is None:
            output = self._through_torch(obs, start)
        else:
            output = obs[SINGLE].astype(np.float32, copy=False).reshape(len(start), -1)
            for stage in self._stages:
                output = stage(output)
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


def _numpy_stages(policy: "Policy") -> list[_Stage] | None:
    part, network = policy.preprocessor.parts[0], policy.actor.network
    if not (
        type(policy.encoder) is nn.Flatten
        and type(network) is nn.Sequential
        and isinstance(part, Vector)
        and policy.memory is None
        and all(type(layer) is nn.Linear or type(layer) in _ACTIVATIONS for layer in network)
    ):
        return None
    stages = [
        _affine(layer) if isinstance(layer, nn.Linear) else _ACTIVATIONS[type(layer)]
        for layer in network
    ]
    if part.normalizer is not None:
        shift = part.normalizer.shift.numpy(force=True).reshape(1, -1)
        scale = part.normalizer.scale.numpy(force=True).reshape(1, -1)
        stages.insert(0, lambda x: np.minimum(np.maximum((x - shift) * scale, _LOW), _HIGH))
    return stages


def _affine(layer: nn.Linear) -> _Stage:
    weight, bias = layer.weight.numpy(force=True).T, layer.bias.numpy(force=True)[None]
    return lambda x: x.dot(weight) + bias
