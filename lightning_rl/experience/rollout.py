"""The one record of experience, and the batch of the training loop that carries it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_rl.errors import InputError
from lightning_rl.experience.episodes import Episode, Outcomes
from lightning_rl.transfers import download, upload, upload_marked


class Experience(NamedTuple):
    """Consecutive steps of every environment. A learner gets them as tensors on its device.

    Attributes:
        obs: Raw leaves, `[time + 1, env, ...]`. After an episode ends, the next one's first.
        start: `[time + 1, env]`, true where `obs` is the first of an episode.
        action: `[time, env, size]`, as the network gives it, before scaling.
        reward: `[time, env]`, not normalized, and clipped only on Atari.
        terminated: `[time, env]`, true where no value follows. A time limit is not such an end.
        valid: `[time, env]`, false for a step that a next-step autoreset spent on resetting.
        final_obs: Raw leaves, `[time, env, ...]`: the last observation of each episode that ended.
            Where none ended, the values mean nothing.
        state: `[env, size]`, with which a policy that has a memory came to the first step.
        cost: `[time, env, cost]`, the keys of `model.constraints`, with NaN where there was none.
    """

    obs: dict[str, Tensor]
    start: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    final_obs: dict[str, Tensor]
    state: Tensor | None = None
    cost: Tensor | None = None

    @property
    def done(self) -> Tensor:
        """`[time, env]`, true where the episode ended, for either reason."""
        return self.start[1:]

    @property
    def truncated(self) -> Tensor:
        """`[time, env]`, true where an episode was cut short, and so still has a value."""
        return self.done & ~self.terminated


class Rollout:
    """One batch of the training loop. Each field of `Experience` can be read as NumPy arrays.

    Args:
        steps: The fields of an `Experience`, as arrays or as tensors, where their environments lie.
        outcomes: The episodes that they finish.
        starts_anew: Whether all episodes that were in progress before it have been dropped.
        all_valid: Whether it is known, without reading them, that no step was an autoreset.
        game_steps: In a game, those that were taken. Its rows are then agents, its time is their
            own moves, and an agent with fewer moves has invalid steps after them.

    Attributes:
        teammates: In a game, the rollouts of the further policies.
    """

    def __init__(
        self,
        *steps: Any,
        outcomes: Outcomes | None = None,
        starts_anew: bool | None = None,
        all_valid: bool = False,
        game_steps: int = 0,
    ) -> None:
        self.steps, self.outcomes = Experience(*steps), outcomes
        self.starts_anew = bool(self.steps.start[0].all()) if starts_anew is None else starts_anew
        self._all_valid, self.game_steps = all_valid, game_steps
        self.teammates: list[Rollout] = []

    def __getattr__(self, name: str) -> Any:
        if name not in (*Experience._fields, "done", "truncated"):
            raise AttributeError(name)
        return tree_map_only(Tensor, download, getattr(self.steps, name))

    @property
    def valid(self) -> np.ndarray:
        """Which rows to learn from is decided on the host, which must not wait for it."""
        valid = self.steps.valid
        return np.ones(valid.shape, bool) if self._all_valid else download(valid)

    @property
    def size(self) -> int:
        """How many steps it stands for."""
        return self.game_steps or math.prod(self.steps.reward.shape)

    @property
    def episodes(self) -> list[Episode]:
        """Those that finished, in order."""
        return self.outcomes.episodes if self.outcomes else []

    @property
    def info(self) -> dict[str, list[float]]:
        """The values seen of each key in `data.log_info`."""
        return self.outcomes.info if self.outcomes else {}

    def with_reward(self, reward: Tensor) -> "Rollout":
        """The same steps with the `[time, env]` rewards of `shape_rewards`."""
        reward = torch.as_tensor(reward).detach()
        if reward.shape != (shape := tuple(self.steps.reward.shape)):
            raise InputError(
                f"shape_rewards: must return [time, env], which is {shape}. "
                f"It returned {tuple(reward.shape)}."
            )
        steps = self.steps._replace(reward=reward.double())
        known: dict[str, Any] = {"starts_anew": self.starts_anew, "all_valid": self._all_valid}
        return Rollout(*steps, outcomes=self.outcomes, game_steps=self.game_steps, **known)

    def to(self, device: torch.device) -> Experience:
        """The tensors that a learner takes. On a CPU they share the rollout's memory."""
        device = torch.device(device)
        obs, *columns, final_obs, state, cost = self.steps
        obs = {name: upload(x, device) for name, x in obs.items()}
        final_obs = upload_marked(final_obs, self.steps.start[1:], obs)
        moved: list[Any] = [obs, *(upload(x, device) for x in columns), final_obs]
        return Experience._make(
            moved + [x if x is None else upload(x, device) for x in (state, cost)]
        )
