"""Numbers that change with the step count."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rl.errors import InputError
from lightning_rl.validation import Count, NonNegative, Positive, checked, record_from

ScheduleLike = float | dict[str, Any]
"""A constant, or `{kind: linear | exponential | cosine, start, end, steps, every}`."""


class _Course(NamedTuple):
    kind: Literal["linear", "exponential", "cosine"] = "linear"
    start: Any = None
    end: Any = None
    steps: Count | None = None
    every: Count | None = None


class _Adaptation(NamedTuple):
    kind: Any = None
    start: NonNegative = 1e-3
    kl: Positive = 0.01
    min: Positive = 1e-5
    max: Positive = 1e-2


class Schedule(nn.Module):
    """Goes from `start` to `end` over `steps`, and stays there. `every` makes it a staircase.

    Attributes:
        horizon: Stands in for an omitted `steps`: the run's `max_steps` at its first launch.
        tensor: The current value, for use inside an update.
    """

    tensor: Tensor
    unread_by_updates = ("horizon", "kind", "steps", "every", "start", "end")

    def __init__(self, name: str, value: Any, values: Any = NonNegative) -> None:
        """`values` is the type of a constant, and of `start` and `end`."""
        super().__init__()
        if isinstance(value, Mapping):
            course = record_from(name, value, _Course)
        else:
            constant = checked(name, value, values)
            course = _Course(start=constant, end=constant)
        self.horizon, self.kind = 1, course.kind
        self.steps, self.every = course.steps, course.every or 1
        self.start: float = checked(f"{name}.start", course.start, values)
        self.end: float = checked(f"{name}.end", course.end, values)
        if self.kind == "exponential" and min(self.start, self.end) <= 0:
            raise InputError(f"{name}: an exponential schedule needs start and end above 0.")
        self.register_buffer("tensor", torch.tensor(self.start), persistent=False)

    @property
    def varies(self) -> bool:
        """Whether it is more than a constant."""
        return self.start != self.end

    def at(self, step: int) -> float:
        """The value after `step` steps."""
        if not self.varies:
            return self.start
        progress = (step - step % self.every) / (self.steps or self.horizon)
        if progress >= 1:
            return self.end
        if self.kind == "exponential":
            return float(self.start * (self.end / self.start) ** progress)
        if self.kind == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start + (self.end - self.start) * progress

    def advance(self, step: int) -> None:
        """Move `tensor` to its value after `step` steps."""
        if self.varies:
            self.tensor.fill_(self.at(step))


class AdaptiveRate(Schedule):
    """A learning rate that keeps the KL of an update near `kl` (Rudin et al., 2022).

    Its value is `tensor`, which an update changes without the host reading it.
    """

    def __init__(self, name: str, value: Any) -> None:
        given = record_from(name, value, _Adaptation)
        super().__init__(name, given.start)
        self.kl, self.lowest, self.highest = given.kl, given.min, given.max
        if not self.lowest <= self.start <= self.highest:
            raise InputError(
                f"{name}.start: must lie between `min` and `max`, {self.lowest:g} and "
                f"{self.highest:g}. Got {self.start:g}."
            )

    def adapt(self, kl: Tensor) -> None:
        """Divide by 1.5 if `kl` is over twice its target, and multiply if it is under half."""
        factor = torch.where(kl > 2 * self.kl, 1 / 1.5, torch.where(kl < self.kl / 2, 1.5, 1.0))
        self.tensor.copy_((self.tensor * factor).clamp(self.lowest, self.highest))
