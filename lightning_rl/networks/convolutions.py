"""The convolutional network for images."""

import math
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_rl.errors import InputError
from lightning_rl.networks.perceptron import initialized
from lightning_rl.validation import Count, Whole, checked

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
    tanh, as in Yarats et al., 2022). `normalized` standardizes each convolution's whole output.
    `features` puts a ReLU layer of that width in place of the `top`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        stack: Stack | None,
        top: str,
        weight_init: str,
        normalized: bool = False,
        features: int | None = None,
    ) -> None:
        super().__init__()
        self.convolutions, self.top = nn.Sequential(), nn.Sequential()
        plan = convolution_plan(shape, stack)
        for inputs, kernel, stride, padding, output in plan:
            convolution = nn.Conv2d(inputs, output[0], kernel, stride, padding)
            norm = [nn.GroupNorm(1, output[0])] if normalized else []
            self.convolutions.extend([initialized(convolution, weight_init), *norm, nn.ReLU()])
        if width := features or TOP_WIDTHS.get(top):
            self.top.append(initialized(nn.Linear(math.prod(plan[-1].output), width), weight_init))
            is_plain = features or top == "relu"
            self.top.extend([nn.ReLU()] if is_plain else [nn.LayerNorm(width), nn.Tanh()])

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.top(self.convolutions(images).flatten(1))
        return features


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
        [*(checked(name, size, Count) for size in row[:3]), checked(name, [*row, 0][3], Whole)]
        for row in rows
    ]
