"""Optimizers made from the `model` settings."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_rl.config.imports import component
from lightning_rl.errors import InputError, first_line

ROLE = "name"
"""The key of a parameter group that says which learning rate it follows, `actor` or `critic`."""

_OWN_SETTINGS = {"lr": "model.learning_rate", "weight_decay": "model.weight_decay"}
_MOMENTS: dict[type, int] = {
    **dict.fromkeys((torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam), 2),
    torch.optim.RMSprop: 1,
}


class OptimizerFactory:
    """Checks `model.optimizer` at once, and builds it later.

    Attributes:
        moments: How many numbers the optimizer is known to keep for each weight.
    """

    def __init__(self, setting: Any) -> None:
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

    def __call__(self, groups: Iterable[Mapping[str, Any]]) -> Optimizer:
        """An optimizer over parameter groups, each with its own `lr` and `weight_decay`."""
        listed = [dict(group) for group in groups]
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
