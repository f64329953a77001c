"""What SAC does differently with Discrete actions, from Christodoulou (2019), arXiv:1910.07207.

A critic gives the value of every action at once, so expectations are sums and need no sample.
An illegal action has no probability, and so no part in a value or in the entropy.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.errors import InputError
from lightning_rl.networks.ensemble import Ensemble

_USUAL_SHARE, _HIGHEST_SHARE = 0.5, 0.98
"""Of the entropy of a uniform choice. The paper aims at the highest, which leaves a policy with
few actions almost uniform. Nearer to 1, no finite temperature would reach it."""


class ChoiceCritics(Ensemble):
    """Independent estimates of each action's value."""

    def __init__(self, member: Callable[[], nn.Module], count: int, choices: int) -> None:
        super().__init__(member, count)
        self.choices = choices

    def forward(self, features: Tensor, action: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`[critic, batch, action]`, or `[critic, batch]` for `[batch, 1]` actions."""
        values: Tensor = super().forward(features).float()
        if action is None:
            return values
        return values.gather(2, action.expand(len(values), -1, -1)).squeeze(2)


def make_critics(model: OffPolicyAlgorithm) -> ChoiceCritics:
    """Networks from features to one value for each action."""
    space: Any = model.policy.action_space
    sizes = (model.make_critic_encoder(), int(space.n))
    return ChoiceCritics(lambda: model.critic_choice.make(*sizes), model.critic_count, sizes[1])


def value_and_entropy(policy: Any, values: Tensor) -> tuple[Tensor, Tensor]:
    """The two terms of eq. 10, from `[critic, batch, action]` values. Each is `[batch]`."""
    chances = policy.log_probs[:, 0].exp()
    return (chances * values.amin(0)).sum(1), policy.entropy()


def target_entropy(given: float | None, critics: Any, mask: Tensor | None) -> Tensor | float:
    """The mean over a batch. No state is asked for more than its legal actions can give."""
    if mask is None:
        most = math.log(critics.choices)
        return _USUAL_SHARE * most if given is None else min(given, _HIGHEST_SHARE * most)
    each = mask.sum(1).log()
    return torch.mean(
        _USUAL_SHARE * each if given is None else (_HIGHEST_SHARE * each).clamp(max=given)
    )


def check_settings(target: float | None, sde_noise: object, action_noise: object) -> None:
    """Refuse the settings that make sense only for continuous actions."""
    for name, noise in {"use_sde": sde_noise, "action_noise": action_noise}.items():
        if noise is not None:
            raise InputError(f"model.{name}: needs Box actions, but these are Discrete.")
    if target is not None and target < 0:
        raise InputError(
            f"model.target_entropy: is {target:g}, but the entropy of a Discrete choice is never "
            "below 0. Use auto, or a number above 0."
        )
