"""The seats of a game, and the spaces of those who take them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from lightning_rl.envs.backends.api_check import check_action_space
from lightning_rl.envs.games.turns import MOVES, Turn, broken, turns_of
from lightning_rl.envs.masks import MASK_KEY, ObservedMask
from lightning_rl.envs.spaces import Layout, action_choices
from lightning_rl.errors import InputError

_GAMES, _STEPS, _FEWEST_PADDED = 8, 300, 64
"""How much random play shows who takes part in a game that does not list its agents."""


@dataclass
class Kind:
    """Seats whose agents have equal spaces.

    Attributes:
        masked: Whether they are told their legal actions.
        mask_in_obs: Whether that is in their observations.
    """

    observation_space: Any
    action_space: Any
    name: str = ""
    seats: list[int] = field(default_factory=list)
    masked: bool = False
    mask_in_obs: bool = False


class Roster:
    """Each of `possible_agents` has a seat. In a game without that list, agents take free ones.

    Attributes:
        names: Of each seat.
        agents: Those that own the seats, or None if agents come and go under any name.
        pads: Whether an agent's spaces change between games, so that all are padded to one size.
        state_size: The length of the game's flat `state()`, or 0 if it has none.
    """

    def __init__(self, game: Any) -> None:
        listed = getattr(game, "possible_agents", None)
        self.agents = list(listed) if listed else None
        self.kinds: list[Kind] = []
        self.names: list[str] = []
        self.pads = False
        first = turns_of(game).reset(0)
        if not first:
            raise InputError("data.env: the game has no agents after its reset().")
        self.state_size = 0
        with contextlib.suppress(Exception):  # most games have none, and say so in many ways
            self.state_size = flat_state(game).size
        if self.agents is None:
            self._seat_strangers(game)
        for agent in self.agents or ():
            self._add_seat(self._kind_for(*spaces_of(game, agent)), str(agent))
        in_info = any(MASK_KEY in turn.info for turn in first)
        for kind in self.kinds:
            kind.name = kind.name or common_name([self.names[seat] for seat in kind.seats])
            kind.mask_in_obs = bool(
                ObservedMask(kind.observation_space, kind.action_space, 1).names
            )
            is_discrete = bool(action_choices(kind.action_space))
            kind.masked = kind.mask_in_obs or (is_discrete and (in_info or self.pads))
        self.kind_of = {seat: kind for kind in self.kinds for seat in kind.seats}

    def _kind_for(self, observed: Space[Any], taken: Space[Any]) -> Kind:
        for kind in self.kinds:
            if (kind.observation_space, kind.action_space) == (observed, taken):
                return kind
        self.kinds.append(Kind(observed, taken))
        return self.kinds[-1]

    def _add_seat(self, kind: Kind, name: str) -> None:
        kind.seats.append(len(self.names))
        self.names.append(name)

    def _seat_strangers(self, game: Any) -> None:
        """At least twice as many seats of each kind as random play has filled at once."""
        seen: list[tuple[Any, Any, Any]] = []
        crowds: list[list[int]] = []
        for seed in range(_GAMES):
            turns, rng = turns_of(game), np.random.default_rng(seed)
            told, places = turns.reset(seed), {}
            for _ in range(_STEPS):
                for agent in (one for one in game.agents if one not in places):
                    places[agent] = len(seen)
                    seen.append((agent, *spaces_of(game, agent)))
                crowds.append([places[agent] for agent in game.agents])
                if not (
                    moves := {x.agent: _any_move(game, x, rng) for x in told if x.status == MOVES}
                ):
                    break
                told = turns.step(moves, False)
        latest = {agent: pair for agent, *pair in seen}
        self.pads = any(latest[agent] != pair for agent, *pair in seen)
        if self.pads:
            seen = _padded(seen)
        kinds = [self._kind_for(*pair) for _, *pair in seen]
        for kind in self.kinds:
            own = [str(one[0]) for one, its in zip(seen, kinds, strict=True) if its is kind]
            kind.name = common_name(own) if len(self.kinds) > 1 else "agents"
            most = max(Counter(id(kinds[i]) for i in crowd)[id(kind)] for crowd in crowds)
            # A round number, on which copies agree even if the game does not follow its seed.
            for place in range(max(1 << (2 * most + 1).bit_length(), _FEWEST_PADDED * self.pads)):
                self._add_seat(kind, f"{kind.name} {place}")


def common_name(names: Sequence[str]) -> str:
    """What `player_0` and `player_1` are called together: `player`."""
    equal = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    shared = "".join(letters[0] for letters in equal).rstrip("0123456789").rstrip("_- ")
    return shared if shared and len(set(names)) > 1 else names[0]


def spaces_of(game: Any, agent: Any) -> tuple[Space[Any], Space[Any]]:
    """An agent's observation and action space, if a policy can have them."""
    try:
        found = game.observation_space(agent), game.action_space(agent)
        Layout(found[0])
        check_action_space(found[1])
    except InputError as error:
        raise broken(agent, f"cannot learn: {str(error).partition(': ')[2].rstrip('.')}") from None
    except (LookupError, AttributeError, TypeError) as error:
        raise broken(agent, f"has no observation_space() or action_space() ({error!r})") from error
    return found


def flat_state(game: Any) -> np.ndarray:
    """A game's `state()` as a vector."""
    state, space = game.state(), getattr(game, "state_space", None)
    if space is not None and not isinstance(space, spaces.Box):
        state = spaces.flatten(space, state)
    is_picture = np.ndim(state) > 1 and np.asarray(state).dtype == np.uint8
    return np.ravel(state).astype(np.float32) / (255 if is_picture else 1)


def mask_of(turn: Turn) -> Any:
    """The legal actions, from the observation or else from `info`, or None."""
    observed = turn.observation if isinstance(turn.observation, Mapping) else {}
    return observed.get(MASK_KEY, turn.info.get(MASK_KEY))


def _any_move(game: Any, turn: Turn, rng: np.random.Generator) -> Any:
    space, mask = game.action_space(turn.agent), mask_of(turn)
    space.seed(int(rng.integers(2**31)))
    is_masked = mask is not None and isinstance(space, spaces.Discrete)
    return space.sample(np.asarray(mask, np.int8)) if is_masked else space.sample()


def _padded(seen: list[tuple[Any, Any, Any]]) -> list[tuple[Any, Any, Any]]:
    """The same agents, all with spaces that leave room above the largest."""
    sizes = []
    for agent, observed, taken in seen:
        vector = without_mask(observed)
        if not (isinstance(vector, spaces.Box) and isinstance(taken, spaces.Discrete)):
            raise broken(agent, "has other spaces in each game, so it needs a Box and a Discrete")
        sizes.append((spaces.flatdim(vector), int(taken.n)))
    inputs, choices = (1 << max(column).bit_length() for column in zip(*sizes, strict=True))
    return [
        (one[0], spaces.Box(-np.inf, np.inf, (inputs,)), spaces.Discrete(choices)) for one in seen
    ]


def without_mask(observed: Any) -> Any:
    """An observation or its space, without the usual Dict that only adds an `action_mask`."""
    is_pair = isinstance(observed, Mapping) and set(observed) == {"observation", MASK_KEY}
    return observed["observation"] if is_pair else observed
