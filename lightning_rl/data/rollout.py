"""One batch of the training loop: as the collector records it, and as a learner takes it."""

import copy
import math
import mmap
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.spaces import Leaves
from lightning_rl.transfers import download, is_host, upload

_LAZY_BYTES = 2**20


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

    @property
    def starts_anew(self) -> bool:
        """Whether every environment begins an episode, which ends any that was in progress."""
        return bool(self.start[0].all())


class Episode(NamedTuple):
    """A finished episode. Its reward is raw."""

    step: int
    reward: float
    length: int
    success: float | None


class EpisodeTotals(NamedTuple):
    """Every environment's episode so far, at a vector step that ended some.

    Attributes:
        step: The step count.
        finished: `[env]`, true where an episode ended. The other rows mean nothing.
        reward: `[env]`, raw returns.
        length: `[env]`.
        success: `[env]`, NaN where the environment reported none.
    """

    step: int
    finished: np.ndarray
    reward: np.ndarray
    length: np.ndarray
    success: np.ndarray


class Outcomes(Protocol):
    """What the logs take from a rollout."""

    @property
    def episodes(self) -> list[Episode]: ...

    @property
    def info(self) -> dict[str, list[float]]: ...


@dataclass(init=False)
class Rollout:
    """Consecutive steps of every environment: one batch of the training loop.

    `finals`, `episodes` and `info` show the dense fields as Python objects. They are made when
    they are first read, unless they were given to the constructor.

    Attributes:
        obs: Raw leaves, `[time + 1, env, ...]`. After an episode ends, the next one's first.
        start: `[time + 1, env]`, true where `obs` is the first of an episode.
        action: `[time, env, size]`, as the network gives it, before scaling.
        reward: `[time, env]`, not normalized, and clipped only on Atari.
        terminated: `[time, env]`, true where no value follows. A time limit is not such an end.
        valid: `[time, env]`, false for a step that a next-step autoreset spent on resetting.
        states: `[time, env, 2, layer, size]`, the LSTM state from which each action was chosen.
        final_obs: Raw leaves, `[time, env, ...]`: the last observation of each episode that ended,
            and zeros elsewhere.
        totals: Those of each vector step that ended an episode.
        logged: `[time, env]` for each key in `data.log_info`, with NaN where there was no value.
    """

    obs: Leaves
    start: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    valid: np.ndarray
    states: np.ndarray | None
    final_obs: Leaves
    totals: list[EpisodeTotals]
    logged: dict[str, np.ndarray]

    def __init__(
        self,
        obs: Leaves,
        start: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        terminated: np.ndarray,
        valid: np.ndarray,
        finals: dict[tuple[int, int], Leaves] | None = None,
        states: np.ndarray | None = None,
        episodes: list[Episode] | None = None,
        info: dict[str, list[float]] | None = None,
        *,
        final_obs: Leaves | None = None,
        totals: list[EpisodeTotals] | None = None,
        logged: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.obs, self.start, self.action, self.reward = obs, start, action, reward
        self.terminated, self.valid, self.states = terminated, valid, states
        self.totals, self.logged = totals or [], logged or {}
        if final_obs is None or finals is not None:
            final_obs = {name: _lazy_zeros_like(x[1:]) for name, x in obs.items()}
        self.final_obs = final_obs
        for place, final in finals.items() if finals else ():
            for name, x in final.items():
                final_obs[name][place] = x
        self._finals: dict[tuple[int, int], Leaves] | None = None
        self._episodes, self._info = episodes, info

    @property
    def done(self) -> np.ndarray:
        """`[time, env]`, true where the episode ended, for either reason."""
        return self.start[1:]

    @property
    def size(self) -> int:
        """How many steps it holds."""
        return math.prod(self.stored("reward").shape)

    @property
    def starts_anew(self) -> bool:
        """Whether every environment begins an episode, which ends any that was in progress."""
        return all(self.start[0].tolist())

    @property
    def outcomes(self) -> Outcomes:
        """Its `episodes` and `info`."""
        return self

    @property
    def finals(self) -> dict[tuple[int, int], Leaves]:
        """The rows of `final_obs` where an episode ended, by `(time, env)`."""
        if self._finals is None:
            self._finals = {
                (t, env): {name: x[t, env, ...] for name, x in self.final_obs.items()}
                for t, env in np.argwhere(self.done).tolist()
            }
        return self._finals

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that finished, in order."""
        if self._episodes is None:
            self._episodes = []
            for step, finished, reward, length, success in self.totals:
                for env in finished.nonzero()[0].tolist():
                    won = None if math.isnan(success.item(env)) else success.item(env)
                    self._episodes.append(Episode(step, reward.item(env), length.item(env), won))
        return self._episodes

    @episodes.setter
    def episodes(self, episodes: list[Episode]) -> None:
        self._episodes = episodes

    @property
    def info(self) -> dict[str, list[float]]:
        """The values seen of each key in `data.log_info`."""
        if self._info is None:
            self._info = defaultdict(list)
            for key, values in self.logged.items():
                self._info[key] = values[self.valid & ~np.isnan(values)].tolist()
        return self._info

    @info.setter
    def info(self, info: dict[str, list[float]]) -> None:
        self._info = info

    def stored(self, field: str) -> Any:
        """A field where it lies, which for a tensor environment's rollout is on its device."""
        return getattr(self, field)

    def with_reward(self, reward: Tensor) -> Self:
        """The same steps with other `[time, env]` rewards."""
        changed = copy.copy(self)
        changed.reward = download(reward.double())
        return changed

    def to(self, device: torch.device) -> Experience:
        """The tensors that a learner takes."""
        device = torch.device(device)
        on_host = is_host(device)

        def moved(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array) if on_host else upload(array, device)

        obs = {name: moved(x) for name, x in self.obs.items()}
        if on_host:
            final_obs = {name: moved(x) for name, x in self.final_obs.items()}
        elif not self.done.any():
            final_obs = {name: x[1:] for name, x in obs.items()}
        else:  # few rows mean anything, so only those travel
            ended = self.done.nonzero()
            places = tuple(moved(np.stack(ended)))
            final_obs = {
                name: torch.zeros_like(obs[name][1:]).index_put_(places, moved(x[ended]))
                for name, x in self.final_obs.items()
            }
        return Experience(
            obs,
            moved(self.start),
            moved(self.action),
            moved(self.reward),
            moved(self.terminated),
            moved(self.valid),
            final_obs,
            None if self.states is None else moved(self.states),
        )


def _lazy_zeros_like(array: np.ndarray) -> np.ndarray:
    """Zeros that take memory only where they are written.

    `np.zeros` does not promise that: it clears recycled memory, and asks for huge pages.
    """
    if array.nbytes < _LAZY_BYTES:
        return np.zeros(array.shape, array.dtype)
    pages = mmap.mmap(-1, array.nbytes, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, array.dtype).reshape(array.shape)
