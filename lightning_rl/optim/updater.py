"""Running a learner's updates: optimizers, schedules, the fast path and the running metrics."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.errors import RunError
from lightning_rl.optim.fast_path import FastPath
from lightning_rl.optim.optimizers import ROLE
from lightning_rl.optim.rules import has_rule
from lightning_rl.optim.schedules import Schedule
from lightning_rl.optim.step import GradientStep

Metrics = dict[str, Tensor]


class Updater:
    """What lies between an algorithm's `update` and the hardware, for one launch.

    Args:
        steps: One for each optimizer.
        rates: The learning rate of each role that a parameter group can have.
        schedules: Every schedule of the learner.
    """

    def __init__(
        self,
        steps: Sequence[GradientStep] = (),
        rates: Mapping[str, Schedule] | None = None,
        schedules: Sequence[Schedule] = (),
    ) -> None:
        self.steps = list(steps)
        self.fast_path = FastPath()
        self._schedules = [schedule for schedule in schedules if schedule.start != schedule.end]
        groups = [group for step in steps for group in step.optimizer.param_groups]
        following = [(g, rates[g[ROLE]]) for g in groups if rates and g.get(ROLE) in rates]
        self._rates = [(group, rate) for group, rate in following if rate.start != rate.end]
        self._totals: dict[str, list[float]] = {}

    def compile(
        self,
        weights: Sequence[Tensor],
        graphed: bool,
        all_agree: Callable[[bool], bool],
        obstacle: str | None = None,
    ) -> None:
        """Switch to the fast path, once weights and optimizers are restored, or say why not."""
        self.fast_path = FastPath(True, graphed, all_agree)
        if obstacle:
            return self.fast_path.give_up(obstacle)
        for step in self.steps:
            if not has_rule(step.optimizer):
                name = type(step.optimizer).__name__
                return self.fast_path.give_up(f"{name} does not compile; Adam and RMSprop do")
        for step in self.steps:
            step.prepare_to_compile()
        states = [state for step in self.steps for rule in step.rules for state in rule.states]
        self.fast_path.mutable = [*weights, *(x for state in states for x in state.values())]
        return None

    def advance(self, step: int) -> None:
        """Move every schedule to its value at `step`."""
        for schedule in self._schedules:
            schedule.advance(step)
        for group, rate in self._rates:
            group["lr"] = rate.at(step)
        if self.fast_path.compiled:
            unchanged = [rule.refresh() for own in self.steps for rule in own.rules]
            if not all(unchanged):
                self.fast_path.give_up("an optimizer setting other than its learning rate changed")

    def step_of(self, optimizer: Optimizer) -> GradientStep:
        """The step of one of the optimizers from `configure_optimizers`."""
        for step in self.steps:
            if step.optimizer is optimizer:
                return step
        raise RunError("optimize() got an optimizer that configure_optimizers() did not return.")

    def run(
        self, update: Callable[..., Any], step: int, *inputs: Any
    ) -> tuple[dict[str, float], Tensor | None]:
        """Make one update. Returns its metrics, and each sample's error if there are priorities."""
        names, stacked, errors = self.fast_path.run(update, *inputs)
        metrics = dict(zip(names, stacked.tolist(), strict=True))
        for name, value in metrics.items():
            if math.isfinite(value):
                self.note(name, value)
            elif name.endswith("loss"):
                raise RunError(
                    f"The {name} is {value} at step {step}. The last checkpoint is intact. Lower "
                    "model.learning_rate, set model.max_grad_norm, or normalize observations and "
                    "rewards."
                )
        return metrics, errors

    def note(self, name: str, value: float) -> None:
        """Add a value to a metric's running mean."""
        total = self._totals.get(name)
        if total is None:
            self._totals[name] = [value, 1]
        else:
            total[0] += value
            total[1] += 1

    def take_means(self) -> dict[str, float]:
        """The mean of each metric since the last call."""
        totals, self._totals = self._totals, {}
        return {name: total / count for name, (total, count) in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        """The metrics that have not been logged yet."""
        return {"totals": self._totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self._totals = state["totals"]
