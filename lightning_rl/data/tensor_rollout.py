"""A tensor environment's rollout. It stays on its device until something asks for a value."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_rl.data.rollout import Episode, Experience, Rollout
from lightning_rl.transfers import download, upload

Columns = dict[str, np.ndarray]


class UnreadOutcomes:
    """What the logs and the checks need of a rollout, read in one piece on first use.

    Args:
        columns: `[time, env]`: `finished`, and each episode's `return`, `length` and `success`.
        logged: `[time, env]` for each key in `data.log_info`.
        faults: `[time, env]`, true where something is wrong.
        steps: The step count after each vector step.
        report: Is given the faults and the steps, once they are read. It may raise.
    """

    def __init__(
        self,
        columns: dict[str, Tensor],
        logged: dict[str, Tensor],
        faults: dict[str, Tensor],
        steps: range,
        report: Callable[[Columns, range], None],
    ) -> None:
        groups = (columns, logged, faults)
        self._names = [list(group) for group in groups]
        self._table = torch.stack([x.double() for group in groups for x in group.values()])
        self._steps, self._report = steps, report

    @functools.cached_property
    def _read(self) -> list[Columns]:
        rows = iter(download(self._table))
        groups = [{name: next(rows) for name in names} for names in self._names]
        self._report(groups[2], self._steps)
        return groups

    @functools.cached_property
    def episodes(self) -> list[Episode]:
        """The episodes that finished, in order."""
        columns = self._read[0]
        places = columns["finished"].nonzero()
        found = (columns[name][places].tolist() for name in ("return", "length", "success"))
        return [
            Episode(self._steps[t], reward, int(length), None if math.isnan(won) else won)
            for t, reward, length, won in zip(places[0].tolist(), *found, strict=True)
        ]

    @property
    def logged(self) -> Columns:
        """`[time, env]` for each key in `data.log_info`, with NaN where there was no value."""
        return self._read[1]

    @functools.cached_property
    def info(self) -> dict[str, list[float]]:
        """The values seen of each key in `data.log_info`."""
        return {key: x[~np.isnan(x)].tolist() for key, x in self.logged.items()}


class TensorRollout(Rollout):
    """A `Rollout` whose NumPy fields are copied from the device only if they are read.

    Args:
        experience: The steps.
        outcomes: Their episodes.
        starts_anew: Whether the collector has started new episodes since its last rollout.
        all_valid: Whether it is known that no step was spent on an autoreset.
    """

    def __init__(
        self, experience: Experience, outcomes: UnreadOutcomes, starts_anew: bool, all_valid: bool
    ) -> None:
        self._experience, self._outcomes = experience, outcomes
        self._starts_anew, self._all_valid = starts_anew, all_valid
        self._finals = None

    def __getattr__(self, name: str) -> Any:
        if name in ("_episodes", "_info", "logged"):
            return getattr(self._outcomes, name.lstrip("_"))
        if name not in Experience._fields:
            raise AttributeError(name)
        if name == "valid" and self._all_valid:
            return np.ones(self._experience.valid.shape, bool)
        vars(self)[name] = tree_map_only(Tensor, download, getattr(self._experience, name))
        return vars(self)[name]

    @property
    def starts_anew(self) -> bool:
        return self._starts_anew

    @property
    def outcomes(self) -> UnreadOutcomes:
        return self._outcomes

    def stored(self, field: str) -> Any:
        """A field that has been read or assigned takes the tensor's place."""
        return vars(self).get(field, getattr(self._experience, field))

    def with_reward(self, reward: Tensor) -> Self:
        changed = copy.copy(self)
        changed._experience = self._experience._replace(reward=reward.double())
        vars(changed).pop("reward", None)
        return changed

    def to(self, device: torch.device) -> Experience:
        moved = functools.partial(upload, device=torch.device(device))
        fields = [self.stored(name) for name in Experience._fields]
        return Experience(*tree_map_only((Tensor, np.ndarray), moved, fields))
