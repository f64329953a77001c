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

    def at(self, step: int) -> float:
        """The value after `step` steps."""
        if self.start == self.end:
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
        if self.start != self.end:
            self.tensor.fill_(self.at(step))
