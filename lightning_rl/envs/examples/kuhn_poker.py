"""Kuhn poker, the smallest game in which good play must bluff. It needs the extra `[games]`."""

from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

HISTORIES = ("", "p", "b", "pb")
"""The passes and bets after which a player must move."""

_OBSERVED, _PASS_OR_BET = spaces.MultiDiscrete([3, len(HISTORIES) + 1]), spaces.Discrete(2)


def winnings(cards: tuple[int, int], history: str) -> int:
    """The first player's, at the end. Each has put in 1, and a bet is 1 more."""
    if history.endswith("bp"):
        return 1 if history == "bp" else -1
    return (1 if cards[0] > cards[1] else -1) * (2 if "b" in history else 1)


class KuhnPoker(AECEnv):  # type: ignore[misc]
    """Each player has one of three cards, and observes it with the index of the history."""

    def __init__(self) -> None:
        self.possible_agents, self.metadata = ["player_0", "player_1"], {"name": "kuhn_poker"}

    def observation_space(self, agent: str) -> spaces.MultiDiscrete:
        return _OBSERVED

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return _PASS_OR_BET

    def observe(self, agent: str) -> np.ndarray:
        place = (*HISTORIES, self.history).index(self.history)
        return np.array([self.cards[self.possible_agents.index(agent)], place])

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        first, second, _ = np.random.default_rng(seed).permutation(3).tolist()
        self.cards, self.history, self.agents = (first, second), "", list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))

    def step(self, action: Any) -> None:
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.history += "pb"[action]
        self.agent_selection = self.agents[len(self.history) % 2]
        if self.history not in HISTORIES:
            won = winnings(self.cards, self.history)
            self.rewards = dict(zip(self.agents, (won, -won), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
