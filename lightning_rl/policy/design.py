"""The choices that make a policy."""

from dataclasses import dataclass
from typing import Any

from lightning_rl.networks.choice import NetworkChoice
from lightning_rl.networks.convolutions import Stack


@dataclass(frozen=True)
class PolicyDesign:
    """The choices that, with an `EnvSpec`, make a policy. A checkpoint stores both."""

    actor: str
    """`deterministic`, `squashed`, `greedy`, or `stochastic` (Gaussian or categorical)."""
    widths: list[int]
    activation: Any
    weight_init: str
    encoder: Any = None
    convolutions: Stack | None = None
    image_top: str = "relu"
    dueling: bool = False
    state_dependent_std: bool = False
    log_std_init: float = 0.0
    squash: bool = False
    lstm_size: int = 0
    lstm_layers: int = 1
    actor_network: Any = None
    image_norm: bool = False
    smooth_std: bool = False
    quantiles: int = 1
    noisy: bool = False
    sde: bool = False

    @property
    def network(self) -> NetworkChoice:
        """What makes the actor's network."""
        shared = (self.widths, self.activation, self.weight_init)
        return NetworkChoice("model.actor_network", self.actor_network, *shared)
