"""A few seconds of random actions in an environment, and what they show."""

import time
from dataclasses import dataclass, field

import numpy as np

from lightning_rl.envs.environments import Environments
from lightning_rl.envs.games.game_env import REWARD
from lightning_rl.envs.spaces import MASK, Layout, Leaves
from lightning_rl.experience.games.players import contestants
from lightning_rl.experience.games.table import Table, told_by
from lightning_rl.policy.actions import make_actions
from lightning_rl.transfers import beside, download

_KEPT_NUMBERS = 5_000_000


@dataclass
class RandomPlay:
    """The steps of the first environment.

    Attributes:
        observations: The leaves of the first ones, as far as a few million numbers go.
        rewards: Of each step. In a game, the one that was largest in size.
        ends: The number of steps after each episode.
    """

    observations: list[Leaves] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    seconds: float = 0.0

    def repeats(self, other: "RandomPlay") -> bool:
        """Whether both went alike, as far as both went."""
        rewards = zip(self.rewards, other.rewards, strict=False)
        seen = zip(self.observations, other.observations, strict=False)
        return all(a == b for a, b in rewards) and all(
            np.array_equal(one[name], twin[name]) for one, twin in seen for name in one
        )


def play_at_random(envs: Environments, steps: int, seconds: float) -> RandomPlay:
    """From the seed 0, until either limit. A game's return is the mean over its agents."""
    envs.use_observed_mask(True)
    obs, rng, play, total = envs.reset(0), np.random.default_rng(0), RandomPlay(), 0.0
    actions, like = make_actions(envs.action_space, False), next(iter(obs.values()))
    names = list(Layout(envs.observation_space).spaces)
    kept = _KEPT_NUMBERS // sum(download(obs[name][:1])[0].size for name in names)
    if table := envs.roster and Table(envs):
        seats = range(len(table.roster.names))
        table.who[:] = table.admit(contestants(None, table.roster, seats, envs.count, True, ""))
        table.clear(np.ones(envs.count, bool), obs)
    began = time.perf_counter()
    while len(play.rewards) < steps and (not play.rewards or play.seconds < seconds):
        if len(play.observations) < kept:
            play.observations.append({name: download(obs[name][:1])[0].copy() for name in names})
        if table:
            step = envs.step(table.moves(obs, rng), len(play.rewards) + 1)
            table.count(told := told_by(step))
            reward, total = max(told[REWARD][0], key=abs), table.mean_return(table.took_part)[0]
            table.clear(step.done, step.obs)
        else:
            action = beside(actions.uniform(envs.count, obs.get(MASK), rng), like)
            step = envs.step(actions.to_env(action), len(play.rewards) + 1, screened=True)
            total += (reward := float(step.reward[0]))
        play.rewards.append(float(reward))
        if step.any_ended and step.done[0]:
            if step.valid[0]:
                play.ends.append(len(play.rewards))
                play.returns.append(float(total))
            total = 0.0
        obs, play.seconds = step.obs, time.perf_counter() - began
    return play
