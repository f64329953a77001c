"""Collecting in a game: each policy gets the transitions of its own agents."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_rl.clock import Clock
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.games.game_env import REWARD, STATUS
from lightning_rl.envs.games.turns import MOVES, TERMINATED
from lightning_rl.envs.spaces import MASK, STATE, Layout, Leaves
from lightning_rl.envs.step import NO_ACTION
from lightning_rl.experience.collector import Collector
from lightning_rl.experience.episodes import Outcomes
from lightning_rl.experience.games.game import Game
from lightning_rl.experience.games.lanes import Lanes
from lightning_rl.experience.games.league import League
from lightning_rl.experience.games.players import Asked, PolicyPlayer, contestants
from lightning_rl.experience.games.table import Table, told_by
from lightning_rl.experience.rollout import Rollout
from lightning_rl.optim.metrics import diverged
from lightning_rl.policy.player import Behavior, Player


class Pupil(NamedTuple):
    """What the collector needs of an algorithm.

    Attributes:
        length: That of its rollouts, or None if it stores whole episodes.
        by_row: Whether its exploration keeps noise for each row, so that all must always be asked.
    """

    player: Player
    behavior: Behavior
    length: int | None
    by_row: bool


class Learner(PolicyPlayer):
    """A policy that explores, and notes its moves. Lane `game * seats + place` is one agent's."""

    def __init__(self, pupil: Pupil, table: Table, seats: list[int], envs: Environments) -> None:
        policy: Any = pupil.player.policy
        super().__init__(policy, table.roster, seats, envs.count, True)
        self.player, self._pupil, self._table, self._envs = pupil.player, pupil, table, envs
        self.seats, self._index = np.array(seats), len(table.contestants)
        self._column = np.zeros(len(table.roster.names), np.int64)
        self._column[seats] = np.arange(len(seats))
        self._all = np.repeat(np.arange(envs.count), len(seats)), np.tile(seats, envs.count)
        leaves, count = Layout(policy.observation_space).leaves, len(self._all[0])
        self._blank = {
            x.name: np.full((count, *x.shape), getattr(x.space, "start", 0), x.dtype)
            for x in leaves
        }
        if self.kind.masked:
            self._blank[MASK] = np.ones_like(table.seen(envs.obs, self.kind, *self._all)[MASK])
        action = policy.actions.uniform(count, None, np.random.default_rng(0))
        self.lanes = Lanes(self._blank, np.zeros_like(action), pupil.length)
        self._earlier, self._first_states = self.states.copy(), None

    def choose(self, asked: Asked, rng: np.random.Generator) -> Any:
        games, seats, obs, start = asked
        lanes, obs = self._lanes_of(games, seats), self._whole(obs, self._envs.obs, games, seats)
        self.lanes.arrive(lanes, obs)
        rows: Any = slice(None)
        if self._pupil.by_row and len(lanes) < len(self._all[0]):
            obs = {name: _scattered(self._blank[name], lanes, x) for name, x in obs.items()}
            asked = Asked(*self._all, obs, _scattered(self._table.is_new[self._all], lanes, start))
            rows = lanes
        self.player.state = self.states[asked.games, asked.seats] if self.states.size else None
        action = self.player.follow(self._pupil.behavior, obs, asked.start)[rows]
        if self.player.state is not None:
            self._earlier[games, seats] = self.states[games, seats] * ~start[:, None]
            self.states[games, seats] = self.player.state[rows]
        self.lanes.move(lanes, action)
        return self.policy.actions.to_env(action)

    def hear(self, told: Leaves) -> None:
        """Take in the rewards and the ends of one step."""
        self.lanes.pay(told[REWARD][:, self.seats].ravel())
        status = told[STATUS][:, self.seats].ravel()
        if len(lanes := ((status > MOVES) & self.lanes.waiting).nonzero()[0]):
            self.lanes.end(lanes, self._seen(told, lanes), status[lanes] == TERMINATED)

    def begin(self) -> None:
        """Note the memory's state before each lane's next transition."""
        self.player.refresh()
        if self.states.size:
            coming = self.states[self._all] * ~self._table.is_new[self._all][:, None]
            self._first_states = np.where(
                self.lanes.waiting[:, None], self._earlier[self._all], coming
            )

    def rollout(self, game_steps: int) -> Rollout:
        """What has been finished since `begin`. That includes a move whose agent is now to move."""
        obs, table = self._envs.obs, self._table
        due = (obs[STATUS] == MOVES) & (table.who == self._index)
        if self._pupil.length and len(lanes := due[self._all].nonzero()[0]):
            self.lanes.arrive(lanes, self._seen(obs, lanes))
        return self.lanes.take(game_steps, self._first_states)

    def state_dict(self) -> dict[str, Any]:
        return {"states": self.states, "earlier": self._earlier, "lanes": self.lanes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.states, self._earlier = state["states"], state["earlier"]
        self.lanes.load_state_dict(state["lanes"])

    def _lanes_of(self, games: np.ndarray, seats: np.ndarray) -> Any:
        return games * len(self.seats) + self._column[seats]

    def _seen(self, obs: Leaves, lanes: np.ndarray) -> Leaves:
        games, seats = (x[lanes] for x in self._all)
        return self._whole(self._table.seen(obs, self.kind, games, seats), obs, games, seats)

    def _whole(self, own: Leaves, obs: Leaves, games: np.ndarray, seats: np.ndarray) -> Leaves:
        own = self.told(own, seats)
        return {**own, STATE: obs[STATE][games]} if STATE in obs else own


class GameCollector(Collector):
    """A step is one of a game, and an episode's return is the mean over the agents that learn."""

    def __init__(
        self, envs: Environments, pupils: Sequence[Pupil], game: Game, clock: Clock, seed: int
    ) -> None:
        self._pupils, self._game, self.rng = pupils, game, np.random.default_rng(seed)
        team: list[Any] = [pupil.player.policy for pupil in pupils]
        self.league = League(team, game.self_play) if game.self_play else None
        super().__init__(envs, pupils[0].player, pupils[0].behavior, 1, clock)

    def collect(self, length: int) -> Rollout:
        envs, table, clock, before = self.envs, self.table, self.clock, self.clock.steps
        for learner in self._learners:
            learner.begin()
        reward, success, *info = np.zeros((2 + len(envs.info_keys), length, envs.count))
        done, logged = np.zeros_like(reward, bool), dict(zip(envs.info_keys, info, strict=True))
        for t in range(length):
            if not np.isfinite(actions := table.moves(envs.obs, self.rng)).all():
                raise diverged(NO_ACTION, clock.steps)
            clock.steps += envs.count
            step = envs.step(actions, clock.steps)
            table.count(told := told_by(step))
            for learner in self._learners:
                learner.hear(told)
            for key, values in step.info.items():
                logged[key][t] = values
            if step.any_ended:
                done[t], success[t] = step.done, step.success
                reward[t] = table.mean_return(table.who < len(self._learners)) * step.done
                self._deal(step.done)
        if self.league is not None:
            self.league.grow(before, clock.steps, self.rng)
        first, *others = (learner.rollout(length * envs.count) for learner in self._learners)
        columns = {"reward": reward, "done": done, "valid": np.ones_like(done), "success": success}
        counts = range(before, clock.steps + 1, envs.count)[1:]
        first.outcomes, first.teammates = Outcomes(self._tally, columns, logged, {}, counts), others
        return first

    def state_dict(self) -> dict[str, Any]:
        own = [self.rng.bit_generator.state, self._rival, self._dealt, len(self._pool)]
        league = self.league and self.league.state_dict()
        parts = {"table": self.table.state_dict(), "own": own, "league": league}
        return {**super().state_dict(), "state": None, **parts}

    def restore(self, state: dict[str, Any]) -> str | None:
        if self.league is not None:
            self.league.load_state_dict(state["league"])
        if reason := super().restore(state):
            return reason
        self.rng.bit_generator.state, self._rival, self._dealt, admitted = state["own"]
        self._admit_pool(admitted)
        self.table.load_state_dict(state["table"])
        return None

    def _forget_episodes(self) -> None:
        super()._forget_episodes()
        envs, game = self.envs, self._game
        self.table = table = Table(envs)
        self._learners: list[Learner] = []
        self._home = np.full(len(table.roster.names), -1)
        for pupil, seats in zip(self._pupils, game.seats(table.roster).values(), strict=True):
            self._learners.append(Learner(pupil, table, seats, envs))
            self._home = np.maximum(self._home, table.admit([(self._learners[-1], seats)]))
        self._learning, self._sides = np.flatnonzero(self._home >= 0), game.sides(table.roster)
        for one, seats in game.fixed(table.roster):
            shares = contestants(one.entrant, table.roster, seats, envs.count, True, one.setting)
            self._home = np.maximum(self._home, table.admit(shares))
        self._pool: list[np.ndarray] = []
        self._rival = self._dealt = 0
        self._deal(np.ones(envs.count, bool))

    def _deal(self, games: np.ndarray) -> None:
        """Seat new games. Many in a row meet the same rival, so that it acts in batches."""
        table, league, rng = self.table, self.league, self.rng
        table.clear(games, self.envs.obs)
        table.who[games] = self._home
        if league is None or not league.pool:
            return
        self._admit_pool(len(league.pool))
        for game in np.flatnonzero(games & (rng.random(len(games)) >= league.options.latest)):
            if self._dealt % len(games) == 0:
                self._rival = int(rng.integers(len(self._pool)))
            others = self._sides[rng.integers(len(self._sides))][1]
            table.who[game, others], self._dealt = self._pool[self._rival][others], self._dealt + 1

    def _admit_pool(self, count: int) -> None:
        table, seats = self.table, self._learning.tolist()
        for team in self.league.pool[len(self._pool) : count] if self.league else ():
            shares = contestants(team, table.roster, seats, self.envs.count, True, "data.self_play")
            self._pool.append(table.admit(shares))


def _scattered(whole: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    whole = whole.copy()
    whole[rows] = values
    return whole
