"""The choices that make a policy."""

from dataclasses import dataclass, replace
from typing import Any

from lightning_rl.config.plain_values import plain
from lightning_rl.config.trust import is_stock
from lightning_rl.envs.spec import SCALING, EnvSpec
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
    memory: Any = None
    previous_action: bool = True
    memory_bypass: bool = True
    actor_network: Any = None
    image_norm: bool = False
    smooth_std: bool = False
    quantiles: int = 1
    noisy: bool = False
    sde: bool = False
    image_features: int | None = None
    """The width of the layer after the convolutions, in place of what `image_top` gives."""

    @property
    def network(self) -> NetworkChoice:
        """What makes the actor's network."""
        shared = (self.widths, self.activation, self.weight_init)
        return NetworkChoice("model.actor_network", self.actor_network, *shared)


_SETTINGS = {
    "widths": "model.net_arch",
    "activation": "model.activation",
    "convolutions": "model.convolutions",
    "image_features": "model.image_features",
    "squash": "model.squash",
    "memory": "model.memory",
    "previous_action": "model.previous_action",
    "memory_bypass": "model.memory_bypass",
    "normalize_obs": "data.normalize_obs",
    "normalize_images": "data.normalize_images",
    "clip_obs": "data.clip_obs",
    "norm_obs_keys": "data.norm_obs_keys",
}


def built_like(
    description: dict[str, Any], spec: EnvSpec, design: PolicyDesign
) -> tuple[EnvSpec, PolicyDesign, dict[str, Any]]:
    """A spec and a design with a described policy's layers, and the settings that this changes.

    Only numbers and stock names carry over, so that no code of a checkpoint's choice is imported.
    """
    source = PolicyDesign(**description["design"])
    names = ["widths", "image_top", "image_norm", "image_features"]
    names += ["convolutions"] * (design.encoder is None)
    names += ["activation"] * _is_stock("model.activation", source.activation)
    names += ["memory"] * _is_stock("model.memory", source.memory)
    names += ["previous_action", "memory_bypass"] * (source.memory is not None)
    layers = {name: getattr(source, name) for name in names}
    if design.actor == "stochastic":
        layers["squash"] = source.squash or source.actor in ("deterministic", "squashed")
    trained = EnvSpec.rebuild(description["spec"])
    scaling = {name: getattr(trained, name) for name in SCALING if name != "normalize_reward"}
    before = plain(vars(design)) | vars(spec)
    changes = {
        _SETTINGS[name]: value
        for name, value in (layers | scaling).items()
        if name in _SETTINGS and value != before[name]
    }
    return replace(spec, **scaling), replace(design, **layers), changes


def _is_stock(setting: str, component: Any) -> bool:
    name = component.get("class_path") if isinstance(component, dict) else component
    return is_stock(setting, str(name))
