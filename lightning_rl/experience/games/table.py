"""Who sits where in each copy of a game, and what each has earned."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lightning_rl.envs.environments import Environments
from lightning_rl.envs.games.game_env import REWARD, STATUS
from lightning_rl.envs.games.roster import Kind
from lightning_rl.envs.games.turns import IDLE, MOVES
from lightning_rl.envs.spaces import Leaves
from lightning_rl.envs.step import Step
from lightning_rl.experience.games.players import Asked, Contestant


class Table:
    """Asks the contestants whose turn it is. Its arrays are `[game, seat]`.

    Attributes:
        who: The index of each seat's contestant.
        is_new: True until an agent's first move.
        returns: What each seat has earned in its present game.
        took_part: Whether an agent has been in that seat.
    """

    def __init__(self, envs: Environments) -> None:
        assert envs.roster is not None and envs.action_space.shape
        self.roster, self.contestants = envs.roster, list[Contestant]()
        shape = (envs.count, len(self.roster.names))
        self.who = np.zeros(shape, np.int64)
        self.returns, self.took_part = np.zeros(shape), np.zeros(shape, bool)
        self.is_new = np.ones(shape, bool)
        self._action_shape = (envs.count, *envs.action_space.shape)
        self._place = np.array([self.roster.kind_of[i].seats.index(i) for i in range(shape[1])])
        self._names = {
            id(kind): [(key.partition("/")[2], key) for key in envs.obs if key.startswith(f"{i}/")]
            for i, kind in enumerate(self.roster.kinds)
        }

    def admit(self, shares: Iterable[tuple[Contestant, Sequence[int]]]) -> np.ndarray:
        """Add contestants. Returns the index of the one for each seat, or -1."""
        side = np.full(self.who.shape[1], -1)
        for contestant, seats in shares:
            side[list(seats)] = len(self.contestants)
            self.contestants.append(contestant)
        return side

    def seen(self, obs: Leaves, kind: Kind, games: np.ndarray, seats: np.ndarray) -> Leaves:
        """The observations of some agents of one kind, from those of the whole games."""
        places = self._place[seats]
        return {name: obs[key][games, places] for name, key in self._names[id(kind)]}

    def moves(self, obs: Leaves, rng: np.random.Generator, playing: Any = True) -> np.ndarray:
        """The games' actions. `playing` is false for a game that rests, as `[game, 1]`."""
        actions, due = np.zeros(self._action_shape), (obs[STATUS] == MOVES) & playing
        for index in sorted(set(self.who[due].tolist())):
            contestant = self.contestants[index]
            games, seats = (due & (self.who == index)).nonzero()
            own = self.seen(obs, contestant.kind, games, seats)
            rows = contestant.moves(Asked(games, seats, own, self.is_new[games, seats]), rng)
            actions[games, seats, : rows.shape[1]] = rows
        self.is_new &= ~due
        return actions

    def count(self, told: Leaves, games: Any = True) -> None:
        """Add what the agents of some `[game, 1]` were told to their returns."""
        self.returns += told[REWARD] * games
        self.took_part |= (told[STATUS] != IDLE) & games
        self.is_new |= told[STATUS] > MOVES

    def clear(self, games: np.ndarray, obs: Leaves) -> None:
        """Begin new games, where `[game]` is true, from their first observations."""
        self.returns[games], self.took_part[games], self.is_new[games] = 0, False, True
        self.count(obs, games[:, None])

    def mean_return(self, seats: np.ndarray) -> np.ndarray:
        """For each game, over those of the marked seats that were taken."""
        counted = seats & self.took_part
        mean: np.ndarray = (self.returns * counted).sum(1) / np.maximum(1, counted.sum(1))
        return mean

    def state_dict(self) -> dict[str, Any]:
        """The games in progress."""
        own = [one.state_dict() for one in self.contestants]
        return {"arrays": [self.who, self.returns, self.took_part, self.is_new], "own": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`, with the same contestants."""
        self.who, self.returns, self.took_part, self.is_new = state["arrays"]
        for contestant, own in zip(self.contestants, state["own"], strict=True):
            contestant.load_state_dict(own)


def told_by(step: Step) -> Leaves:
    """What a step has told the agents. Where a game has ended, that is its final observation."""
    if not step.any_ended:
        return step.obs
    return {
        name: np.where(step.done.reshape(-1, *[1] * (x.ndim - 1)), step.final_obs[name], x)
        for name, x in step.obs.items()
    }
