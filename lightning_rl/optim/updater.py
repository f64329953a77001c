"""Running a learner's updates: optimizers, schedules, the fast path and the running metrics."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl.errors import RunError
from lightning_rl.optim.fast_path import FastPath
from lightning_rl.optim.metrics import RunningMeans
from lightning_rl.optim.optimizer_rules import GroupRule, has_rule
from lightning_rl.optim.optimizers import ROLE
from lightning_rl.optim.schedules import AdaptiveRate, Schedule
from lightning_rl.optim.step import GradientStep

_UPDATES_PER_GRAPH = 16


class Updater:
    """What lies between an algorithm's `update` and the hardware, for one launch.

    Args:
        steps: One for each optimizer.
        rates: The learning rate of each role that a parameter group can have.
        schedules: Every schedule of the learner.
        defers_reads: Whether the loop stays on the device, so that metrics are read only when they
            are logged or the run is saved. That is so on a GPU, and with a tensor environment.
        critic_warmup: The step until which the actor's learning rate is 0. Its optimizer's moments
            fill meanwhile, so that its first steps are no larger than later ones.
    """

    def __init__(
        self,
        steps: Sequence[GradientStep] = (),
        rates: Mapping[str, Schedule] | None = None,
        schedules: Sequence[Schedule] = (),
        defers_reads: bool = False,
        critic_warmup: int = 0,
    ) -> None:
        self.steps, self.defers_reads = list(steps), defers_reads
        self._warmup, self.warming = critic_warmup, critic_warmup > 0
        self._adapted_rules: list[tuple[GroupRule, AdaptiveRate]] = []
        self.fast_path = FastPath()
        self._schedules = [schedule for schedule in schedules if schedule.start != schedule.end]
        groups = [group for step in steps for group in step.optimizer.param_groups]
        following = [(g, rates[g[ROLE]]) for g in groups if rates and g.get(ROLE) in rates]
        self._rates = [
            (group, rate)
            for group, rate in following
            if rate.start != rate.end or (critic_warmup and group[ROLE] == "actor")
        ]
        self._adaptive = [(g, rate) for g, rate in following if isinstance(rate, AdaptiveRate)]
        self._adapted = list(dict.fromkeys(rate for _, rate in self._adaptive))
        for rate in self._adapted:
            rate.tensor.fill_(rate.start)
        # For an adaptive rate, which the graph sets: 0 during the warm-up, and 1 after it.
        self._actor_moves = torch.ones_like(self._adapted[0].tensor) if self._adapted else None
        self.means = RunningMeans(defers_reads)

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
                return self.fast_path.give_up(
                    f"{name} does not compile; Adam, RAdam and RMSprop do"
                )
        for step in self.steps:
            step.prepare_to_compile()
        for rule in (rule for step in self.steps for rule in step.rules):
            for group, rate in self._adaptive:
                if rule.group is group:
                    rule.detach_rate()
                    self._adapted_rules.append((rule, rate))
        self.fast_path.mutable = [*weights, *(x for step in self.steps for x in step.state)]
        return None

    def advance(self, step: int) -> None:
        """Move every schedule to its value at `step`."""
        for schedule in self._schedules:
            schedule.advance(step)
        self.warming = step < self._warmup
        if self._warmup and self._actor_moves is not None:
            self._actor_moves.fill_(not self.warming)
        for group, rate in self._rates:
            group["lr"] = self._unless_held(group, rate.at(step))
        if self.fast_path.direct is not None:
            self.fast_path.direct.begin_batch()
        if self.fast_path.compiled:
            unchanged = [rule.refresh() for own in self.steps for rule in own.rules]
            if not all(unchanged):
                self.fast_path.give_up("an optimizer setting other than its learning rate changed")

    @contextlib.contextmanager
    def held_in_critic_warmup(self, *actor: nn.Module) -> Iterator[None]:
        """In the critic's warm-up, undo what moves without a learning rate, as BatchNorm does."""
        held = [x for part in actor for x in part.buffers()] if self.warming else []
        held += actor[0].parameters() if held else ()
        before = [x.detach().clone() for x in held]
        yield
        for x, old in zip(held, before, strict=True):
            x.detach().copy_(old)

    def adapt_rates(self, kl: Tensor) -> None:
        """From inside an update, before its step: let each adaptive learning rate answer `kl`."""
        if (moves := self._actor_moves) is None:
            return
        (shared,) = self.steps[0].averaged([kl])  # or the ranks' weights would drift apart
        for rate in self._adapted:
            rate.adapt(torch.where(moves > 0, shared, rate.kl))
        for rule, rate in self._adapted_rules:
            rule.lr.copy_(rate.tensor * moves if rule.group[ROLE] == "actor" else rate.tensor)
        if not torch.compiler.is_compiling():
            self._read_rates()

    def groups(self) -> list[dict[str, Any]]:
        """Every optimizer's parameter groups, with their present learning rates."""
        self._read_rates()
        return [group for step in self.steps for group in step.optimizer.param_groups]

    def _read_rates(self) -> None:
        """Tell the optimizers' groups where the adaptive learning rates stand."""
        for group, rate in self._adaptive:
            group["lr"] = self._unless_held(group, float(rate.tensor))

    def _unless_held(self, group: dict[str, Any], rate: float) -> float:
        return 0.0 if self.warming and group[ROLE] == "actor" else rate

    def step_of(self, optimizer: Optimizer) -> GradientStep:
        """The step of one of the optimizers from `configure_optimizers`."""
        for step in self.steps:
            if step.optimizer is optimizer:
                return step
        raise RunError("optimize() got an optimizer that configure_optimizers() did not return.")

    def run(
        self, update: Callable[..., Any], step: int, *inputs: Any
    ) -> tuple[Mapping[str, float], Any]:
        """Call a feed's method, which gives `packed` metrics and one more result. Returns both."""
        names, values, result = self.fast_path.run(update, *inputs)
        return self.means.add(names, values, step), result

    def run_each(
        self, update: Callable[..., Any], step: int, rows: Tensor, flags: Sequence[bool]
    ) -> None:
        """Call `update(row, flag)` for each pair. On a GPU, several calls make one graph."""
        size = _UPDATES_PER_GRAPH if self.fast_path.graphed else 1
        for first in range(0, len(flags), size):
            inputs = (rows[first : first + size], tuple(flags[first : first + size]))
            names, values = self.fast_path.run(update, *inputs, loop=_for_each_row)
            self.means.add(names, values, step)

    def state_dict(self) -> dict[str, Any]:
        """The metrics that have not been logged yet, and the adaptive learning rates."""
        self.means.catch_up()
        rates = [[rate.start, float(rate.tensor)] for rate in self._adapted]
        return {"totals": self.means.totals, "rates": rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self.means.totals = state["totals"]
        for rate, (start, value) in zip(self._adapted, state["rates"], strict=False):
            if rate.start == start:  # or else the user has asked for another
                rate.tensor.fill_(value)


def _for_each_row(update: Callable[..., Any]) -> Callable[..., Any]:
    def updates(owner: Any, rows: Tensor, flags: Sequence[bool]) -> tuple[list[str], Tensor]:
        results = [update(owner, row, flag) for row, flag in zip(rows, flags, strict=True)]
        names = [name for result in results for name in result[0]]
        return names, torch.cat([result[1] for result in results])

    return updates
