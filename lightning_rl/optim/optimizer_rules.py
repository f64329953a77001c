"""Optimizers and loss scaling, in a form that compiles into the update's graph.

A rule works on the stock optimizer's own state, so Lightning saves and restores it, and a run can
change between the compiled and the eager path. torch's functional forms compile too, but then
raise the decay rates to the step's power once for every element.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RAdam, RMSprop

_NEGLIGIBLE = 1e-30


class GroupRule:
    """One parameter group. The learning rate is a tensor, so a change does not recompile."""

    unread_by_updates = ("_lr",)

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], buffers: Sequence[str]) -> None:
        self.group = group
        self.parameters: list[Tensor] = list(group["params"])
        self.settings = _fixed(group)
        self._lr, self._follows_group = float(group["lr"]), True
        self.lr = torch.tensor(self._lr, device=self.parameters[0].device)
        self.states: list[dict[str, Tensor]] = []
        for parameter in self.parameters:
            state = optimizer.state[parameter]
            state["step"] = state.get("step", torch.tensor(0.0)).to(parameter.device)
            for name in buffers:
                state.setdefault(name, torch.zeros_like(parameter))
            self.states.append(state)

    def detach_rate(self) -> None:
        """Leave `lr` to the update itself, which then sets it before each step."""
        self._follows_group = False

    def refresh(self) -> bool:
        """Pick up the group's learning rate. False if another of its settings has changed."""
        if self._follows_group and self.group["lr"] != self._lr:
            self._lr = float(self.group["lr"])
            self.lr.fill_(self._lr)
        return all(self.group[key] == value for key, value in self.settings.items())

    def apply(self, gradients: Sequence[Tensor]) -> None:
        """Take one step."""
        raise NotImplementedError


class AdamRule(GroupRule):
    """Algorithm 1 of Kingma and Ba (2015), with L2 or decoupled weight decay."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        amsgrad = ["max_exp_avg_sq"] if group.get("amsgrad") else []
        super().__init__(optimizer, group, ["exp_avg", "exp_avg_sq", *amsgrad])

    def apply(self, gradients: Sequence[Tensor]) -> None:
        (beta1, beta2), decay = self.settings["betas"], self.settings["weight_decay"]
        step_size, correction, eps = self.factors(self.states[0]["step"].double() + 1)
        for parameter, gradient, state in zip(self.parameters, gradients, self.states, strict=True):
            if decay and self.settings["decoupled_weight_decay"]:
                parameter.mul_(1 - self.lr * decay)
            elif decay:
                gradient = gradient + decay * parameter
            state["step"].add_(1)
            mean = _follow(state["exp_avg"], gradient, beta1)
            square = _follow(state["exp_avg_sq"], gradient.square(), beta2)
            if self.settings.get("amsgrad"):
                square = state["max_exp_avg_sq"].clamp_(min=square)
            parameter.sub_(step_size * mean / (square.sqrt() * correction + eps))

    def factors(self, step: Tensor) -> tuple[Tensor, Tensor, Any]:
        """The a, b and c of the step `a * mean / (b * sqrt(square) + c)`."""
        first, second = (1 - _power(beta, step) for beta in self.settings["betas"])
        return (self.lr / first).float(), second.rsqrt().float(), self.settings["eps"]


class RAdamRule(AdamRule):
    """Algorithm 2 of Liu et al. (2020): momentum alone, until the variance can be trusted."""

    def factors(self, step: Tensor) -> tuple[Tensor, Tensor, Any]:
        step_size, correction, eps = super().factors(step)
        beta2 = self.settings["betas"][1]
        limit, power = 2 / (1 - beta2) - 1, _power(beta2, step)
        rho = limit - 2 * step * power / (1 - power)
        ratio = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        adapts = rho > 5
        step_size = step_size * torch.where(adapts, ratio.sqrt(), 1).float()
        return step_size, correction * adapts, torch.where(adapts, eps * correction, 1)


class RMSpropRule(GroupRule):
    """RMSprop, with the centering and momentum of Graves (2013)."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        optional = {"grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        super().__init__(optimizer, group, ["square_avg", *filter(optional.get, optional)])

    def apply(self, gradients: Sequence[Tensor]) -> None:
        alpha, decay = self.settings["alpha"], self.settings["weight_decay"]
        for parameter, gradient, state in zip(self.parameters, gradients, self.states, strict=True):
            if decay:
                gradient = gradient + decay * parameter
            state["step"].add_(1)
            square = _follow(state["square_avg"], gradient.square(), alpha)
            if self.settings["centered"]:
                # The mean vanishes with the square, or the variance would be negative, here and
                # in the stock optimizer that may take this state over.
                mean = _follow(state["grad_avg"], gradient, alpha).mul_(square != 0)
                square = (square - mean.square()).clamp(min=0)
            change = gradient / (square.sqrt() + self.settings["eps"])
            if self.settings["momentum"]:
                change = state["momentum_buffer"].mul_(self.settings["momentum"]).add_(change)
            parameter.sub_(self.lr * change)


class LossScale:
    """The dynamic loss scale of Micikevicius et al. (2018), on a `GradScaler`'s own tensors."""

    def __init__(self, scaler: Any, device: torch.device) -> None:
        scaler.scale(torch.zeros((), device=device))  # it makes its tensors at its first use
        self.factor: Tensor = scaler._scale
        self.good_steps: Tensor = scaler._growth_tracker
        self.growth, self.backoff = scaler.get_growth_factor(), scaler.get_backoff_factor()
        self.interval = scaler.get_growth_interval()

    def update(self, finite: Tensor) -> None:
        """Lower the scale after an overflow, and raise it after `interval` steps without one."""
        good = (self.good_steps + 1) * finite
        grown = self.factor * self.growth
        grown = torch.where((good == self.interval) & grown.isfinite(), grown, self.factor)
        self.factor.copy_(torch.where(finite, grown, self.factor * self.backoff))
        self.good_steps.copy_(good % self.interval)


_RULES: dict[type, Any] = {Adam: AdamRule, AdamW: AdamRule, RAdam: RAdamRule, RMSprop: RMSpropRule}


def has_rule(optimizer: Optimizer) -> bool:
    """Whether the optimizer can be part of a compiled update."""
    return type(optimizer) in _RULES and not any(g["maximize"] for g in optimizer.param_groups)


def make_rules(optimizer: Optimizer) -> list[GroupRule]:
    """A rule for each parameter group. This creates the state that a first step would."""
    return [_RULES[type(optimizer)](optimizer, group) for group in optimizer.param_groups]


def _follow(average: Tensor, value: Tensor, decay: float) -> Tensor:
    """Update a moving average in place, and round what has all but vanished to zero.

    The moments of a dead unit would otherwise decay into subnormal numbers and stay there. A CPU
    computes on those many times more slowly, so a run would slow down as it went on.
    """
    moved = average + (1 - decay) * (value - average)
    return average.copy_(torch.where(moved.abs() < _NEGLIGIBLE, 0.0, moved))


def _power(base: float, exponent: Tensor) -> Tensor:
    # The compiler computes an exponential once and stores it. It would inline a power.
    return (exponent * math.log(base)).exp() if base else torch.zeros_like(exponent)


def _fixed(group: dict[str, Any]) -> dict[str, Any]:
    names = ("betas", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "alpha")
    return {name: group[name] for name in (*names, "momentum", "centered") if name in group}
