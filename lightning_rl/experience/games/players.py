"""Those who can take a seat in a game: policies, rules and chance."""

import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from lightning_rl.envs.backends.action_rows import ActionRows
from lightning_rl.envs.games.roster import Kind, Roster
from lightning_rl.envs.games.seating import own_spec
from lightning_rl.envs.matching import require_fit
from lightning_rl.envs.spaces import MASK, SEAT, Leaves
from lightning_rl.errors import InputError
from lightning_rl.experience.rule_policy import Chooser, Rule
from lightning_rl.policy.actions import make_actions
from lightning_rl.policy.player import Player
from lightning_rl.policy.policy import Policy


class Asked(NamedTuple):
    """Agents of one kind, each in a game and a seat, with what it sees and whether it is new."""

    games: np.ndarray
    seats: np.ndarray
    obs: Leaves
    start: np.ndarray


class Contestant:
    """Moves for agents of one kind, in any number of games at once."""

    def __init__(self, kind: Kind) -> None:
        self.kind, self._rows = kind, ActionRows(kind.action_space)

    def moves(self, asked: Asked, rng: np.random.Generator) -> np.ndarray:
        """Their actions, in the game's units, as `[agent, size]`."""
        return self._rows.join(self.choose(asked, rng))

    def choose(self, asked: Asked, rng: np.random.Generator) -> Any:
        """A batch of their actions."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """What it remembers of the games in progress."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""


class Chance(Contestant):
    """Takes each legal action equally often."""

    def __init__(self, kind: Kind) -> None:
        super().__init__(kind)
        self._actions = make_actions(kind.action_space, False)

    def choose(self, asked: Asked, rng: np.random.Generator) -> Any:
        return self._actions.to_env(
            self._actions.uniform(len(asked.start), asked.obs.get(MASK), rng)
        )


class RulePlayer(Contestant):
    """A user's rule. Each agent of each game has a copy of its own."""

    def __init__(self, kind: Kind, rule: Rule) -> None:
        super().__init__(kind)
        one = {"observation_space": kind.observation_space, "action_space": kind.action_space}
        self._rule, self._one = rule, types.SimpleNamespace(count=1, first=self, **one)
        self._copies: dict[tuple[int, int], tuple[Chooser, list[Leaves]]] = {}

    def moves(self, asked: Asked, rng: np.random.Generator) -> np.ndarray:
        places = zip(asked.games.tolist(), asked.seats.tolist(), strict=True)
        rows = [
            self._move(place, {name: x[i : i + 1] for name, x in asked.obs.items()}, asked.start[i])
            for i, place in enumerate(places)
        ]
        return np.concatenate(rows)

    def _move(self, place: tuple[int, int], obs: Leaves, is_first: bool) -> np.ndarray:
        if is_first or place not in self._copies:
            envs: Any = self._one
            self._copies[place] = (self._rule.chooser(envs), [])
        choose, seen = self._copies[place]
        seen += [obs] * self._rule.may_remember
        action = choose(obs, np.array([is_first]), None)
        space = self.kind.action_space  # a forfeit must not pass for the other side's win
        if (
            MASK in obs
            and isinstance(space, Discrete)
            and not obs[MASK][0, action[0] - space.start]
        ):
            raise InputError(f"A rule chose the action {action[0]}, which its mask forbids.")
        return self._rows.join(action)

    def state_dict(self) -> dict[str, Any]:
        return {"seen": [(place, seen) for place, (_, seen) in self._copies.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A rule's state cannot be saved, so it is shown its games again."""
        for place, seen in state["seen"]:
            self._copies[place] = (self._rule.chooser(self._one), [])  # type: ignore[arg-type]
            for number, obs in enumerate(seen):
                self._move(place, obs, not number)


class PolicyPlayer(Contestant):
    """A policy in these `seats`. It acts for all its agents in one batch."""

    def __init__(
        self, policy: Policy, roster: Roster, seats: Sequence[int], games: int, samples: bool
    ) -> None:
        super().__init__(roster.kind_of[seats[0]])
        self.policy, self.player, self._samples = policy, Player(policy), samples
        self.place = np.zeros(len(roster.names), np.int64)  # among the policy's own agents
        if SEAT in policy.inputs and policy.spec.seats:
            self.place[list(seats)] = [
                policy.spec.seats["agents"].index(roster.names[i]) for i in seats
            ]
        size = policy.memory.state_size if policy.memory else 0
        self.states = np.zeros((games, len(roster.names), size), np.float32)

    def choose(self, asked: Asked, rng: np.random.Generator) -> Any:
        games, seats, obs, start = asked
        self.player.state = self.states[games, seats] if self.states.size else None
        action = self.player.act(self.told(obs, seats), start, rng if self._samples else None)
        if self.states.size:
            self.states[games, seats] = self.player.state
        return self.policy.actions.to_env(action)

    def told(self, obs: Leaves, seats: np.ndarray) -> Leaves:
        """With the seat, for a policy that reads it."""
        return {**obs, SEAT: self.place[seats]} if SEAT in self.policy.inputs else obs

    def state_dict(self) -> dict[str, Any]:
        return {"states": self.states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.states = state["states"]


Entrant = Sequence[Policy] | Rule | None
"""A team's policies, a rule, or None for random moves."""


def contestants(
    entrant: Entrant, roster: Roster, seats: Sequence[int], games: int, samples: bool, setting: str
) -> list[tuple[Contestant, list[int]]]:
    """Those who take `seats` for an entrant, each with its share of them."""
    if entrant is None or isinstance(entrant, Rule):
        shares = [(kind, [i for i in kind.seats if i in seats]) for kind in roster.kinds]
        return [
            (Chance(kind) if entrant is None else RulePlayer(kind, entrant), own)
            for kind, own in shares
            if own
        ]
    found: dict[tuple[int, int], list[int]] = {}
    for seat in seats:
        name, kind = roster.names[seat], roster.kind_of[seat]
        own = [
            i for i, x in enumerate(entrant) if name in (x.spec.seats or {"agents": ()})["agents"]
        ]
        if not own and (len(entrant) > 1 or (entrant[0].spec.seats and SEAT in entrant[0].inputs)):
            raise InputError(f"{setting}: none of its policies has played as {name!r}.")
        found.setdefault((own[0] if own else 0, kind.seats[0]), []).append(seat)
    for (index, _), own in found.items():
        trained, given = entrant[index].spec.as_agent(), own_spec(roster.kind_of[own[0]])
        require_fit(trained, given, f"{setting}: as {roster.names[own[0]]!r}")
    return [
        (PolicyPlayer(entrant[index], roster, own, games, samples), own)
        for (index, _), own in found.items()
    ]
