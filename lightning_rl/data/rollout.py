"""One batch of the training loop: as the collector records it, and as a learner takes it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.spaces import Leaves


class Experience(NamedTuple):
    """A `Rollout` as dense tensors on the learner's device. On a CPU the two share their memory.

    Attributes:
        obs: Raw leaves, `[time + 1, env, ...]`. After an episode ends, the next one's first.
        start: `[time + 1, env]`, true where `obs` is the first of an episode.
        action: `[time, env, size]`, as the network gives it, before scaling.
        reward: `[time, env]`, not normalized.
        terminated: `[time, env]`, true where no value follows.
        valid: `[time, env]`, false for a step that a next-step autoreset spent on resetting.
        final_obs: Raw leaves, `[time, env, ...]`: the last observation of each episode that ended.
            Where none ended, the values mean nothing.
        states: `[time, env, 2, layer, size]`, the LSTM state from which each action was chosen.
    """

    obs: dict[str, Tensor]
    start: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    final_obs: dict[str, Tensor]
    states: Tensor | None = None

    @property
    def done(self) -> Tensor:
        """`[time, env]`, true where the episode ended, for either reason."""
        return self.start[1:]

    @property
    def truncated(self) -> Tensor:
        """`[time, env]`, true where an episode was cut short, and so still has a value."""
        return self.done & ~self.terminated


class Episode(NamedTuple):
    """A finished episode. Its reward is raw."""

    step: int
    reward: float
    length: int
    success: float | None


@dataclass
class Rollout:
    """Consecutive steps of every environment: one batch of the training loop.

    Attributes:
        obs: Raw leaves, `[time + 1, env, ...]`. After an episode ends, the next one's first.
        start: `[time + 1, env]`, true where `obs` is the first of an episode.
        action: `[time, env, size]`, as the network gives it, before scaling.
        reward: `[time, env]`, not normalized, and clipped only on Atari.
        terminated: `[time, env]`, true where no value follows. A time limit is not such an end.
        valid: `[time, env]`, false for a call that a next-step autoreset spent on resetting.
        finals: The true last observation of each episode that ended, by `(time, env)`.
        states: `[time, env, 2, layer, size]`, the LSTM state from which each action was chosen.
        episodes: Those that finished.
        info: The values seen of each key in `data.log_info`.
    """

    obs: Leaves
    start: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray
    finals: dict[tuple[int, int], Leaves] = field(default_factory=dict)
    states: np.ndarray | None = None
    episodes: list[Episode] = field(default_factory=list)
    info: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def done(self) -> np.ndarray:
        """`[time, env]`, true where the episode ended, for either reason."""
        return self.start[1:]

    def final_observations(self, where: np.ndarray) -> Leaves:
        """`finals` as a batch, for the episode ends that a `[time, env]` mask picks."""
        finals = [self.finals[t, env] for t, env in np.argwhere(where).tolist()]
        return {name: np.array([final[name] for final in finals]) for name in self.obs}

    def to(self, device: torch.device) -> Experience:
        """The tensors that a learner takes."""
        final_obs = {name: np.zeros(x[1:].shape, x.dtype) for name, x in self.obs.items()}
        for place, final in self.finals.items():
            for name, x in final.items():
                final_obs[name][place] = x

        def moved(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        return Experience(
            {name: moved(x) for name, x in self.obs.items()},
            moved(self.start),
            moved(self.action),
            moved(self.reward),
            moved(self.terminated),
            moved(self.valid),
            {name: moved(x) for name, x in final_obs.items()},
            None if self.states is None else moved(self.states),
        )
