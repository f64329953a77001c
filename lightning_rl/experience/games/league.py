"""A run's earlier selves: a pool to train against, and a ladder to be rated on."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_rl.policy.policy import Policy
from lightning_rl.validation import Count, Fraction

_RUNGS = 4
_ELO = 400 / np.log(10)


class SelfPlay(NamedTuple):
    """`data.self_play`.

    Attributes:
        every: Steps between the copies that join the pool.
        pool: The most that it holds. A new one then replaces one at random.
        latest: The share of the games in which the learner takes every seat.
    """

    every: Count = 10_000
    pool: Count = 20
    latest: Fraction = 0.5


class League:
    """Keeps copies of a team's policies, on the CPU.

    Attributes:
        ladder: Evaluated selves with their ratings: the best, and the latest others.
    """

    def __init__(self, team: Sequence[Policy], options: SelfPlay) -> None:
        self.team, self.options = team, options
        self.pool: list[list[Policy]] = []
        self.ladder: list[tuple[list[Policy], float]] = []

    def grow(self, before: int, after: int, rng: np.random.Generator) -> None:
        """Add the team to the pool, if that falls due between these steps."""
        if before // self.options.every == after // self.options.every:
            return
        if len(self.pool) < self.options.pool:
            self.pool.append(self._copied())
        else:  # in place, since games against it may be in progress
            _load(self.pool[rng.integers(len(self.pool))], _weights(self.team))

    def rate(self, margins: Sequence[Sequence[float]]) -> float:
        """The team's rating, with which it joins the ladder.

        `margins` are those of each game against random moves, and then against each rung. The
        widest counts as a whole win or loss, so that many small pots do not outweigh a large one.
        """
        widest = max(abs(x) for own in margins for x in own) or 1.0
        scores = [[0.5 + 0.5 * x / widest for x in own] for own in margins]
        rating = elo([0.0, *(rung[1] for rung in self.ladder)], scores)
        self.ladder.append((self._copied(), rating))
        if len(self.ladder) > _RUNGS:
            del self.ladder[int(self.ladder[0][1] == max(rung[1] for rung in self.ladder))]
        return rating

    def state_dict(self) -> dict[str, Any]:
        """The weights of all the copies."""
        ladder = [(_weights(team), rating) for team, rating in self.ladder]
        return {"pool": [_weights(team) for team in self.pool], "ladder": ladder}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self.pool = [_load(self._copied(), weights) for weights in state["pool"]]
        self.ladder = [(_load(self._copied(), x), rating) for x, rating in state["ladder"]]

    def _copied(self) -> list[Policy]:
        return [copy.deepcopy(policy).cpu().requires_grad_(False) for policy in self.team]


def elo(ratings: Sequence[float], scores: Sequence[Sequence[float]]) -> float:
    """The likeliest rating, given the scores against opponents with these ratings.

    One drawn game is shared among the opponents, which keeps it finite when all games are won.
    """
    games = np.array([len(own) + 1 / len(scores) for own in scores])
    earned, known = sum(map(sum, scores)) + 0.5, np.array(ratings)
    low, high = known.min() - 4000, known.max() + 4000
    for _ in range(40):
        middle = (low + high) / 2
        expected = (games / (1 + np.exp((known - middle) / _ELO))).sum()
        low, high = (middle, high) if expected < earned else (low, middle)
    return round(float(middle), 1) + 0.0


def _weights(team: Sequence[Policy]) -> list[dict[str, Any]]:
    return [dict(policy.state_dict()) for policy in team]


def _load(team: list[Policy], weights: Sequence[dict[str, Any]]) -> list[Policy]:
    for policy, own in zip(team, weights, strict=True):
        policy.load_state_dict(own)
    return team
