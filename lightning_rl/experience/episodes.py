"""The returns and lengths of episodes. They are counted on the host, when something asks."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_rl.transfers import Array, download_together

Columns = dict[str, np.ndarray]


class Episode(NamedTuple):
    """A finished episode. Its reward is raw."""

    step: int
    reward: float
    length: int
    success: float | None


class Outcomes:
    """What the logs and the checks need of one rollout. A device's are read in one piece.

    Args:
        tally: Counts them, after those of all earlier rollouts.
        columns: `[time, env]`: the raw `reward`, and `done`, `valid` and `success`.
        logged: `[time, env]` for each key in `data.log_info`, with NaN where there was no value.
        faults: `[time, env]` flags, under what is wrong where they are true.
        steps: The step count after each vector step.
    """

    def __init__(
        self,
        tally: "EpisodeTally",
        columns: dict[str, Array],
        logged: dict[str, Array],
        faults: dict[str, Array],
        steps: range,
    ) -> None:
        self._tally, self.groups, self.steps = tally, [columns, logged, faults], steps
        self.found: tuple[list[Episode], dict[str, list[float]]] | None = None
        tally.unread.append(self)

    @property
    def episodes(self) -> list[Episode]:
        """Those that finished, in order."""
        return (self.found or self._tally.read_up_to(self))[0]

    @property
    def info(self) -> dict[str, list[float]]:
        """The values seen of each key in `data.log_info`."""
        return (self.found or self._tally.read_up_to(self))[1]


class EpisodeTally:
    """The episodes in progress, as far as the rollouts have been read.

    Args:
        envs: How many there are.
        report: Is given a rollout's faults and its steps, if it has such flags. It may raise.
    """

    def __init__(self, envs: int, report: Callable[[Columns, range], None]) -> None:
        self.returns, self.lengths = np.zeros(envs), np.zeros(envs, np.int64)
        self.has_ended = np.zeros(envs, bool)
        self.unread: deque[Outcomes] = deque()
        self._report = report

    def catch_up(self) -> None:
        """Read every rollout so far."""
        if self.unread:
            self.read_up_to(self.unread[-1])

    def read_up_to(self, last: Outcomes) -> tuple[list[Episode], dict[str, list[float]]]:
        """One that raises stays unread, and so prevents any save."""
        while last.found is None:
            columns, logged, faults = download_together((first := self.unread[0]).groups)
            if faults:
                self._report(faults, first.steps)
            valid = columns["valid"]
            info = {key: x[(valid != 0) & ~np.isnan(x)].tolist() for key, x in logged.items()}
            first.found, first.groups = (self._episodes(columns, first.steps), info), []
            self.unread.popleft()
        return last.found

    def _episodes(self, columns: Columns, steps: range) -> list[Episode]:
        reward, done, episodes, counted = columns["reward"], columns["done"], [], 0
        for t in np.flatnonzero(done.any(1)).tolist() if np.count_nonzero(done) else ():
            self._add(reward[counted : t + 1])
            counted, ended = t + 1, done[t].nonzero()[0]
            for env in ended[columns["valid"][t, ended] != 0].tolist():
                won = columns["success"].item(t, env)
                totals = (self.returns.item(env), self.lengths.item(env))
                episodes.append(Episode(steps[t], *totals, None if math.isnan(won) else won))
            self.returns[ended], self.lengths[ended], self.has_ended[ended] = 0.0, 0, True
        self._add(reward[counted:])
        return episodes

    def _add(self, reward: np.ndarray) -> None:
        self.returns += reward[0] if len(reward) == 1 else reward.sum(0)
        self.lengths += len(reward)
