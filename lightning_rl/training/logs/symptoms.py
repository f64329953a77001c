"""Saying when learning has gone wrong, from what a run logs anyway. Each rule errs on silence."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.envs.spaces import action_choices
from lightning_rl.experience.episodes import Episode
from lightning_rl.experience.rollout import Rollout
from lightning_rl.text import shown_score
from lightning_rl.training.launch_state import LaunchState
from lightning_rl.transfers import download

_EPISODES = 20
"""The first so many stand for random play, and the latest so many for the present policy."""

_LONG_EPISODE, _LONG_RUN = 10_000, 5_000
_LOOKS, _AT_BOUND, _COLLAPSED, _BEYOND, _MOSTLY_RANDOM = 3, 0.9, 0.01, 100, 0.5


class Symptoms:
    """Follows one launch of a run that collects with one policy, and says each cause once."""

    def __init__(self, launch: LaunchState) -> None:
        self._launch, self._said = launch, set[str]()
        self._first: list[float] = []
        self._has_improved = False
        self._count, self._low, self._high, self._per_step = 0, math.inf, -math.inf, 0.0
        self._actions: deque[np.ndarray] = deque(maxlen=_LOOKS)

    def note(self, episodes: Sequence[Episode]) -> None:
        """Take in those that have just ended."""
        for _, reward, length, _ in episodes:
            self._count += 1
            self._first += [reward] * (self._count <= _EPISODES)
            self._low, self._high = min(self._low, reward), max(self._high, reward)
            self._per_step = max(self._per_step, abs(reward) / length)

    def review(
        self, metrics: Mapping[str, float], recent: Sequence[Episode], batch: Rollout
    ) -> None:
        """At a logged point, which follows `batch`."""
        launch = self._launch
        if launch.model.policy.spec.seats or launch.resume or launch.is_warm:
            return  # its first episodes say nothing of random play
        if launch.model.constraints is not None:
            return  # a limit may cost return
        self._actions.append(
            download(launch.model.policy.actions.taken(batch.steps.action)).mean((0, 1))
        )
        for cause, message in self._found(metrics, [one.reward for one in recent][-_EPISODES:]):
            if cause not in self._said:
                self._said.add(cause)
                launch.say(f"Warning: {message}")

    def _found(
        self, metrics: Mapping[str, float], latest: list[float]
    ) -> Iterator[tuple[str, str]]:
        launch, model = self._launch, self._launch.model
        steps, is_over = model.steps, model.steps >= launch.trainer.max_steps
        if not self._count:
            each = steps // model.collector.steps_per_vector_step
            if each >= max(_LONG_EPISODE, 2 * model.collector.envs.time_limit):
                sign = f"no episode has ended in {each:,} steps, so there is no return to judge by"
                yield "endless", f"{sign}. Try --data.max_episode_steps 1000"
            return
        yield from self._diverging(metrics)
        if self._count < 2 * _EPISODES or steps < _LONG_RUN:
            return
        if self._low == self._high:
            if 2 * steps >= launch.trainer.max_steps:
                sign = f"all {self._count:,} episodes have earned {shown_score(self._low)}"
                yield "flat", f"{sign}, so no reward shows the way. Try {_exploring(model)}"
            return
        first, scores = fmean(self._first), model.scores
        now = max(fmean(latest), scores.mean_reward if scores else -math.inf)
        is_better = now > first + pstdev(self._first) / 2
        self._has_improved |= is_better
        if is_better or metrics.get("train/exploration_rate", 0) > _MOSTLY_RANDOM:
            return
        evidence = f"the return is {shown_score(now)}, and was {shown_score(first)} at the start"
        remedy = _gentler(model)
        is_stuck = not self._has_improved and 4 * steps >= launch.trainer.max_steps
        if is_stuck and (entry := self._pinned()) is not None:
            sign = f"entry {entry} of the action stays at a bound"
            yield "pinned", f"{sign}, and {evidence}. Try {remedy}"
        elif is_stuck and _has_collapsed(model, metrics):
            sign = f"the entropy has collapsed to {metrics['train/entropy']:.2g}"
            yield "collapsed", f"{sign}, and {evidence}. Try --model.ent_coef 0.05 {remedy}"
        elif is_over and not self._said:
            yield "random", f"the policy is no better than a random one: {evidence}. Try {remedy}"

    def _diverging(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        model: Any = self._launch.model
        horizon = 1 / max(1 - model.gamma, 1e-4)
        most = max(abs(self._low), abs(self._high), self._per_step * horizon)
        most *= float(model.reward_scaler.scale) if model.reward_scaler else 1
        bonus = float(getattr(model, "alpha", 0)) * abs(metrics.get("train/entropy", 0)) * horizon
        if abs(value := metrics.get("train/q_value", 0)) > _BEYOND * max(1, most + bonus):
            sign = f"train/q_value is {value:.2g}, but no episode has been worth over {most:.2g}"
            yield "diverging", f"values diverge: {sign}. Try {_gentler(model)}"

    def _pinned(self) -> int | None:
        is_box = isinstance(self._launch.model.policy.action_space, spaces.Box)
        if not is_box or len(self._actions) < _LOOKS:
            return None
        return next(iter(np.flatnonzero(abs(np.mean(self._actions, 0)) > _AT_BOUND).tolist()), None)


def _has_collapsed(model: Any, metrics: Mapping[str, float]) -> bool:
    most = sum(map(math.log, action_choices(model.policy.action_space)))
    is_free = most and not model.policy.spec.masked and "train/policy_loss" in metrics
    return bool(is_free and 0 <= metrics.get("train/entropy", most) < _COLLAPSED * most)


def _gentler(model: Any) -> str:
    """Units are the commonest cause, and then steps that are too large."""
    spec = model.policy.spec
    flags = ["--data.normalize_obs true"] * (spec.has_vectors and not spec.normalize_obs)
    is_raw = not (model.reward_scaler or model.in_reward_units or spec.preprocessing.get("atari"))
    flags += ["--data.normalize_reward bounded"] * is_raw
    rate = model.optimizer_factory.rate("actor").start
    if not flags or not 1e-5 <= rate <= 1e-2:
        flags.append(f"--model.learning_rate {min(rate / 3, 1e-3) if rate >= 1e-5 else 3e-4:.2g}")
    return " ".join(flags)


def _exploring(model: Any) -> str:
    arguments = model.arguments()
    if (
        "use_sde" in arguments
        and isinstance(model.policy.action_space, spaces.Box)
        and not model.sde_noise
    ):
        return "--model.use_sde true --model.log_std_init 0 --model.sde_sample_freq 64"
    return "--data.action_repeat 4"
