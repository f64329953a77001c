"""Optimizers made from the `model` settings."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_rl.config.imports import component
from lightning_rl.errors import InputError, first_line
from lightning_rl.optim.schedules import AdaptiveRate, Schedule, ScheduleLike

ROLE = "name"
"""The key of a parameter group that says which learning rate it follows, `actor` or `critic`."""

_RATES = {"actor": "learning_rate", "critic": "critic_learning_rate"}
_OWN_SETTINGS = {"lr": "model.learning_rate", "weight_decay": "model.weight_decay"}
_MOMENTS: dict[type, int] = {
    **dict.fromkeys((torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam), 2),
    torch.optim.RMSprop: 1,
}


class OptimizerFactory(nn.Module):
    """Checks `model.optimizer` and the learning rates at once, and makes optimizers later.

    Args:
        setting: `model.optimizer`.
        adapts: Whether the update can adapt a learning rate.

    Attributes:
        moments: How many numbers the optimizer is known to keep for each weight.
    """

    def __init__(self, setting: Any, adapts: bool = False) -> None:
        super().__init__()
        self._rates, self._adapts = nn.ModuleDict(), adapts
        self._decays: dict[str, float] = {}
        self._create, self._arguments = component("model.optimizer", setting, "torch.optim")
        for key, instead in _OWN_SETTINGS.items():
            if key in self._arguments:
                raise InputError(f"model.optimizer.init_args.{key}: set {instead} instead.")
        if "betas" in self._arguments and isinstance(self._arguments["betas"], list):
            self._arguments["betas"] = tuple(map(float, self._arguments["betas"]))
        try:
            made = self._create([nn.Parameter(torch.zeros(1, 1))], lr=1e-3, **self._arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"model.optimizer: {first_line(error)}.") from error
        if not isinstance(made, Optimizer) or isinstance(made, torch.optim.LBFGS):
            raise InputError(f"model.optimizer: {type(made).__name__} cannot be used. Try Adam.")
        self._takes_decay = "weight_decay" in made.defaults
        self.moments = _MOMENTS.get(type(made), 0)

    def configure(self, role: str, rate: ScheduleLike | None, decay: float | None) -> None:
        """Take the settings of `actor` or `critic`. None leaves the critic with the actor's."""
        name = f"model.{_RATES[role]}"
        if isinstance(rate, Mapping) and str(rate.get("kind")).lower() == "adaptive":
            if not self._adapts:
                raise InputError(f"{name}.kind: adaptive follows the KL, which needs PPO.")
            self._rates[role] = AdaptiveRate(name, rate)
        elif rate is not None or role == "actor":
            self._rates[role] = Schedule(name, rate)
        if decay is not None:
            self._decays[role] = decay

    def rate(self, role: str) -> Schedule:
        """The learning rate of `actor` or `critic`."""
        schedule = self._rates[role if role in self._rates else "actor"]
        assert isinstance(schedule, Schedule)
        return schedule

    def rates_by_setting(self) -> dict[str, Schedule]:
        """The learning rates that were given."""
        return {_RATES[role]: self.rate(role) for role in self._rates}

    def logged_rates(self, groups: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        """Where those stand in parameter groups."""
        return {_RATES[g[ROLE]]: float(g["lr"]) for g in groups if g.get(ROLE, "") in self._rates}

    def make(self, roles: Mapping[str, Iterable[nn.Parameter]]) -> Optimizer:
        """An optimizer with a group for each role, which has its own learning rate and decay."""
        listed: list[dict[str, Any]] = [
            {
                ROLE: role,
                "params": trained,
                "lr": self.rate(role).start,
                "weight_decay": self._decays.get(role, self._decays["actor"]),
            }
            for role, weights in roles.items()
            if (trained := [weight for weight in weights if weight.requires_grad])
        ]
        if not self._takes_decay and any(group["weight_decay"] for group in listed):
            raise InputError("model.weight_decay: this optimizer has no weight decay.")
        arguments = dict(self._arguments)
        on_cpu = listed[0]["params"][0].device.type == "cpu"
        if self._create in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in arguments:
            arguments.setdefault("fused", on_cpu or None)
        optimizer: Optimizer = self._create(listed, lr=listed[0]["lr"], **arguments)
        optimizer.register_load_state_dict_pre_hook(_keep_settings)
        return optimizer


def _keep_settings(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A resume restores moments. The settings and the device are those of the new launch."""
    pairs = zip(optimizer.param_groups, saved["param_groups"], strict=True)
    return {
        **saved,
        "param_groups": [{**old, **new, "params": old["params"]} for new, old in pairs],
    }
