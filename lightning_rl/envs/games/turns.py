"""PettingZoo's two protocols as one: after each step, who must move, and who is out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lightning_rl.errors import InputError

IDLE, MOVES, TERMINATED, TRUNCATED = range(4)
"""What a step means for an agent."""


class Turn(NamedTuple):
    """What an agent is told. `reward` is all that it has earned since it was last told."""

    agent: Any
    status: int
    observation: Any
    reward: Any
    info: Mapping[str, Any]


def is_game(env: Any) -> bool:
    """Whether this is a PettingZoo game."""
    return _has_base(env, "ParallelEnv") or _has_base(env, "AECEnv")


def turns_of(game: Any) -> "Simultaneous | Sequential":
    """The way to play a game."""
    return Simultaneous(game) if _has_base(game, "ParallelEnv") else Sequential(game)


def broken(agent: Any, cause: str) -> InputError:
    """The error for a game that breaks the protocol."""
    return InputError(f"data.env: the game's agent {agent!r} {cause}.")


class Simultaneous:
    """A Parallel game, in which all agents move at each step."""

    def __init__(self, game: Any) -> None:
        self.game = game

    def reset(self, seed: int) -> list[Turn]:
        """Start a game."""
        obs, infos = _unpacked(self.game.reset(seed=seed), "reset", ("observations", "infos"))
        return [
            Turn(agent, MOVES, _entry(obs, agent, "observation"), 0.0, infos.get(agent) or {})
            for agent in self.game.agents
        ]

    def step(self, actions: dict[Any, Any], cut: bool) -> list[Turn]:
        """Make these moves. `cut` ends the game at a time limit."""
        names = ("observations", "rewards", "terminations", "truncations", "infos")
        obs, rewards, ends, cuts, infos = _unpacked(self.game.step(dict(actions)), "step", names)
        alive, turns = dict.fromkeys(self.game.agents), []
        for agent in {**actions, **alive}:
            moved = agent in actions
            flags = (
                (_entry(ends, agent, "termination"), _entry(cuts, agent, "truncation"))
                if moved
                else (False, False)
            )
            if not any(flags) and agent not in alive:
                raise broken(agent, "left `agents`, but is neither terminated nor truncated")
            status = TERMINATED if flags[0] else TRUNCATED if flags[1] or cut else MOVES
            reward = _entry(rewards, agent, "reward") if moved else rewards.get(agent, 0.0)
            seen = obs.get(agent) if flags[0] else _entry(obs, agent, "observation")
            turns.append(Turn(agent, status, seen, reward, infos.get(agent) or {}))
        stays = [turn.agent for turn in turns if turn.status != MOVES and turn.agent in alive]
        if stays and any(turn.status == MOVES for turn in turns):
            raise broken(stays[0], "is terminated or truncated, but is still in `agents`")
        return turns


class Sequential:
    """An AEC game, in which one agent moves at each step."""

    def __init__(self, game: Any) -> None:
        self.game = game

    def reset(self, seed: int) -> list[Turn]:
        """Start a game."""
        self.game.reset(seed=seed)
        return list(self._turns(False))

    def step(self, actions: dict[Any, Any], cut: bool) -> list[Turn]:
        """Make the one move. `cut` ends the game at a time limit."""
        (action,) = actions.values()
        self.game.step(action)
        return list(self._turns(cut))

    def _turns(self, cut: bool) -> Iterator[Turn]:
        game = self.game
        while agents := list(game.agents):
            ends, cuts, agent = game.terminations, game.truncations, game.agent_selection
            status = {
                one: TERMINATED
                if _entry(ends, one, "termination")
                else TRUNCATED
                if _entry(cuts, one, "truncation") or cut
                else MOVES
                for one in agents
            }
            if MOVES not in status.values():  # a game that is over need not be tidied up
                yield from (self._told(one, status[one]) for one in agents)
                return
            if agent not in status:
                raise broken(agent, "is the `agent_selection`, but is not in `agents`")
            yield self._told(agent, status[agent])
            if status[agent] == MOVES:
                return
            game.step(None)
            if agent in game.agents:
                raise broken(agent, "is out, but is still in `agents` after its step(None)")

    def _told(self, agent: Any, status: int) -> Turn:
        """What `last()` gives, which can be asked only of the agent whose turn it is."""
        game = self.game
        reward = _entry(game._cumulative_rewards, agent, "cumulative reward")
        return Turn(agent, status, game.observe(agent), reward, game.infos.get(agent) or {})


def _has_base(env: Any, name: str) -> bool:
    bases = type(env).__mro__
    return any(x.__name__ == name and x.__module__.startswith("pettingzoo") for x in bases)


def _entry(values: Mapping[Any, Any], agent: Any, what: str) -> Any:
    if agent not in values:
        raise broken(agent, f"was given no {what}")
    return values[agent]


def _unpacked(result: Any, method: str, names: tuple[str, ...]) -> tuple[Any, ...]:
    fits = isinstance(result, tuple) and len(result) == len(names)
    if not fits or not all(isinstance(one, Mapping) for one in result):
        raise InputError(
            f"data.env: a Parallel game's {method}() must return a dict by agent for each of: "
            f"{', '.join(names)}."
        )
    return tuple(result)
