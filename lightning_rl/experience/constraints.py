"""Limits on an episode's costs, kept by PID Lagrange multipliers (Stooke et al., 2020)."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.envs.spaces import key_name
from lightning_rl.errors import InputError, RunError
from lightning_rl.experience.rollout import Rollout
from lightning_rl.policy.normalizer import Summation
from lightning_rl.transfers import download
from lightning_rl.validation import Number, checked

_PROPORTIONAL, _INTEGRAL = 0.4, 3.0
"""The gains on the relative excess. The integral's unit of time is the whole run."""

_EPISODES, _WINDOW = 10, 0.03
"""The mean cost is over so many episodes, or over this share of the run if that holds more."""

_MOST_EXCESS, _MOST_RATIO, _MOST_MULTIPLIER = 1.5, 2.0, 100.0
_STATE = ("multiplier", "integral", "mean_cost", "evaluated", "explored", "episodes", "seen")
_TOTALS = ("steps", "reward_total", "costly_steps", "cost_total")


def checked_limits(setting: Any) -> dict[str, float]:
    """`model.constraints`."""
    if not isinstance(setting or {}, Mapping):
        raise InputError(
            "model.constraints: expected keys of `info`, each with the most that its sum may be in "
            f"a mean episode, as in {{overheat: 0.5}}. Got {setting!r}."
        )
    limits = sorted((key_name(key), x) for key, x in (setting or {}).items())
    return {key: checked(f"model.constraints.{key}", x, Number) for key, x in limits}


class Constraints(nn.Module):
    """Puts a price on each cost, which rises while episodes exceed its limit.

    A multiplier of 1 makes a usual costly step forfeit a usual step's reward, in any units. It is
    the exponential of the controller's output, so it soon finds its order of size.

    Attributes:
        prices: `[cost]`, in the reward's units. A replay reads them when it samples.
        state: A row for each name in `_STATE` and `_TOTALS`, and a column for each cost.
        sums: `[env, cost]`, of the episodes in progress.
    """

    carried = ("sums",)
    prices: Tensor
    state: Tensor

    def __init__(self, limits: dict[str, float]) -> None:
        super().__init__()
        self.limits, self.horizon = limits, 1
        self.sums: Any = None
        self.register_buffer("prices", torch.zeros(len(limits)))
        self.register_buffer("state", torch.zeros(len(_STATE + _TOTALS), len(limits)).double())

    def update(self, rollout: Rollout, summed: Summation | None, can_answer: bool) -> None:
        """Follow the episodes that a rollout ends, and move the prices.

        The integral rests until the actor `can_answer`, or it would wind up in a warm-up.
        """
        state, limit = download(self.state).copy(), np.array([*self.limits.values()])
        multiplier, integral, mean_cost, evaluated, explored, episodes, seen = state[: len(_STATE)]
        found = self._counted(rollout)
        ended, ended_cost, reported, *added = found if summed is None else summed(found)
        state[len(_STATE) :] += added
        steps, reward_total, costly_steps, cost_total = state[len(_STATE) :]
        seen += reported
        episodes += ended
        if ended[0]:
            self.require_reported(seen)
            window = max(_EPISODES, episodes[0] * _WINDOW * self.horizon / steps[0])
            share = max(1 - (1 - 1 / window) ** ended[0], ended[0] / episodes[0])
            mean_cost += share * (ended_cost / ended - mean_cost)
        usual_cost = np.where(costly_steps, cost_total / costly_steps.clip(1), 1.0)
        size = np.where(limit, abs(limit), usual_cost)
        ratio = ((abs(evaluated) + size) / (abs(explored) + size)).clip(
            1 / _MOST_RATIO, _MOST_RATIO
        )
        excess = (mean_cost * ratio - limit) / size
        excess = excess.clip(-_MOST_EXCESS, _MOST_EXCESS) * (episodes > 0)
        highest = math.log1p(_MOST_MULTIPLIER)
        elapsed = can_answer * added[0] / self.horizon
        integral[:] = (integral + _INTEGRAL * excess * elapsed).clip(0, highest)
        multiplier[:] = np.expm1((integral + _PROPORTIONAL * excess).clip(0, highest))
        usual_reward = reward_total[0] / max(steps[0], 1) or 1.0
        self.prices.copy_(torch.from_numpy(multiplier * usual_reward / usual_cost))
        self.state.copy_(torch.from_numpy(state))

    def charged(self, rollout: Rollout) -> Rollout:
        """The rollout, with its costs taken off its rewards."""
        reward, cost = map(torch.as_tensor, (rollout.steps.reward, rollout.steps.cost))
        return rollout.with_reward(reward - cost.nan_to_num().to(reward) @ self.prices.to(reward))

    def note_evaluation(self, costs: Mapping[str, float]) -> None:
        """The limits are for the evaluated policy, whose costs differ from the exploring one's."""
        if self._row("episodes")[0]:
            found = self.state.new_tensor([costs[key] for key in self.limits])
            self._row("evaluated").lerp_(found, 0.3)
            self._row("explored").lerp_(self._row("mean_cost"), 0.3)

    def excess(self, costs: Mapping[str, float]) -> float:
        """How far mean costs are above their limits, each relative to it. 0 keeps them all."""
        return sum(max(0.0, costs[key] - x) / (abs(x) or 1) for key, x in self.limits.items())

    def training_costs(self) -> dict[str, float]:
        """The mean sums of the latest training episodes."""
        return dict(zip(self.limits, self._row("mean_cost").tolist(), strict=True))

    def metrics(self) -> dict[str, float]:
        """By their tags."""
        found = zip(self.limits, self._row("multiplier").tolist(), strict=True)
        sums = self.training_costs() if self._row("episodes")[0] else {}
        return {f"train/{key}_multiplier": x for key, x in found} | {
            f"rollout/{key}_sum": x for key, x in sums.items()
        }

    def _row(self, name: str) -> Tensor:
        return self.state[_STATE.index(name)]

    def _counted(self, rollout: Rollout) -> np.ndarray:
        """Episodes ended, their costs, steps that reported one, and then `_TOTALS`."""
        valid, raw = rollout.valid, rollout.cost
        for place in np.flatnonzero(np.isinf(raw).any((0, 1))):
            raise RunError(f"The environment's info[{[*self.limits][place]!r}] is infinite.")
        cost = np.nan_to_num(raw) * valid[..., None]
        is_new = self.sums is None or rollout.starts_anew
        totals = cost.cumsum(0) + (0 if is_new else self.sums)
        ended, ended_cost, counted = 0, 0 * cost[0, 0], 0 * cost[0]
        for t, env in np.argwhere(rollout.done):
            ended, ended_cost = ended + valid[t, env], ended_cost + totals[t, env] - counted[env]
            counted[env] = totals[t, env]
        self.sums = totals[-1] - counted
        steps = (valid.size, abs(rollout.reward).sum())
        costs = ((cost != 0).sum((0, 1)), abs(cost).sum((0, 1)))
        reported = (~np.isnan(raw)).sum((0, 1))
        return np.array(np.broadcast_arrays(ended, ended_cost, reported, *steps, *costs), float)

    def require_reported(self, seen: Iterable[Any]) -> None:
        """A misspelt key would cost nothing, and so seem to keep its limit."""
        for key in (key for key, is_seen in zip(self.limits, seen, strict=True) if not is_seen):
            raise InputError(
                f"model.constraints.{key}: the environment's info has had no {key!r} in a whole "
                "episode. Report it at every step, as 0 where there is no cost."
            )
