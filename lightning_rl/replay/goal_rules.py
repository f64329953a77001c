"""The rules of a goal-conditioned environment, by the convention of Gymnasium-Robotics."""

import contextlib
import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.attributes import Request
from lightning_rl.envs.chain import all_layers
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import Layout
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError, RunError, summary
from lightning_rl.experience.rollout import Rollout
from lightning_rl.transfers import download, upload

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"
_SUCCEEDED = "task.is_success"  # panda-gym's
_NUDGE = 1e-3
"""Goals are stored as float32, so a step this near a threshold may have fallen on either side."""

_ENOUGH_ENDS = 8
_USE_THE_GOALS = "It must follow from its two arguments alone, as the observation gives them."


def require_goals(spec: EnvSpec) -> None:
    """Refuse an environment whose steps cannot be given another goal."""
    leaves = Layout(spec.observation_space).spaces
    for key in (ACHIEVED, DESIRED):
        if key not in leaves:
            raise InputError(
                f"model.hindsight: needs a Dict observation with an array under {key!r}, but the "
                f"observation has {', '.join(leaves)}."
            )
    if (achieved := leaves[ACHIEVED].shape) != (desired := leaves[DESIRED].shape):
        raise InputError(
            f"model.hindsight: {ACHIEVED} has the shape {achieved} and {DESIRED} has {desired}. "
            "One takes the place of the other, so they must be alike."
        )
    if spec.preprocessing.get("action_repeat", 1) > 1:
        raise InputError(
            f"model.hindsight: {_REWARD} judges one step, but data.action_repeat adds up several. "
            "Repeat actions inside the environment."
        )


class GoalRules:
    """What the first environment makes of batches of goals, held against what really happens.

    A goal is reached where `compute_terminated` says so, or without it where the reward is that of
    the goal itself. In that case the real steps show whether reaching it ends an episode.

    Attributes:
        depth: How many frames an observation holds.
        seen: How many real steps that reached their goal went on, and how many ended there.
    """

    def __init__(self, envs: Environments) -> None:
        self._envs, self.depth, self.seen = envs, envs.env_config.frame_stack, [0, 0]
        self._ending, self._going_on = list[float](), -math.inf
        self.takes_tensors = envs.tensors is not None
        if not self._has(_REWARD):
            raise InputError(
                f"model.hindsight: the environment needs {_REWARD}(achieved_goal, desired_goal, "
                "info), for batches of goals."
            )
        _refuse_changed_goals(envs.first)
        first = (torch.as_tensor(self._newest(envs.obs[key], 1)[0]) for key in (ACHIEVED, DESIRED))
        # No axis of a goal is as long as this batch, so a sum over the wrong one shows.
        start, goal = (torch.stack([x] * (2 + max(x.shape, default=0))) for x in first)
        self._judge: str | None = None
        self._takes_one_goal = False
        self._require_use_of_goal(_REWARD, start, goal)
        self._says_ends = self._has(_TERMINATED)
        if self._says_ends:
            answer = self._call(_TERMINATED, goal, goal)
            # Gymnasium-Robotics' mazes judge one goal, and its endless tasks always say False.
            self._takes_one_goal = np.ndim(answer) == 0
            if self._rows(_TERMINATED, goal, goal).any():
                self._judge = _TERMINATED
                self._require_use_of_goal(_TERMINATED, start, goal)
        elif self._has(_SUCCEEDED):
            self._judge = _SUCCEEDED

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        """`[batch]`, from `[batch, ...]` goals."""
        return self._rows(_REWARD, achieved, desired)

    def terminated(self, achieved: Tensor, desired: Tensor) -> Tensor | None:
        """`[batch]`, or None if no goal ends an episode."""
        ends = self._judge == _TERMINATED or self.seen[1] > self.seen[0]
        return self._reached(achieved, desired) if ends else None

    def compare(self, steps: Rollout) -> None:
        """Refuse real steps that the rules would have judged otherwise, and learn from the rest."""
        if not (valid := steps.valid).any():
            return
        done, terminated = steps.done[valid], steps.terminated[valid]
        achieved, *goals = (self._following(steps, key)[valid] for key in (ACHIEVED, DESIRED))
        # An environment that sets a new goal may show it in the very step that reached the old one.
        if not np.array_equal(before := self._newest(steps.obs[DESIRED], 2)[:-1][valid], goals[0]):
            goals.append(before)
        sizes = (1 - _NUDGE, 1 + _NUDGE) if achieved.dtype.kind == "f" else ()
        pairs = [(achieved, goal) for goal in goals]
        pairs += [(goal + (achieved - goal) * size, goal) for goal in goals for size in sizes]
        batch = [torch.from_numpy(np.concatenate(column)) for column in zip(*pairs, strict=True)]
        rewards, reached = (
            download(rule(*batch)).reshape(len(pairs), -1) for rule in (self.reward, self._reached)
        )
        real = steps.reward[valid]
        slack = 1e-4 * np.maximum(1, np.abs(real))
        fits = (rewards.min(0) - slack <= real) & (real <= rewards.max(0) + slack)
        for row in np.flatnonzero(~fits)[:1]:
            raise InputError(
                f"model.hindsight: a step paid {real[row]:.6g}, where {_REWARD} gives "
                f"{rewards[0, row]:.6g} for its goals. {_USE_THE_GOALS} Apply any wrapper that "
                f"changes rewards or goals, or shape_rewards, inside {_REWARD} too."
            )
        at_goal = reached.all(0)
        went_on = int((at_goal & ~done).sum())
        self.seen = [self.seen[0] + went_on, self.seen[1] + int((at_goal & terminated).sum())]
        if went_on and self._judge == _TERMINATED:
            raise InputError(
                f"model.hindsight: an episode went on where {_TERMINATED} says that it ends. "
                + _USE_THE_GOALS
            )
        missed = terminated & ~reached.any(0)
        may_end = self._judge == _TERMINATED or not self._says_ends
        if may_end and missed.any() and _ended_in_success(steps, int(missed.sum())):
            rule = self._judge or f"{_REWARD}, which is not that of the goal itself,"
            raise InputError(
                f"model.hindsight: an episode ended in success, but {rule} does not show it. Give "
                f"the environment a {_TERMINATED}(achieved_goal, desired_goal, info) that does."
            )
        if self._judge is None and not self._says_ends:
            self._require_judged_ends(real[missed], real[~done])

    def _require_judged_ends(self, ending: np.ndarray, going_on: np.ndarray) -> None:
        """Episodes that end just where the reward is highest end by their goal, within a margin."""
        self._going_on = going_on.max(initial=self._going_on)
        self._ending = sorted([*self._ending, *ending.tolist()])[:_ENOUGH_ENDS]
        if len(self._ending) == _ENOUGH_ENDS and self._ending[0] > self._going_on > -math.inf:
            raise InputError(
                f"model.hindsight: episodes end near their goal, but {_REWARD} does not show how "
                f"near. Give the environment a {_TERMINATED}(achieved_goal, desired_goal, info)."
            )

    def _reached(self, achieved: Tensor, desired: Tensor) -> Tensor:
        if self._judge is not None:
            return self._rows(self._judge, achieved, desired).bool()
        rewards = self.reward(torch.cat([achieved, desired]), torch.cat([desired, desired]))
        return torch.ge(*rewards.chunk(2))

    def _require_use_of_goal(self, method: str, start: Tensor, goal: Tensor) -> None:
        """A rule that reads the environment's present goal judges every other goal wrongly."""
        missed, hit, hit_other = (
            self._rows(method, *pair)[0] for pair in ((start, goal), (goal, goal), (start, start))
        )
        if missed != hit and missed == hit_other:
            raise InputError(f"model.hindsight: {method} ignores desired_goal. {_USE_THE_GOALS}")

    def _newest(self, goals: Any, axis: int) -> Any:
        return goals[(*[slice(None)] * axis, -1)] if self.depth > 1 else goals

    def _following(self, steps: Rollout, key: str) -> np.ndarray:
        """A goal after each step, `[time, env, ...]`, also where an episode ended."""
        after, final = (self._newest(x, 2) for x in (steps.obs[key][1:], steps.final_obs[key]))
        return np.where(steps.done.reshape(*after.shape[:2], *[1] * (after.ndim - 2)), final, after)

    def _has(self, method: str) -> bool:
        return bool(self._envs.ask(Request("has", method), only_first=True)[0])

    def _rows(self, method: str, achieved: Tensor, desired: Tensor) -> Tensor:
        verb = "map" if method == _TERMINATED and self._takes_one_goal else "call"
        found = self._call(method, achieved, desired, verb)
        rows = found if isinstance(found, Tensor) else torch.from_numpy(np.array(found, np.float32))
        if rows.shape not in ((len(achieved),), (len(achieved), 1)):
            raise InputError(
                f"model.hindsight: {method} must take batches, and give one value for each goal. "
                f"For goals of the shape {tuple(achieved.shape)} it gave {tuple(rows.shape)}. "
                "Reduce over the last axis alone, as np.linalg.norm(..., axis=-1) does."
            )
        return upload(rows.flatten().float(), achieved.device)

    def _call(self, method: str, achieved: Tensor, desired: Tensor, verb: str = "call") -> Any:
        """A replay keeps no `info`, so it is empty."""
        arguments: tuple[Any, ...]
        if (tensors := self._envs.tensors) is not None:
            info: Any = [{}] * len(achieved) if verb == "map" else {}
            arguments = (upload(achieved, tensors.device), upload(desired, tensors.device), info)
        else:
            arguments = (download(achieved), download(desired), [{}] * len(achieved))
        try:
            request = Request(verb, method, arguments[: 2 if method == _SUCCEEDED else 3])
            return self._envs.ask(request, only_first=True)[0]
        except Exception as error:
            if isinstance(error, RunError) and " raised:" not in str(error):  # a worker is lost
                raise
            raise InputError(
                f"model.hindsight: {method} failed on a batch of goals, with an empty info for "
                f"each: {summary(error)}"
            ) from error


def _ended_in_success(steps: Rollout, missed: int) -> bool:
    """Whether one of the `missed` episodes that ended away from their goal must have succeeded."""
    successes = [episode.success for episode in steps.episodes]
    return sum(map(bool, successes)) > len(successes) - missed


def _refuse_changed_goals(env: Any) -> None:
    """Real steps would show such a wrapper only at a success, which may be long in coming."""
    for layer in all_layers(env):
        if hasattr(type(layer), _REWARD):
            return
        changed = []
        if isinstance(layer, gym.ObservationWrapper):
            with contextlib.suppress(Exception):  # it may need a live environment
                space = copy.deepcopy(layer.env.observation_space)
                space.seed(0)
                seen = layer.observation(copy.deepcopy(given := space.sample()))
                changed = [k for k in (ACHIEVED, DESIRED) if not np.allclose(seen[k], given[k])]
        if changed:
            raise InputError(
                f"model.hindsight: {type(layer).__name__} changes {changed[0]}, but {_REWARD} "
                f"expects the environment's own. Give that wrapper a {_REWARD} of its own, or "
                "use data.normalize_obs in its place."
            )
