"""From an observation to one vector of features."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lightning_rl.config.imports import component
from lightning_rl.errors import InputError, first_line
from lightning_rl.networks.convolutions import Convolutions
from lightning_rl.networks.modes import evaluating
from lightning_rl.policy.design import PolicyDesign
from lightning_rl.policy.observations import Observation, Preprocessor


class Joined(nn.Module):
    """Encodes each part of a nested observation, and joins the features."""

    def __init__(self, encoders: dict[str, nn.Module]) -> None:
        super().__init__()
        self.names = list(encoders)
        self.parts = nn.ModuleList(encoders.values())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        # Over hundreds of keys, the calls of `Flatten` would cost more than the network.
        features = [
            obs[name].flatten(1) if type(part) is nn.Flatten else part(obs[name])
            for name, part in zip(self.names, self.parts, strict=True)
        ]
        return torch.cat(features, 1)


class OnlyKeys(nn.Module):
    """Hands a user's encoder just the parts of a nested observation that it may see."""

    def __init__(self, encoder: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.encoder, self.names = encoder, names

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        features: Tensor = self.encoder({name: obs[name] for name in self.names})
        return features


def make_encoder(
    preprocessor: Preprocessor, design: PolicyDesign, names: list[str]
) -> tuple[nn.Module, int]:
    """The user's encoder or the stock one over the leaves `names`, and its number of features."""
    whole: Any = preprocessor.space
    boxes = {name: whole[name] if preprocessor.nested else whole for name in names}
    blank = {name: torch.zeros(2, *box.shape) for name, box in boxes.items()}
    probe: Observation = blank if preprocessor.nested else blank[names[0]]
    if design.convolutions and design.encoder is not None:
        raise InputError(
            "model.convolutions: model.encoder replaces them. Set only one of the two."
        )
    if design.convolutions and not preprocessor.images:
        raise InputError("model.convolutions: the observations hold no image.")
    if design.encoder is not None:
        space = spaces.Dict(list(boxes.items())) if preprocessor.nested else whole
        custom, size = _custom_encoder(design.encoder, space, probe)
        return custom if names == preprocessor.names else OnlyKeys(custom, names), size
    parts: dict[str, nn.Module] = {
        name: Convolutions(
            box.shape,
            design.convolutions,
            design.image_top,
            design.weight_init,
            design.image_norm,
            design.image_features,
        )
        if name in preprocessor.images
        else nn.Flatten()
        for name, box in boxes.items()
    }
    encoder = Joined(parts) if preprocessor.nested else parts[names[0]]
    with torch.no_grad():
        return encoder, encoder(probe).shape[1]


def _custom_encoder(custom: Any, space: Any, probe: Observation) -> tuple[nn.Module, int]:
    create, arguments = component("model.encoder", custom)
    try:
        encoder = create(space, **arguments)
        with torch.no_grad(), evaluating(encoder):
            features = encoder(probe)
    except Exception as error:
        raise InputError(
            f"model.encoder: failed on {space}: {type(error).__name__}: {first_line(error)}. It is "
            "built as Encoder(observation_space, **init_args), and called on a batch."
        ) from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        raise InputError(
            "model.encoder: must return a [batch, features] tensor. For a batch of 2 it returned "
            f"{tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__}."
        )
    return encoder, features.shape[1]
