"""From an observation to one vector of features."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rl import checks
from lightning_rl.errors import InputError, first_line
from lightning_rl.policy.networks import Layers
from lightning_rl.policy.observations import Observation, Preprocessor
from lightning_rl.settings.imports import component

Stack = list[list[int]]
"""For each convolution: channels, kernel, stride and padding."""

TOP_WIDTHS = {"relu": 512, "layer_norm": 50}
"""The width of the linear layer after the convolutions, for each `top` that has one."""

_NATURE = [[32, 8, 4, 0], [64, 4, 2, 0], [64, 3, 1, 0]]
_SMALL = [[16, 3, 1, 1], [32, 3, 1, 1]]
_NATURE_MIN_SIZE = 36


class ConvolutionLayer(NamedTuple):
    """One layer, with its input's channels and the `(channel, height, width)` of its output."""

    inputs: int
    kernel: int
    stride: int
    padding: int
    output: tuple[int, ...]


def convolution_plan(shape: tuple[int, ...], stack: Stack | None) -> list[ConvolutionLayer]:
    """The layers for `(channel, height, width)` images."""
    plan = []
    stack = stack or (_NATURE if min(shape[1:]) >= _NATURE_MIN_SIZE else _SMALL)
    for number, (width, kernel, stride, padding) in enumerate(stack, 1):
        channels, *sides = shape
        if kernel > min(sides) + 2 * padding:
            raise InputError(
                f"model.convolutions: layer {number} has a kernel of {kernel}, but its input "
                f"is {sides[0]}x{sides[1]}. Use a smaller kernel, smaller strides or padding."
            )
        shape = (width, *((side + 2 * padding - kernel) // stride + 1 for side in sides))
        plan.append(ConvolutionLayer(channels, kernel, stride, padding, shape))
    return plan


class Convolutions(nn.Module):
    """By default the network of Mnih et al. (2015), or two 3x3 layers for a smaller image.

    `top` says what follows: `none`, `relu` (512 units), or `layer_norm` (50 units, LayerNorm and
    tanh, as in Yarats et al., 2022).
    """

    def __init__(
        self, shape: tuple[int, ...], stack: Stack | None, top: str, layers: Layers
    ) -> None:
        super().__init__()
        self.convolutions, self.top = nn.Sequential(), nn.Sequential()
        plan = convolution_plan(shape, stack)
        for inputs, kernel, stride, padding, output in plan:
            convolution = nn.Conv2d(inputs, output[0], kernel, stride, padding)
            self.convolutions.extend([layers.initialized(convolution), nn.ReLU()])
        if width := TOP_WIDTHS.get(top):
            self.top.append(layers.initialized(nn.Linear(math.prod(plan[-1].output), width)))
            self.top.extend([nn.ReLU()] if top == "relu" else [nn.LayerNorm(width), nn.Tanh()])

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.top(self.convolutions(images).flatten(1))
        return features


class Joined(nn.Module):
    """Encodes each part of a nested observation, and joins the features."""

    def __init__(self, encoders: dict[str, nn.Module]) -> None:
        super().__init__()
        self.names = list(encoders)
        self.parts = nn.ModuleList(encoders.values())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        return torch.cat([part(obs[n]) for n, part in zip(self.names, self.parts, strict=True)], 1)


def checked_stack(setting: Any) -> Stack | None:
    """`model.convolutions`, with each layer's padding spelled out."""
    name = "model.convolutions"
    if setting is None:
        return None
    rows = setting if isinstance(setting, list | tuple) else []
    if not rows or not all(isinstance(row, list | tuple) and len(row) in (3, 4) for row in rows):
        raise InputError(
            f"{name}: expected [channels, kernel, stride] for each layer, such as "
            f"[[16, 8, 4], [32, 4, 2]], got {setting!r}."
        )
    return [
        [*(checks.count(name, size) for size in row[:3]), checks.count(name, [*row, 0][3], 0)]
        for row in rows
    ]


def make_encoder(
    preprocessor: Preprocessor, custom: Any, stack: Stack | None, image_top: str, layers: Layers
) -> tuple[nn.Module, int]:
    """The user's encoder or the stock one, and the number of its features."""
    space: Any = preprocessor.space
    boxes = dict(space) if preprocessor.nested else {preprocessor.names[0]: space}
    blank = {name: torch.zeros(2, *box.shape) for name, box in boxes.items()}
    probe: Observation = blank if preprocessor.nested else blank[preprocessor.names[0]]
    if stack and custom is not None:
        raise InputError(
            "model.convolutions: model.encoder replaces them. Set only one of the two."
        )
    if stack and not preprocessor.images:
        raise InputError("model.convolutions: the observations hold no image.")
    if custom is not None:
        return _custom_encoder(custom, space, probe)
    parts: dict[str, nn.Module] = {
        name: Convolutions(box.shape, stack, image_top, layers)
        if name in preprocessor.images
        else nn.Flatten()
        for name, box in boxes.items()
    }
    encoder = Joined(parts) if preprocessor.nested else parts[preprocessor.names[0]]
    with torch.no_grad():
        return encoder, encoder(probe).shape[1]


def _custom_encoder(custom: Any, space: Any, probe: Observation) -> tuple[nn.Module, int]:
    create, arguments = component("model.encoder", custom)
    try:
        encoder = create(space, **arguments)
        with torch.no_grad():
            features = encoder.eval()(probe)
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
    return encoder.train(), features.shape[1]
