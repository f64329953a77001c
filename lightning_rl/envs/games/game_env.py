"""A game as one Gymnasium environment, so that workers, time-outs and resume serve it as they are.

Its action has a row for each seat, in that agent's own units. Its observation has, for each seat,
a `STATUS` and a `REWARD`, and under each kind's number what its agents were last shown.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lightning_rl.envs.backends.action_rows import ActionRows
from lightning_rl.envs.backends.restoring import saves_itself
from lightning_rl.envs.backends.returned_values import MisfitError, one_number
from lightning_rl.envs.games.roster import (
    Kind,
    Roster,
    flat_state,
    mask_of,
    spaces_of,
    without_mask,
)
from lightning_rl.envs.games.turns import IDLE, MOVES, TERMINATED, TRUNCATED, Turn, broken, turns_of
from lightning_rl.envs.masks import flat_mask, in_order
from lightning_rl.envs.spaces import MASK, STATE, Layout, action_choices, is_image
from lightning_rl.errors import InputError

STATUS, REWARD = "status", "reward"


def as_environment(game: Any, limit: int | None, with_state: bool) -> "GameEnv":
    """`limit` is a time limit, and `with_state` adds the `STATE` that a central critic reads."""
    return (SavingGameEnv if saves_itself(game.unwrapped) else GameEnv)(game, limit, with_state)


class GameEnv(gym.Env[Any, Any]):
    """An episode is a game, which ends when no agent is left to move."""

    def __init__(self, game: Any, limit: int | None, with_state: bool) -> None:
        self.game, self.limit, self.roster = game, limit, Roster(game)
        self.bare_game = game.unwrapped
        self.metadata, self._turns = dict(getattr(game, "metadata", {})), turns_of(game)
        roster, count = self.roster, len(self.roster.names)
        self._arrays: dict[str, np.ndarray] = {
            STATUS: np.zeros(count, np.int8),
            REWARD: np.zeros(count, np.float32),
        }
        self._rows: dict[int, _SeatRows] = {}
        for number, kind in enumerate(roster.kinds):
            own = {
                x.name: np.zeros((len(kind.seats), *x.shape), x.dtype)
                for x in Layout(kind.observation_space).leaves
            }
            if kind.masked:
                own[MASK] = np.ones((len(kind.seats), sum(action_choices(kind.action_space))), bool)
            self._arrays |= {f"{number}/{name}": x for name, x in own.items()}
            self._rows |= {seat: _SeatRows(kind, own, i) for i, seat in enumerate(kind.seats)}
        if with_state:
            self._ends = np.cumsum(
                [spaces.flatdim(roster.kind_of[i].observation_space) for i in range(count)]
            )
            self._arrays[STATE] = np.zeros(roster.state_size or self._ends[-1], np.float32)
        self.observation_space = spaces.Dict({k: _box(x) for k, x in self._arrays.items()})
        width = max(ActionRows(kind.action_space).size for kind in roster.kinds)
        self.action_space = spaces.Box(-np.inf, np.inf, (count, width), np.float64)
        self._owners = {agent: seat for seat, agent in enumerate(roster.agents or ())}
        self._seats: dict[Any, int] = {}
        self._moving: list[Any] = []
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Each game gets a seed, so that it can be played again from this generator's state."""
        super().reset(seed=seed)
        for name, x in self._arrays.items():
            x.fill(name.endswith(MASK))
        self._seats, self._steps = {}, 0
        self._write(self._turns.reset(int(self.np_random.integers(2**31))))
        if not self._moving:
            raise InputError("data.env: the game has no agent to move after its reset().")
        return self._arrays, {}

    def step(self, action: np.ndarray) -> Any:
        seats, self._steps = self._seats, self._steps + 1
        moves = {one: self._rows[seats[one]].action(action[seats[one]]) for one in self._moving}
        info = self._write(self._turns.step(moves, self._steps == self.limit))
        if not self._moving and seats:
            raise broken(
                next(iter(seats)), "left `agents`, but is neither terminated nor truncated"
            )
        return self._arrays, 0.0, not self._moving, False, info

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _write(self, turns: list[Turn]) -> dict[str, Any]:
        """Returns the first turn's `info`, for `data.log_info`."""
        status, reward = self._arrays[STATUS], self._arrays[REWARD]
        status.fill(IDLE)
        reward.fill(0)
        seats = [self._seat_of(turn.agent) for turn in turns]
        for turn, seat in zip(turns, seats, strict=True):
            try:
                earned = (
                    turn.reward if type(turn.reward) is float else one_number(turn.reward, "reward")
                )
                if not math.isfinite(earned):
                    raise MisfitError(earned, "the reward", "it must be finite")
                status[seat], reward[seat] = turn.status, earned
                self._rows[seat].write(self._padded(turn, seat) if self.roster.pads else turn)
            except MisfitError as error:
                cause = f"was given {error.value} in {error.place}: {error.reason}"
                raise broken(turn.agent, cause) from None
        self._moving = [turn.agent for turn in turns if turn.status == MOVES]
        if STATE in self._arrays and (self._moving or TRUNCATED in status):
            self._write_state(turns)
        for turn in turns:
            if turn.status != MOVES:
                del self._seats[turn.agent]
        return {key: x for key, x in turns[0].info.items() if np.isscalar(x)} if turns else {}

    def _write_state(self, turns: list[Turn]) -> None:
        state = self._arrays[STATE]
        if self.roster.state_size:
            state[:] = flat_state(self.game)
            return
        state.fill(0)
        told = {turn.agent: turn for turn in turns}
        for agent in {**told, **dict.fromkeys(self.game.agents)}:
            turn = told.get(agent) or Turn(agent, IDLE, self.game.observe(agent), 0.0, {})
            if turn.status != TERMINATED:
                seat = self._seat_of(agent)
                seen = (self._padded(turn, seat) if self.roster.pads else turn).observation
                flat: Any = spaces.flatten(self.roster.kind_of[seat].observation_space, seen)
                state[self._ends[seat] - len(flat) : self._ends[seat]] = (
                    flat / self._rows[seat].ranges
                )

    def _seat_of(self, agent: Any) -> int:
        if agent in self._seats:
            return self._seats[agent]
        roster = self.roster
        if roster.agents is not None:
            if agent not in self._owners:
                raise broken(agent, "is not in `possible_agents`, so no policy covers it")
            return self._seats.setdefault(agent, self._owners[agent])
        own, taken = spaces_of(self.game, agent), set(self._seats.values())
        kinds = [
            x for x in roster.kinds if roster.pads or (x.observation_space, x.action_space) == own
        ]
        if not (free := [seat for kind in kinds for seat in kind.seats if seat not in taken]):
            cause = "finds all seats taken" if kinds else "has spaces that no policy covers"
            raise broken(agent, f"{cause}. Give the game a list of its `possible_agents`")
        return self._seats.setdefault(agent, free[0])

    def _padded(self, turn: Turn, seat: int) -> Turn:
        if turn.observation is None:
            return turn
        kind, mask = self.roster.kind_of[seat], mask_of(turn)
        seen = np.ravel(without_mask(turn.observation))
        legal = np.ones(self.game.action_space(turn.agent).n) if mask is None else np.ravel(mask)
        legal = legal if legal.any() else np.ones_like(legal)  # as in PettingZoo's own example
        more = (kind.observation_space.shape[0] - len(seen), kind.action_space.n - len(legal))
        if min(more) < 0:
            raise broken(turn.agent, "has far larger spaces than any agent of the first games")
        padded = {"action_mask": np.pad(legal, (0, more[1]))}
        return turn._replace(observation=np.pad(seen, (0, more[0])), info=padded)


class SavingGameEnv(GameEnv):
    """For a game that has `state_dict` and `load_state_dict`."""

    def state_dict(self) -> dict[str, Any]:
        """The game's state, and who sits where."""
        own = [list(self._seats.items()), self._moving, self._steps]
        return {"game": self.game.unwrapped.state_dict(), "arrays": self._arrays, "own": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self.game.unwrapped.load_state_dict(state["game"])
        seats, self._moving, self._steps = state["own"]
        self._seats = dict(seats)
        for name, x in self._arrays.items():
            x[...] = state["arrays"][name]


class _SeatRows:
    """One seat's rows of its kind's arrays."""

    def __init__(self, kind: Kind, arrays: dict[str, np.ndarray], place: int) -> None:
        leaves = Layout(kind.observation_space).leaves
        self._leaves = [(leaf, arrays[leaf.name][place, ...]) for leaf in leaves]
        sizes = [spaces.flatdim(leaf.space) for leaf in leaves]
        self.ranges = np.repeat([255 if is_image(leaf.space) else 1 for leaf in leaves], sizes)
        self._mask = arrays[MASK][place] if kind.masked else None
        self._space, self._rows = kind.action_space, ActionRows(kind.action_space)
        self._is_choice = isinstance(kind.action_space, spaces.Discrete)

    def action(self, row: np.ndarray) -> Any:
        return int(row[0]) if self._is_choice else self._rows.split(row[: self._rows.size])

    def write(self, turn: Turn) -> None:
        """Nothing is learned from the observation after a termination, so it may be odd."""
        is_used = turn.status != TERMINATED
        for leaf, row in self._leaves if is_used or turn.observation is not None else ():
            values = leaf.read(turn.observation)
            is_finite = values.dtype.kind != "f" or np.isfinite(values).all()
            if not is_used and (leaf.is_category or not is_finite):
                continue
            if leaf.is_category:
                leaf.check_categories(values)
            elif not is_finite:
                raise MisfitError(values, leaf.place, "it must be finite")
            row[...] = values
        mask = mask_of(turn) if turn.status == MOVES or self._mask is not None else None
        if self._mask is None:
            if mask is not None and action_choices(self._space):
                raise broken(turn.agent, "has an action mask now, but none after reset()")
            return
        flags = True if mask is None else flat_mask(in_order(mask, self._space), self._mask.size)
        if not (is_any := np.any(flags)) and turn.status == MOVES:
            raise broken(turn.agent, "must move, but its action mask allows nothing")
        self._mask[...] = flags if is_any else True


def _box(x: np.ndarray) -> spaces.Box:
    dtype: Any = x.dtype
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, x.shape, dtype)
    return (
        spaces.Box(0, 1, x.shape, dtype)
        if dtype.kind == "b"
        else spaces.Box(-np.inf, np.inf, x.shape)
    )
