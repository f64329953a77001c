"""Hindsight experience replay, from Andrychowicz et al. (2017), arXiv:1707.01495."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.experience.rollout import Rollout
from lightning_rl.replay.columns import Field
from lightning_rl.replay.goal_rules import ACHIEVED, DESIRED, GoalRules
from lightning_rl.replay.records import Window
from lightning_rl.replay.storage import Storage
from lightning_rl.replay.transforms import Transform, next_observations, observations
from lightning_rl.transfers import take, upload
from lightning_rl.validation import Count

_ALL_FIRST, _THEN_EVERY = 128, 128


class HindsightOptions(NamedTuple):
    """`model.hindsight`, as `Hindsight` takes it."""

    strategy: Literal["future", "final", "episode"] = "future"
    goals: Count = 4


class Hindsight(Transform):
    """Gives sampled steps a goal that their own episode achieved, and judges them anew.

    An episode counts as far as it is stored: an unfinished one ends, for now, at its newest step.

    Args:
        rules: Compute the rewards and the terminations.
        strategy: Whose achievement becomes the goal: a step from this one on (`future`), the last
            (`final`), or any (`episode`).
        goals: How many steps get a new goal for each one that keeps its own.
    """

    def __init__(self, rules: GoalRules, strategy: str = "future", goals: int = 4) -> None:
        self.rules, self.strategy, self.share = rules, strategy, goals / (goals + 1)

    def attach(self, storage: Storage) -> None:
        super().attach(storage)
        # Each environment numbers its episodes around the ring, which cannot hold more of them
        # than it has rows. `_last_row` is indexed by that number in place of a row.
        self._episode = storage.new_column(Field(np.int64))
        self._last_row = storage.new_column(Field(np.int64))
        self._newest = torch.zeros(storage.envs, dtype=torch.long, device=storage.device)

    def check(self, steps: Rollout) -> None:
        # Reading a tensor environment's steps makes the host wait, so only some are judged.
        head, count = self.storage.head, len(steps.valid)
        if not self.rules.takes_tensors or head < _ALL_FIRST or head % _THEN_EVERY < count:
            self.rules.compare(steps)

    def added(self, rows: range) -> None:
        if not rows:
            return
        storage = self.storage
        numbers = torch.arange(rows.start, rows.stop, device=storage.device)
        places = numbers % storage.length
        starts = storage.columns["age"][places] == 0
        self._episode[places] = episodes = (self._newest + starts.cumsum(0)) % storage.length
        self._last_row.scatter_reduce_(0, episodes, numbers[:, None].expand_as(episodes), "amax")
        self._newest = episodes[-1]

    def __call__(self, window: Window, rng: np.random.Generator) -> Window:
        storage, (batch, steps) = self.storage, window.slots.shape
        chance, position = upload(rng.random((2, batch)), storage.device)
        relabelled = chance < self.share
        goal = self._frames(next_observations, self._goal_slots(window, position), ACHIEVED)
        slots = window.slots.flatten()
        achieved = self._frames(next_observations, slots, ACHIEVED)
        desired = goal.repeat_interleave(steps, 0)
        reward = self.rules.reward(achieved, desired).view(batch, steps)
        terminated = window.terminated
        if (reached := self.rules.terminated(achieved, desired)) is not None:
            # An end for another reason than the old goal, such as a crash, is an end still.
            by_old_goal = self.rules.terminated(
                achieved, self._frames(observations, slots, DESIRED)
            )
            assert by_old_goal is not None
            terminated = reached.view_as(reward) | (terminated & ~by_old_goal.view_as(reward))
        if self.rules.depth > 1:
            goal = goal[:, None].expand(-1, self.rules.depth, *goal.shape[1:])
        return window._replace(
            reward=torch.where(relabelled[:, None], reward, window.reward),
            terminated=torch.where(relabelled[:, None], terminated, window.terminated),
            replaced={**window.replaced, DESIRED: goal},
            replaced_rows=relabelled,
        )

    def _goal_slots(self, window: Window, position: Tensor) -> Tensor:
        """`position`, from 0 to 1, chooses among the steps that the strategy allows."""
        storage, slots = self.storage, window.slots[:, 0]
        newest, env = storage.head - 1, slots % storage.envs
        row = newest - (newest - slots // storage.envs) % storage.length
        first, last = row, self._last_row[take(self._episode, slots), env]
        if self.strategy == "final":
            first = last
        elif self.strategy == "episode":
            first = (row - take(storage.columns["age"], slots)).clamp(min=storage.first)
        chosen: Tensor = first + (position * (last - first + 1)).long()
        return chosen % storage.length * storage.envs + env

    def _frames(self, read: Any, slots: Tensor, name: str) -> Tensor:
        found: Tensor = read(self.storage, slots, [name])[name]
        return found[:, -1] if self.rules.depth > 1 else found
