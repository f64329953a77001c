"""The rules of a goal-conditioned environment, by the convention of Gymnasium-Robotics."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.attributes import Request
from lightning_rl.envs.spaces import Layout
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.envs.vector import Environments
from lightning_rl.errors import InputError, summary
from lightning_rl.transfers import download, upload

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_REWARD, _TERMINATED = "compute_reward", "compute_terminated"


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
    """`compute_reward` and `compute_terminated` of the first environment, on batches of goals.

    Making it tries both, and refuses one that is missing or takes no batches.
    """

    def __init__(self, envs: Environments) -> None:
        self._envs = envs
        if not self._has(_REWARD):
            raise InputError(
                f"model.hindsight: the environment needs {_REWARD}(achieved_goal, desired_goal, "
                "info), for batches of goals."
            )
        goal = (
            envs.obs[ACHIEVED][0, -1] if envs.env_config.frame_stack > 1 else envs.obs[ACHIEVED][0]
        )
        # No axis of a goal is as long as this batch, so a sum over the wrong one shows.
        goals = torch.stack([torch.as_tensor(goal)] * (2 + max(goal.shape, default=0)))
        self.reward(goals, goals)
        # Gymnasium-Robotics' tasks that never end answer every batch with one False.
        self._ends = self._has(_TERMINATED) and self._call(_TERMINATED, goals, goals) is not False
        self.terminated(goals, goals)

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        """`[batch]`, from `[batch, ...]` goals."""
        return self._rows(_REWARD, achieved, desired).float()

    def terminated(self, achieved: Tensor, desired: Tensor) -> Tensor | None:
        """`[batch]`, or None if no goal ends an episode."""
        return self._rows(_TERMINATED, achieved, desired).bool() if self._ends else None

    def _has(self, method: str) -> bool:
        return bool(self._envs.ask(Request("has", method), only_first=True)[0])

    def _rows(self, method: str, achieved: Tensor, desired: Tensor) -> Tensor:
        found = self._call(method, achieved, desired)
        rows = found if isinstance(found, Tensor) else torch.from_numpy(np.array(found, np.float32))
        if rows.shape not in ((len(achieved),), (len(achieved), 1)):
            raise InputError(
                f"model.hindsight: {method} must take batches, and give one value for each goal. "
                f"For goals of the shape {tuple(achieved.shape)} it gave {tuple(rows.shape)}. "
                "Reduce over the last axis alone, as np.linalg.norm(..., axis=-1) does."
            )
        return upload(rows.flatten(), achieved.device)

    def _call(self, method: str, *goals: Tensor) -> Any:
        """A replay keeps no `info`, so it is empty."""
        arguments: tuple[Any, ...]
        if (tensors := self._envs.tensors) is not None:
            arguments = (*(upload(x, tensors.device) for x in goals), {})
        else:
            arguments = (*map(download, goals), [{}] * len(goals[0]))
        try:
            return self._envs.ask(Request("call", method, arguments), only_first=True)[0]
        except Exception as error:
            raise InputError(
                f"model.hindsight: {method} failed on a batch of goals, with an empty info for "
                f"each: {summary(error)}"
            ) from error
