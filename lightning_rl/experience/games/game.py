"""The `data` settings that apply to a game, and what they come to in one."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_rl.config.imports import anchored, anchored_path, resolve
from lightning_rl.envs.games.roster import Roster
from lightning_rl.envs.games.seating import policy_seats, policy_spec, seats_named
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.experience.games.league import SelfPlay
from lightning_rl.experience.games.players import Entrant, contestants
from lightning_rl.experience.rule_policy import Rule
from lightning_rl.policy.loading import restore_team
from lightning_rl.policy.policy import Policy
from lightning_rl.storage.checkpoint import locate, read_checkpoint
from lightning_rl.validation import record_from

RANDOM = "random"


class Game:
    """Who learns, and against whom. The arguments are the settings of the same names.

    Attributes:
        given: The names of those that differ from their defaults.
        rivals: The opponents of evaluation, by name.
    """

    def __init__(
        self,
        policies: Any,
        agent_ids: bool,
        central_critic: bool,
        self_play: Any,
        opponents: Any,
        eval_opponents: Any,
    ) -> None:
        mappings = {"policies": policies, "opponents": opponents, "eval_opponents": eval_opponents}
        for name, value in mappings.items():
            if not isinstance(value or {}, Mapping):
                raise InputError(f"data.{name}: expected a mapping by name, got {value!r}.")
        flags = {
            "agent_ids": not agent_ids,
            "central_critic": central_critic,
            "self_play": self_play,
        }
        self.given = [name for name, value in (mappings | flags).items() if value]
        self.policies, self.agent_ids = policies, agent_ids
        is_on = self_play not in (False, None)
        self.self_play = record_from("data.self_play", self_play, SelfPlay) if is_on else None
        self.written = {name: _anchored(mappings[name]) for name in ("opponents", "eval_opponents")}
        self._opponents, rivals = (
            {
                str(key): Opponent(f"data.{name}.{key}", x)
                for key, x in (self.written[name] or {}).items()
            }
            for name in self.written
        )
        self.rivals = ({RANDOM: Opponent("data.self_play", RANDOM)} if is_on else {}) | rivals

    def fixed(self, roster: Roster) -> list[tuple["Opponent", list[int]]]:
        """The opponents that have seats of their own."""
        found = [(x, seats_named(roster, key, x.setting)) for key, x in self._opponents.items()]
        for (one, seats), (other, theirs) in itertools.combinations(found, 2):
            for seat in set(seats) & set(theirs):
                raise InputError(
                    f"{other.setting}: {one.setting} takes {roster.names[seat]!r} too."
                )
        return found

    def sides(self, roster: Roster) -> list[tuple[list[int], list[int]]]:
        """Each way to meet a rival: the seats that the learners then have, and the rival's.

        It takes the place of fixed opponents. In self-play, or without those, it takes all but one
        policy's seats, or all but one seat of the only policy.
        """
        each, fixed = (
            list(self.seats(roster).values()),
            [i for _, own in self.fixed(roster) for i in own],
        )
        learning = [seat for own in each for seat in own]
        if fixed and not self.self_play:
            return [(learning, fixed)]
        each = each if len(each) > 1 else [[seat] for seat in learning]
        return [(own, [seat for seat in learning if seat not in own]) for own in each]

    def trust(self, trusted: bool) -> None:
        """Whether opponents' checkpoints may name code."""
        for one in (*self._opponents.values(), *self.rivals.values()):
            one.trusted = trusted

    def require_unused(self) -> None:
        """For an environment that is no game."""
        for name in self.given:
            raise InputError(f"data.{name}: applies only when data.env is a PettingZoo game.")

    def seats(self, roster: Roster) -> dict[str, list[int]]:
        """Those of each policy that learns."""
        return policy_seats(
            roster, self.policies, [i for _, own in self.fixed(roster) for i in own]
        )

    def specs(self, roster: Roster, state_size: int) -> list[EnvSpec]:
        """The spaces of each policy that learns."""
        seats = self.seats(roster)
        if self.self_play and (roster.agents is None or sum(map(len, seats.values())) < 2):
            raise InputError(
                "data.self_play: needs at least two of the game's `possible_agents` that learn."
            )
        for name in self.rivals.keys() & set(roster.names):
            raise InputError(f"data.eval_opponents.{name}: is an agent's name. Choose another.")
        return [policy_spec(roster, *pair, self.agent_ids, state_size) for pair in seats.items()]

    def require_fit(self, roster: Roster) -> None:
        """Refuse an opponent that cannot take its seats, before the run has need of it."""
        others = sorted({seat for _, theirs in self.sides(roster) for seat in theirs})
        for one, seats in (*self.fixed(roster), *((x, others) for x in self.rivals.values())):
            contestants(one.entrant, roster, seats, 1, True, one.setting)

    def tags(self, roster: Roster) -> list[str]:
        """Those that an evaluation adds in a game."""
        own = [f"{name}/mean_reward" for name in scored_names(roster)]
        against = [*own, "mean_reward", "win_rate", "draw_rate", "loss_rate"]
        own += [f"{name}/{tag}" for name in self.rivals for tag in against]
        return [f"eval/{tag}" for tag in own + ["rating"] * bool(self.self_play)]


def scored_names(roster: Roster) -> list[str]:
    """For each seat, the name under which its returns are logged."""
    return (
        roster.names
        if roster.agents
        else [roster.kind_of[i].name for i in range(len(roster.names))]
    )


class Opponent:
    """Code is imported at once, so that trust judges it. A checkpoint is read when it must play."""

    def __init__(self, setting: str, value: Any) -> None:
        self.setting, self._path, self.trusted = setting, None, False
        self._entrant: Entrant = None
        if isinstance(value, Policy):
            self._entrant = [value]
        elif isinstance(value, Path) or (isinstance(value, str) and _is_path(value)):
            self._path = value
        elif not (isinstance(value, str) and value.lower() == RANDOM):
            self._entrant = Rule(resolve(setting, value) if isinstance(value, str) else value)

    @property
    def entrant(self) -> Entrant:
        if self._path is not None and self._entrant is None:
            try:
                path = locate(self._path)
                self._entrant = restore_team(read_checkpoint(path), path, self.trusted, {})
            except InputError as error:
                advice = " A rule goes as file.py:name." * ("There is no" in str(error))
                raise InputError(f"{self.setting}: {error}{advice}") from error
        return self._entrant


def _is_path(text: str) -> bool:
    return text.lower() != RANDOM and not (":" in text and text.rpartition(":")[2].isidentifier())


def _anchored(opponents: Any) -> Any:
    def whole(text: str) -> str:
        return (
            text
            if text.lower() == RANDOM
            else (anchored_path if _is_path(text) else anchored)(text, Path.cwd())
        )

    return opponents and {k: whole(x) if isinstance(x, str) else x for k, x in opponents.items()}
