"""Tiny games with known answers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

CLOCK, PAIR = spaces.Box(0, 99, (1,)), spaces.Discrete(2)


class Scripted(AECEnv):
    """Agents observe the number of moves so far. Each line says who moves, and what follows."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    possible_agents = ("a", "b", "c")
    SCRIPT = (
        ("a", {"a": 1}, {}),
        ("a", {"a": 2, "b": 100}, {}),  # twice in a row, and b is paid before it has moved
        ("b", {"a": 4}, {"joins": "c"}),
        ("c", {"b": 8}, {"dies": "b"}),
        ("a", {"c": 16}, {}),
        ("c", {"a": -32, "c": 32}, {"dies": "ac"}),  # the loser's reward follows the winner's move
    )

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return PAIR

    def observe(self, agent):
        return np.float32([self.t])

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, [], "a"
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations = {}, {}
        self.join("ab")

    def join(self, agents):
        for agent in agents:
            self.agents.append(agent)
            self.rewards[agent] = self._cumulative_rewards[agent] = 0
            self.terminations[agent], self.truncations[agent], self.infos[agent] = False, False, {}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        mover, rewards, events = self.SCRIPT[self.t]
        assert mover == self.agent_selection and action in PAIR
        self.t, self._cumulative_rewards[mover] = self.t + 1, 0
        self.join(events.get("joins", ""))
        self.rewards = {agent: rewards.get(agent, 0) for agent in self.agents}
        self._accumulate_rewards()
        self.terminations |= dict.fromkeys(events.get("dies", ""), True)
        self.agent_selection = self.SCRIPT[self.t % len(self.SCRIPT)][0]
        return self._deads_step_first()

    def render(self):
        return np.full((8, 8, 3), 40 * self.t, np.uint8)


class Relay(ParallelEnv):
    """`early` dies at step 2, when `late` joins, and a time limit comes at step 4."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("early", "all", "late")

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return PAIR

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early", "all"]
        return {**{x: np.float32([0]) for x in self.agents}, "common": 1}, {"common": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        told = [*self.agents, *["late"] * (self.t == 2)]
        ends = {x: x == "early" and self.t == 2 for x in told}
        self.agents = [x for x in told if not ends[x] and self.t < 4]
        obs, cuts = {x: np.float32([self.t]) for x in told}, dict.fromkeys(told, self.t == 4)
        return obs, {x: self.t * (x in actions) for x in told}, ends, cuts, {x: {} for x in told}


class Signal(ParallelEnv):
    """The speaker sees a color and says a word. Then the listener must name the color."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("speaker", "listener")

    def __init__(self, continuous=False):
        self.continuous = continuous

    def observation_space(self, agent):
        return PAIR if agent == "speaker" else spaces.Box(-1, 1, (2,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if self.continuous else PAIR

    def reset(self, seed=None, options=None):
        self.color, self.t = int(np.random.default_rng(seed).integers(2)), 0
        self.agents = list(self.possible_agents)
        return {"speaker": self.color, "listener": np.zeros(2, np.float32)}, {}

    def step(self, actions):
        said, named = (int(np.sum(actions[x]) > 0) for x in self.possible_agents)
        self.t += 1
        self.agents = self.agents * (self.t < 2)
        obs = {"speaker": self.color, "listener": np.float32([2 * said - 1, 1])}
        results = (float(self.t == 2 and named == self.color), self.t == 2, False, {})
        return obs, *(dict.fromkeys(obs, x) for x in results)

    def state_dict(self):
        return {name: vars(self)[name] for name in ("color", "t", "agents")}

    def load_state_dict(self, state):
        vars(self).update(state)


class Nim(AECEnv):
    """Take one or two of five to eight sticks, and win with the last. Leave a multiple of three."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(9), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return PAIR

    def observe(self, agent):
        legal = (np.arange(1, 3) <= self.left) & (agent == self.agent_selection)
        return {"observation": self.left, "action_mask": legal.astype(np.int8)}

    def reset(self, seed=None, options=None):
        self.left = int(np.random.default_rng(seed).integers(5, 9))
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        assert action < self.left, "illegal action"
        mover, self.left = self.agent_selection, self.left - action - 1
        self.agent_selection = self.agents[1 - self.agents.index(mover)]
        if not self.left:
            self._cumulative_rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)


def perfect(obs):
    """For Nim."""
    return int(obs["observation"] % 3 == 2)


class Alternating:
    """For Nim: a rule with a state."""

    moves = 0

    def __call__(self, obs, action_masks):
        self.moves += 1
        return int(self.moves % 2 and action_masks[1])
