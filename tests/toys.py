"""Tiny environments whose right answers are known."""

import os
import signal
import time
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))


class Toy(gym.Env):
    """Truncated after `limit` steps, with `t` as its whole state."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = UNIT
    limit = 3

    def __init__(self, discrete=False):
        if discrete:
            self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = self.pay(action)
        self.t += 1
        return self.observe(), reward, self.is_over(), self.t >= self.limit, self.info()

    def observe(self):
        return np.array([self.t], np.float32)

    def pay(self, action):
        return 1.0

    def is_over(self):
        return False

    def info(self):
        return {}


class Counter(Toy):
    """Observes 0, 1, 2, 3, pays 1 for each step, and is truncated on reaching 3."""


class Rewriting(Toy):
    """A Counter that returns one array again and again, and scribbles on its action."""

    def __init__(self):
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[0] = self.t
        return self.array

    def pay(self, action):
        action[:] = 99
        return 1.0


class Constant(Toy):
    limit = 5

    def __init__(self, terminates=False, discrete=False):
        super().__init__(discrete)
        self.terminates = terminates

    def observe(self):
        return np.ones(1, np.float32)

    def is_over(self):
        return self.terminates


class Peak(Constant):
    """The reward is highest at the action (0.2, 7)."""

    action_space = spaces.Box(np.float32([0, -5]), np.float32([1, 10]))

    def __init__(self):
        super().__init__(terminates=True)

    def pay(self, action):
        return -float(np.square((action - [0.2, 7]) / [0.5, 7.5]).sum())


class Cue(Toy):
    """The sign shown at step 0 must be repeated at step 5."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)
    limit = 99

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return np.float32([(2 * self.cue - 1) * (self.t == 0), self.t == 5])

    def pay(self, action):
        return float(self.t == 5 and action == self.cue)

    def is_over(self):
        return self.t == 6


class Noise(Toy):
    """Random observations in any space, with episodes that end both ways."""

    limit = 7

    def __init__(self, observation_space=None, action_space=None, pays=True):
        self.pays = pays
        self.observation_space = observation_space or spaces.Box(999, 1001, (3,))
        self.action_space = action_space or UNIT

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def pay(self, action):
        return (float(np.sum(action)) if self.pays else 0) + self.np_random.random()

    def is_over(self):
        return self.np_random.random() < 0.1


class Masked(Noise):
    """Raises on an illegal action. When the episode is over, nothing is legal."""

    def __init__(self, action_space=None, through="method", observation_space=None):
        super().__init__(observation_space, action_space or spaces.Discrete(4, start=-1))
        space = self.action_space
        self.sizes = np.ravel(
            np.full(space.shape, 2)
            if isinstance(space, spaces.MultiBinary)
            else getattr(space, "nvec", getattr(space, "n", None))
        )
        self.through = through
        if through == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        parts = [self.np_random.permutation(n) < max(1, n // 2) for n in self.sizes]
        self.mask = np.concatenate(parts) & (self.t < self.limit)
        return super().observe()

    def pay(self, action):
        chosen = np.ravel(action - getattr(self.action_space, "start", 0))
        assert self.mask[np.cumsum([0, *self.sizes[:-1]]) + chosen].all(), "illegal action"
        return super().pay(action)

    def info(self):
        return {"action_mask": self.mask.astype(np.int8)} if self.through == "info" else {}


class Walker(Toy):
    """A random walk that counts the steps taken in all its instances."""

    limit = 11
    steps_taken = 0

    def observe(self):
        self.position = (self.position if self.t else 0.0) + self.np_random.normal()
        return np.float32([self.position])

    def pay(self, action):
        Walker.steps_taken += 1
        self.position += float(np.sum(action))
        return -abs(self.position)

    def info(self):
        return {"position": self.position, "is_success": self.position > 0, "label": "text"}


class SavingWalker(Walker):
    def state_dict(self):
        return {"t": self.t, "position": np.float64(self.position), "empty": b""}

    def load_state_dict(self, state):
        self.t, self.position = state["t"], float(state["position"])


class Unrepeatable(Walker):
    def observe(self):
        return super().observe() + np.float32(time.perf_counter() % 1)


class Faulty(Toy):
    """Goes wrong at its 50th step."""

    limit = 7

    def __init__(self, fault):
        self.fault, self.count = fault, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.count += 1
        if self.count == 50:
            match self.fault:
                case "observation":
                    observation[0] = np.nan
                case "reward":
                    reward = np.inf
                case "huge reward":
                    reward = 1e30
                case "raise":
                    raise KeyError("the arm fell off")
                case "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "hang":
                    time.sleep(600)
        return observation, reward, *rest


ORDER = spaces.Dict(
    [
        ("machine", spaces.Discrete(3, start=1)),
        ("amount", spaces.Box(0, 10, (1,))),
        ("flags", spaces.MultiDiscrete([2, 2])),
    ]
)


class Shop(gym.Env):
    """Machine 1 or 2 is free, by the cue. It pays for 3 or 7 units there, and for a flag."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), ORDER

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw()

    def draw(self):
        self.cue = self.np_random.integers(2)
        mask = {"machine": [1 - self.cue, self.cue, 1], "flags": ([1, 1], [0, 1])}
        return np.float32([2 * self.cue - 1]), {"action_mask": mask}

    def step(self, action):
        assert action in ORDER and action["machine"] != 2 - self.cue and action["flags"][1] == 1
        error = abs(action["amount"][0] - (3 + 4 * self.cue))
        reward = (action["machine"] < 3) + action["flags"][0] - error / 2
        self.t += 1
        obs, info = self.draw()
        return obs, float(reward), False, self.t == 5, info


class Levels(Toy):
    """Pays its level."""

    def __init__(self, level=-1.0):
        super().__init__()
        self.level = level
        self.cfg = SimpleNamespace(terrain={"height": 0})

    def pay(self, action):
        return self.level

    def info(self):
        return {"level": self.level}

    def scaled(self, factor, offset=0):
        return self.level * factor + offset


class Tiring(gym.RewardWrapper):
    """Pays less with every step that it has ever seen."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward / self.steps


class Configured(Toy):
    """Like highway-env after `configure`: its spaces follow only at the next reset."""

    def __init__(self, grows_at=1):
        self.action_space, self.resets, self.grows_at = spaces.Discrete(5), 0, grows_at

    def reset(self, **options):
        self.resets += 1
        if self.resets >= self.grows_at:
            self.action_space, self.observation_space = spaces.Discrete(9), spaces.Box(0, 9, (2,))
        return super().reset(**options)

    def observe(self):
        return np.zeros(self.observation_space.shape, np.float32)
