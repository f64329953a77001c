"""The metrics of updates, from the device to their running means."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.errors import RunError

Metrics = dict[str, Tensor]

_MOST_UNREAD = 4096


def packed(metrics: Mapping[str, Any], device: torch.device) -> tuple[tuple[str, ...], Tensor]:
    """An update's metrics as names and one tensor, which is one read for the host."""
    values = [torch.as_tensor(x, device=device).detach().float().mean() for x in metrics.values()]
    return tuple(metrics), torch.stack(values) if values else torch.zeros(0, device=device)


class RunningMeans:
    """Adds up the metrics of each update, and stops the run at a loss that is not finite.

    Args:
        deferred: Leave them on the device until `catch_up`, so that no update makes the host wait.

    Attributes:
        totals: The sum and the count of each metric that has been read.
    """

    def __init__(self, deferred: bool = False) -> None:
        self.totals: dict[str, list[float]] = {}
        self._deferred = deferred
        self._unread: list[tuple[Sequence[str], Tensor, int]] = []

    def add(self, names: Sequence[str], values: Tensor, step: int) -> Mapping[str, float]:
        """Take the metrics of an update at `step`, and return them by name."""
        if not self._deferred:
            numbers = values.tolist()
            self._count(names, numbers, step)
            return dict(zip(names, numbers, strict=True))
        self._unread.append((names, values, step))
        if len(self._unread) >= _MOST_UNREAD:
            self.catch_up()
        return _ReadOnDemand(names, values)

    def catch_up(self) -> None:
        """Read what is still on the device. Once it has raised, it always will."""
        if self._unread:
            numbers = iter(torch.cat([values for _, values, _ in self._unread]).tolist())
            for names, _, step in self._unread:
                self._count(names, [next(numbers) for _ in names], step)
            self._unread = []

    def note(self, name: str, value: float) -> None:
        """Add one value to a metric's mean."""
        total = self.totals.get(name)
        if total is None:
            self.totals[name] = [value, 1]
        else:
            total[0] += value
            total[1] += 1

    def take(self) -> dict[str, float]:
        """The mean of each metric since the last call."""
        self.catch_up()
        totals, self.totals = self.totals, {}
        return {name: total / count for name, (total, count) in totals.items()}

    def _count(self, names: Sequence[str], values: Sequence[float], step: int) -> None:
        for name, value in zip(names, values, strict=True):
            if math.isfinite(value):
                self.note(name, value)
            elif name.endswith("loss"):
                raise diverged(f"The {name} is {value}", step)


def diverged(symptom: str, step: int) -> RunError:
    """The error for a network whose numbers are no longer finite."""
    return RunError(
        f"{symptom} at step {step}. The last checkpoint is intact. Lower model.learning_rate, set "
        "model.max_grad_norm, or normalize observations and rewards."
    )


class _ReadOnDemand(Mapping[str, float]):
    def __init__(self, names: Sequence[str], values: Tensor) -> None:
        self._names, self._values = names, values

    @functools.cached_property
    def _numbers(self) -> dict[str, float]:
        return dict(zip(self._names, self._values.tolist(), strict=True))

    def __getitem__(self, name: str) -> float:
        return self._numbers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
