"""Plain perceptrons in NumPy. On a few rows, calling modules costs more than their arithmetic."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from torch import nn

from lightning_rl.policy.normalizer import CLIP
from lightning_rl.policy.observations import Vector

if TYPE_CHECKING:
    from lightning_rl.policy.policy import Policy

Mirror = Callable[[np.ndarray], np.ndarray]

# An array is a quicker operand than a Python number, which NumPy must convert on every call.
_ZERO, _LOW, _HIGH = (np.array(x, np.float32) for x in (0, -CLIP, CLIP))
_ACTIVATIONS: dict[type, Mirror] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, _ZERO)}


def mirror(policy: "Policy", network: nn.Module) -> Mirror | None:
    """From raw `[batch, ...]` vectors to the output of a network on the policy's features.

    It holds views of CPU weights, which follow training, and copies of any others. None if the
    observations, the encoder or the network are not plain.
    """
    part = policy.preprocessor.parts[0]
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

    def run(rows: np.ndarray) -> np.ndarray:
        output = rows.astype(np.float32, copy=False).reshape(len(rows), -1)
        for stage in stages:
            output = stage(output)
        return output

    return run


def _affine(layer: nn.Linear) -> Mirror:
    weight, bias = layer.weight.numpy(force=True).T, layer.bias.numpy(force=True)[None]
    return lambda x: x.dot(weight) + bias
