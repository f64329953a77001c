"""Recording what one agent of a game saw and did, as a dataset."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.datasets.minari_files import RecordedEpisode, minari_writer
from lightning_rl.envs.backends.action_rows import ActionRows
from lightning_rl.envs.games.game_env import REWARD, STATUS
from lightning_rl.envs.games.seating import own_spec, seats_named
from lightning_rl.envs.games.turns import MOVES, TERMINATED
from lightning_rl.envs.spaces import Layout, Leaves, describe, rebuild
from lightning_rl.errors import InputError
from lightning_rl.experience.evaluation import Scores
from lightning_rl.experience.games.matches import Matches
from lightning_rl.experience.games.table import Table


def record_agent(matches: Matches, agent: str | None, folder: Path) -> Scores:
    """Write an episode for each life of the agent, in which a step is one of its moves."""
    roster, scores = matches.envs.roster, Scores()
    assert roster is not None
    if agent is None or len(seats := seats_named(roster, agent, "--agent")) > 1:
        raise InputError(f"--agent: name one of the game's agents: {', '.join(roster.names)}.")
    kind = roster.kind_of[seats[0]]
    spaces = (rebuild(describe(kind.observation_space)), rebuild(describe(kind.action_space)))
    with minari_writer(folder, spaces, None, own_spec(kind)) as append:
        for first in matches.episodes[:: matches.envs.count]:
            wave = range(first, min(first + matches.envs.count, matches.episodes.stop))
            tape = _Tape(seats[0], [matches.seed + number for number in wave])
            replace(matches, episodes=wave, watch=tape.add).at_home()
            append(tape.episodes)
            rewards = [one.reward for one in tape.episodes]
            scores += Scores([float(x.sum()) for x in rewards], [len(x) for x in rewards])
    return scores


class _Tape:
    """One seat's moves in each game of a wave."""

    def __init__(self, seat: int, seeds: list[int]) -> None:
        self._seat, self._seeds, self.episodes = seat, seeds, list[RecordedEpisode]()
        self._moves: dict[int, list[list[Any]]] = {game: [] for game in range(len(seeds))}

    def add(self, table: Table, obs: Leaves, actions: np.ndarray, told: Leaves) -> None:
        seat, kind = self._seat, table.roster.kind_of[self._seat]
        rows, parts = ActionRows(kind.action_space), Layout(kind.action_space).leaves
        for game, moves in list(self._moves.items()):
            place = (np.array([game]), np.array([seat]))
            if obs[STATUS][game, seat] == MOVES:
                action = rows.split(actions[game, seat, : rows.size])
                moves.append([table.seen(obs, kind, *place), action, 0.0])
            if moves:
                moves[-1][2] += float(told[REWARD][game, seat])
            if moves and told[STATUS][game, seat] > MOVES:
                seen, taken, rewards = zip(*moves, strict=True)
                seen += (table.seen(told, kind, *place),)
                columns = {name: np.concatenate([one[name] for one in seen]) for name in seen[0]}
                own = {part.name: np.stack([part.find(one) for one in taken]) for part in parts}
                ended = bool(told[STATUS][game, seat] == TERMINATED)
                self.episodes.append(
                    RecordedEpisode(self._seeds[game], columns, own, np.array(rewards), ended)
                )
                moves.clear()
            if not (told[STATUS][game] == MOVES).any():
                del self._moves[game]
