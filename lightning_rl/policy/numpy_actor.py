"""A shortcut for plain perceptrons. On a few rows, calling modules costs more than the arithmetic.

`Policy.act` defines acting. This computes the same in NumPy, for the policies that it fully
understands, and for no other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_rl.envs.spaces import MASK, SEAT, Leaves
from lightning_rl.networks.memory import Window
from lightning_rl.networks.perceptron import MLP
from lightning_rl.networks.recurrent import GRU, LSTM
from lightning_rl.policy import actors
from lightning_rl.policy.encoders import Joined
from lightning_rl.policy.observations import Categories, Preprocessor, Vector

Stage = Callable[[np.ndarray], np.ndarray]

# An array is a quicker operand than a Python number, which NumPy must convert on every call.
_ZERO = np.array(0, np.float32)
_ACTIVATIONS: dict[type, Stage] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, _ZERO)}


class NumpyNetwork:
    """From raw `[batch, ...]` vectors to a perceptron's output.

    It holds views of CPU weights, which follow training, and copies of any others.
    """

    def __init__(self, preprocessor: Preprocessor, network: Any) -> None:
        self._sources: list[tuple[Any, str, Tensor, int]] = []
        self._network, self._layers = network, list(network)
        self._stages = [
            self._affine(layer) if isinstance(layer, nn.Linear) else _ACTIVATIONS[type(layer)]
            for layer in network
        ]
        self.features = self.converter(preprocessor.joined or preprocessor.parts[0])

    @staticmethod
    def understands(preprocessor: Preprocessor, encoder: nn.Module, network: Any) -> bool:
        """Whether the observation is one vector, and the network has only known layers."""
        one_vector = type(encoder) is nn.Flatten and type(preprocessor.parts[0]) is Vector
        return one_vector and NumpyNetwork.knows_layers(encoder, network)

    @staticmethod
    def knows_layers(encoder: nn.Module, network: Any) -> bool:
        """Whether the network is a plain perceptron, and no hook would be passed over."""
        return (
            type(network) in (MLP, nn.Sequential)
            and all(type(layer) is nn.Linear or type(layer) in _ACTIVATIONS for layer in network)
            and not any(map(_is_hooked, (encoder, network, *network)))
        )

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self.output(self.features(rows))

    def converter(self, part: Any) -> Stage:
        """What makes one of the preprocessor's leaves flat, and normalized or one-hot."""
        if type(part) is Categories:
            index, value = part.part.numpy(force=True), part.value.numpy(force=True)
            return lambda x: (x.reshape(len(x), -1)[:, index] == value).astype(np.float32)
        if (normalizer := part.normalizer) is None:
            return lambda x: x.astype(np.float32, copy=False).reshape(len(x), -1)
        shift, scale = (self.view(normalizer, name).reshape(1, -1) for name in ("shift", "scale"))
        low, high = (np.array(bound, np.float32) for bound in (-normalizer.clip, normalizer.clip))

        def normalized(x: np.ndarray) -> Any:
            flat = x.astype(np.float32, copy=False).reshape(len(x), -1)
            return np.minimum(np.maximum((flat - shift) * scale, low), high)

        return normalized

    def output(self, x: np.ndarray) -> np.ndarray:
        """The perceptron."""
        for stage in self._stages:
            x = stage(x)
        return x

    def view(self, module: Any, name: str) -> np.ndarray:
        """A module's parameter or buffer as an array, which `has_its_weights` then watches."""
        table = module._parameters if name in module._parameters else module._buffers
        self._sources.append((table, name, table[name], table[name].data_ptr()))
        array: np.ndarray = table[name].numpy(force=True)
        return array

    def has_its_weights(self) -> bool:
        """False once a weight, or its `data`, has been replaced by another tensor."""
        for table, name, tensor, address in self._sources:
            if table.get(name) is not tensor or tensor.data_ptr() != address:
                return False
        return True

    def follows(self, network: Any) -> bool:
        """Whether it still computes `network`. A copy of a GPU's weights never does for long."""
        return (
            network is self._network
            and list(network._modules.values()) == self._layers
            and not any(map(_is_hooked, (network, *self._layers)))
            and self._sources[0][2].is_cpu
            and self.has_its_weights()
        )

    def _affine(self, layer: nn.Linear) -> Stage:
        weight = self.view(layer, "weight").T
        if layer.bias is None:
            return lambda x: x.dot(weight)
        bias = self.view(layer, "bias")[None]
        return lambda x: x.dot(weight) + bias


class NumpyShortcut:
    """Keeps a `NumpyNetwork` for a network that may change between uses."""

    def __init__(self) -> None:
        self._kept: NumpyNetwork | None = None

    def of(
        self, preprocessor: Preprocessor, encoder: nn.Module, network: Any
    ) -> NumpyNetwork | None:
        """One that computes `network` as it is now, or None if it is not a plain perceptron."""
        if self._kept is None or not self._kept.follows(network):
            plain = NumpyNetwork.understands(preprocessor, encoder, network)
            self._kept = NumpyNetwork(preprocessor, network) if plain else None
        return self._kept


class NumpyActor:
    """`Policy.act` over a `NumpyNetwork`."""

    def __init__(self, policy: Any) -> None:
        preprocessor, actor = policy.preprocessor, policy.actor
        self.actor, self._memory, self._taken = actor, policy.memory, policy.actions.taken
        self.network = NumpyNetwork(preprocessor, actor.network)
        self._joined = list(preprocessor.joined.shapes) if preprocessor.joined else None
        parts, self._seat = (
            dict(zip(preprocessor.names, preprocessor.parts, strict=True)),
            preprocessor.seat,
        )
        names = () if self._joined else policy.inputs
        self._parts = [(name, self.network.converter(parts[name])) for name in names]
        self._choose = getattr(self, _CHOOSERS[type(actor)])
        free = getattr(actor, "log_std", None) is not None
        self._log_std = self.network.view(actor, "log_std")[None] if free else None
        self._remember = policy.memory and policy.memory.memory.in_numpy(self.network.view)

    @staticmethod
    def understands(policy: Any) -> bool:
        """Whether the actor and its memory are the package's own, around a plain perceptron."""
        preprocessor, encoder, actor = policy.preprocessor, policy.encoder, policy.actor
        if type(actor) not in _CHOOSERS:
            return False
        if policy.memory is not None:
            parts = (encoder, encoder.memory)
            if type(encoder.memory) not in (GRU, LSTM, Window) or any(map(_is_hooked, parts)):
                return False
            encoder = encoder.encoder
        flat = list(encoder.parts) if type(encoder) is Joined else [encoder]
        kinds = [type(part) for part in preprocessor.parts]
        is_plain = all(type(x) is nn.Flatten for x in flat) and {*kinds} <= {Vector, Categories}
        if joined := preprocessor.joined:
            is_plain &= policy.inputs == list(joined.shapes)
        return is_plain and NumpyNetwork.knows_layers(encoder, actor.network)

    def act(self, obs: Leaves, state: Any, noise: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """Actions for raw `[batch, ...]` leaves, and the next state."""
        count = len(next(iter(obs.values())))
        if self._joined is not None:
            rows = [obs[name].reshape(count, -1) for name in self._joined]
            features = self.network.features(np.concatenate(rows, 1))
        else:
            obs = obs if self._seat is None else {**obs, SEAT: np.full(count, self._seat)}
            parts = [convert(obs[name]) for name, convert in self._parts]
            features = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
        if (memory := self._memory) is None:
            return self._choose(self.network.output(features), obs.get(MASK), noise), None
        own = memory.state_size - memory.action_size
        x = np.concatenate([features, state[:, own:]], 1) if memory.action_size else features
        x, state = self._remember(x, state[:, :own])
        x = np.concatenate([x, features], 1) if memory.bypass else x
        action = self._choose(self.network.output(x), obs.get(MASK), noise)
        if memory.action_size:
            state = np.concatenate([state, self._taken(action)], 1, dtype=np.float32)
        return action, state

    def _deterministic(self, output: np.ndarray, mask: Any, noise: Any) -> Any:
        return np.tanh(output)

    def _gaussian(self, output: np.ndarray, mask: Any, noise: Any) -> Any:
        mean, log_std, actor = output, self._log_std, self.actor
        if log_std is None:
            mean, log_std = output[:, : actor.size], output[:, actor.size :] + actor.log_std_init
            log_std = log_std.clip(*actors.LOG_STD_RANGE)
        return mean if noise is None else mean + np.exp(log_std) * noise

    def _squashed(self, output: np.ndarray, mask: Any, noise: Any) -> Any:
        return np.tanh(self._gaussian(output, mask, noise))

    def _categorical(self, output: np.ndarray, mask: Any, noise: Any) -> Any:
        return self.actor.grid.highest(output if noise is None else output + noise, mask)

    def _greedy(self, output: np.ndarray, mask: Any, noise: Any) -> Any:
        scores = output if noise is None else np.where(np.isnan(noise), output, noise)
        return self.actor.grid.highest(scores, mask)


_CHOOSERS: dict[type, str] = {
    actors.DeterministicActor: "_deterministic",
    actors.GaussianActor: "_gaussian",
    actors.SquashedActor: "_squashed",
    actors.CategoricalActor: "_categorical",
    actors.GreedyActor: "_greedy",
}


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
