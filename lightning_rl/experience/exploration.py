"""Noise to explore with."""

from typing import Any, Literal, NamedTuple

import numpy as np
from torch import nn

from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.errors import InputError
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.policy.actors import Actor
from lightning_rl.policy.player import Player
from lightning_rl.transfers import Array, beside, where
from lightning_rl.validation import Fraction, Positive, record_from


class EpsilonGreedy(Schedule):
    """`model.exploration`. A schedule that lacks its ends gets the rest from `default`."""

    def __init__(self, epsilon: ScheduleLike | None, default: dict[str, Any]) -> None:
        if isinstance(epsilon, dict) and not epsilon.keys() >= {"start", "end"}:
            epsilon = {**default, **epsilon}
        super().__init__("model.exploration", default if epsilon is None else epsilon, Fraction)

    def act(
        self, player: Player, obs: Leaves, start: Array, step: int, rng: np.random.Generator
    ) -> Array:
        """The best action or a uniform legal one, decided for each environment."""
        at_random = rng.random((len(start), 1)) < self.at(step)
        uniform = player.policy.actions.uniform(len(start), obs.get(MASK), rng)
        if at_random.all():
            return uniform
        return where(at_random, uniform, player.act(obs, start, None))


class HeldNoise(nn.Module):
    """Gaussian noise that each environment keeps for k steps, with a chance of k^-2 for each k."""

    carried, by_row = ("noise", "left"), True

    def __init__(self, longest: int) -> None:
        super().__init__()
        self._cumulative = np.cumsum(np.arange(1.0, longest + 1) ** -2)
        self.noise: np.ndarray | None = None
        self.left: np.ndarray | None = None

    def draw(self, envs: int, size: int, rng: np.random.Generator) -> np.ndarray:
        """The `[env, size]` noise of the next step."""
        noise = rng.standard_normal((envs, size), np.float32)
        steps = 1 + self._cumulative.searchsorted(rng.random(envs) * self._cumulative[-1])
        if self.noise is not None and self.left is not None:
            held = self.left > 0
            noise, steps = (
                np.where(held[:, None], self.noise, noise),
                np.where(held, self.left, steps),
            )
        self.noise, self.left = noise, steps - 1
        return noise


class PeriodicNoise(nn.Module):
    """An actor's random numbers, held for `period` steps, or with -1 for one rollout."""

    carried, by_row = ("noise", "left"), True

    def __init__(self, period: int) -> None:
        super().__init__()
        self.period = period
        if not self.period:
            raise InputError("model.sde_sample_freq: must be a number of steps, or -1. Got 0.")
        self.noise: Array | None = None
        self.left: int | None = None

    def draw(self, actor: Actor, start: Array, rollout: int, rng: np.random.Generator) -> Array:
        """The noise of the next step, beside `start`. A rollout has `rollout` steps."""
        if not self.left:
            self.noise = actor.noise(len(start), rng)
            self.left = self.period if self.period > 0 else rollout
        self.noise, self.left = beside(self.noise, start), self.left - 1
        return self.noise


class _NoiseOptions(NamedTuple):
    kind: Literal["gaussian", "ou"] = "gaussian"
    sigma: ScheduleLike = 0.1
    theta: Fraction | None = None
    clip: Positive | None = None


class ActionNoise(nn.Module):
    """Gaussian or Ornstein-Uhlenbeck noise, drawn apart for each environment and dimension.

    It is added where the action bounds are -1 and 1.
    """

    carried = ("previous",)

    def __init__(self, setting: Any) -> None:
        super().__init__()
        name = "model.action_noise"
        kind, sigma, theta, self.clip = record_from(
            name, {} if setting is None else setting, _NoiseOptions
        )
        if theta is not None and kind != "ou":
            raise InputError(f"{name}.theta: applies only to `kind: ou`.")
        # Gaussian noise is the process that forgets all of its past in one step.
        self.theta = 1.0 if kind == "gaussian" else 0.15 if theta is None else theta
        self.by_row = self.theta < 1
        self.sigma = Schedule(f"{name}.sigma", sigma)
        self.previous: Array | None = None

    def perturb(self, action: Array, start: Array, step: int, rng: np.random.Generator) -> Array:
        """Add noise to `[env, size]` actions. The process restarts where an episode does."""
        noise = beside(self.sigma.at(step) * rng.standard_normal(action.shape, np.float32), action)
        if self.theta < 1:
            if self.previous is not None:
                noise += (1 - self.theta) * beside(self.previous, action) * ~start[:, None]
            self.previous = noise
        if self.clip is not None:
            noise = noise.clip(-self.clip, self.clip)
        return (action + noise).clip(-1, 1)
