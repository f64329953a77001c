"""Scoring a team in a game: among its own, and against others from every seat."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import Leaves
from lightning_rl.experience.evaluation import DEFAULT_MAX_STEPS, Scores, means_and_sums
from lightning_rl.experience.games.game import RANDOM, Game, scored_names
from lightning_rl.experience.games.league import League
from lightning_rl.experience.games.players import Entrant, contestants
from lightning_rl.experience.games.table import Table, told_by


class AbandonedError(Exception):
    """`on_step` has ended the games."""


@dataclass
class Matches:
    """Plays game `i` from the seed `seed + i`, as `play_episodes` does.

    Attributes:
        team: Those who are scored. Their opponents always sample their actions.
        watch: Is shown the table, the observations, the actions, and what the step told the agents.
    """

    team: Entrant
    envs: Environments
    game: Game
    episodes: range
    seed: int
    deterministic: bool
    cap: int | None
    on_step: Callable[[int], bool] | None = None
    watch: Callable[[Table, Leaves, np.ndarray, Leaves], None] | None = None

    def all_scores(self) -> dict[str | None, Scores]:
        """Those against each rival, and under None the main ones."""
        found: dict[str | None, Scores] = {
            name: self.against(rival.entrant, not self.deterministic, rival.setting)
            for name, rival in self.game.rivals.items()
        }
        main = replace(found[RANDOM], margins=[]) if self.game.self_play else self.at_home()
        return {None: main, **found}

    def rating(self, league: League) -> float:
        """Both sides sample, or all their games would be alike, and the earlier self hampered."""
        rivals = [None, *(team for team, _ in league.ladder)]
        return league.rate([self.against(one, True, "data.self_play").margins for one in rivals])

    def at_home(self) -> Scores:
        """In all its seats at once, beside any fixed opponents."""
        table, who, own = self._table(not self.deterministic)
        return sum(self._play(table, who, own, False), Scores())

    def against(self, rival: Entrant, samples: bool, setting: str) -> Scores:
        """From each of its sides in turn."""
        (table, home, _), scores = self._table(samples), Scores()
        for own, others in self.game.sides(table.roster):
            theirs = table.admit(
                contestants(rival, table.roster, others, self.envs.count, True, setting)
            )
            scored = np.isin(np.arange(len(home)), own)
            scores = sum(self._play(table, np.maximum(home, theirs), scored, True), scores)
        return scores

    def _table(self, samples: bool) -> tuple[Table, np.ndarray, np.ndarray]:
        """With any fixed opponents: who has each seat, and whether that is the team."""
        if not self.envs.obs:
            self.envs.reset(self.seed)
        table, count = Table(self.envs), self.envs.count
        seats = [seat for own in self.game.seats(table.roster).values() for seat in own]
        who = table.admit(contestants(self.team, table.roster, seats, count, samples, "data.env"))
        own = who >= 0
        for one, seats in self.game.fixed(table.roster):
            shares = contestants(one.entrant, table.roster, seats, count, True, one.setting)
            who = np.maximum(who, table.admit(shares))
        return table, who, own

    def _play(
        self, table: Table, who: np.ndarray, scored: np.ndarray, judged: bool
    ) -> Iterator[Scores]:
        envs, names, table.who[:] = self.envs, scored_names(table.roster), who
        for wave in self.episodes[:: envs.count]:
            rng, size = (
                np.random.default_rng(self.seed + wave),
                min(envs.count, self.episodes.stop - wave),
            )
            playing, lengths = np.arange(envs.count) < size, np.zeros(envs.count, int)
            table.clear(np.ones_like(playing), obs := envs.reset(self.seed + wave))
            successes, totals = [], {key: np.zeros((2, envs.count)) for key in envs.log_info}
            resting = np.zeros_like(playing)  # a spare game must move too, until it ends
            for length in range(1, (self.cap or DEFAULT_MAX_STEPS) + 1):
                if self.on_step is not None and self.on_step(wave + size - int(playing.sum())):
                    raise AbandonedError
                step = envs.step(actions := table.moves(obs, rng, ~resting[:, None]), length)
                table.count(told := told_by(step), playing[:, None])
                if self.watch is not None:
                    self.watch(table, obs, actions, told)
                for key, total in totals.items():
                    counted = playing & ~np.isnan(step.info[key])
                    total += [np.where(counted, step.info[key], 0), counted]
                successes += step.success[playing & step.done & ~np.isnan(step.success)].tolist()
                obs, lengths, resting = step.obs, lengths + playing, resting | step.done
                if not (playing := playing & ~step.done).any():
                    break
            info = means_and_sums(totals, size)
            mine, theirs = table.mean_return(scored)[:size], table.mean_return(~scored)[:size]
            scores = Scores(
                mine.tolist(), lengths[:size].tolist(), successes, int(playing.sum()), *info
            )
            for seat in np.flatnonzero(scored):
                own = table.returns[:size, seat][table.took_part[:size, seat]]
                scores.agents.setdefault(names[seat], []).extend(own.tolist())
            scores.margins = (mine - theirs).tolist() if judged else []
            yield scores
