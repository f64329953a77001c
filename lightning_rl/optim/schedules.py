"""Numbers that change with the step count."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl import checks
from lightning_rl.errors import InputError

ScheduleLike = float | dict[str, Any]
"""A constant, or `{kind: linear | exponential | cosine, start, end, steps, every}`."""

_KINDS = ("linear", "exponential", "cosine")


class Schedule(nn.Module):
    """Goes from `start` to `end` over `steps`, and stays there. `every` makes it a staircase.

    Attributes:
        horizon: Stands in for an omitted `steps`: the run's `max_steps` at its first launch.
        tensor: The current value, for use inside an update.
    """

    tensor: Tensor

    def __init__(self, name: str, value: Any, low: float = 0.0, high: float = math.inf) -> None:
        super().__init__()
        self.horizon = 1
        self.kind = "linear"
        self.steps: int | None = None
        self.every = 1
        if isinstance(value, Mapping):
            blank = {"kind": "linear", "start": None, "end": None, "steps": None, "every": None}
            fields = checks.options(name, value, blank)
            self.kind = checks.choice(f"{name}.kind", fields["kind"], _KINDS)
            self.start = checks.number(f"{name}.start", fields["start"], low, high)
            self.end = checks.number(f"{name}.end", fields["end"], low, high)
            self.steps = checks.optional_count(f"{name}.steps", fields["steps"])
            self.every = checks.optional_count(f"{name}.every", fields["every"]) or 1
            if self.kind == "exponential" and min(self.start, self.end) <= 0:
                raise InputError(f"{name}: an exponential schedule needs start and end above 0.")
        else:
            self.start = self.end = checks.number(name, value, low, high)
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
        defaults = {"kind": None, "start": 1e-3, "kl": 0.01, "min": 1e-5, "max": 1e-2}
        fields = checks.options(name, value, defaults)
        super().__init__(f"{name}.start", fields["start"])
        self.kl, self.lowest, self.highest = (
            checks.positive(f"{name}.{key}", fields[key]) for key in ("kl", "min", "max")
        )
        if not self.lowest <= self.start <= self.highest:
            raise InputError(
                f"{name}.start: must lie between `min` and `max`, {self.lowest:g} and "
                f"{self.highest:g}. Got {self.start:g}."
            )

    def adapt(self, kl: Tensor) -> None:
        """Divide by 1.5 if `kl` is over twice its target, and multiply if it is under half."""
        factor = torch.where(kl > 2 * self.kl, 1 / 1.5, torch.where(kl < self.kl / 2, 1.5, 1.0))
        self.tensor.copy_((self.tensor * factor).clamp(self.lowest, self.highest))
