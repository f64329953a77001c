"""Goal-conditioned environments that a worker can import without torch."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

NEAR = 0.3


def distance(achieved, desired):
    return np.linalg.norm(achieved - desired, axis=-1)


class Reach(gym.Env):
    """As in panda-gym: success ends an episode, and there is no `compute_terminated`."""

    line = spaces.Box(-9, 9, (1,), np.float64)
    observation_space = spaces.Dict(achieved_goal=line, desired_goal=line)
    action_space = spaces.Box(-0.5, 0.5, (1,))
    ends = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal, self.t = np.zeros(1), self.np_random.choice([[-0.5], [0.5]]), 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.t = self.x + action, self.t + 1
        near = bool(distance(self.x, self.goal) < NEAR)
        reward = float(self.compute_reward(self.x, self.goal, {}))
        return self.observe(), reward, near and self.ends, self.t == 5, {"is_success": near}

    def observe(self):
        return {"achieved_goal": self.x, "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return (distance(achieved, desired) < NEAR) - 1.0


class Endless(Reach):
    ends = False


class Dense(Reach):
    def compute_reward(self, achieved, desired, info):
        return -distance(achieved, desired)


class Maze(Dense):
    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) < NEAR)  # of one goal alone


class Panda(Dense):
    def __init__(self):
        self.task = self

    def is_success(self, achieved, desired):
        return distance(achieved, desired) < NEAR


class PresentGoal(Reach):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, self.goal, info)


class Lenient(Reach):
    def compute_terminated(self, achieved, desired, info):
        return distance(achieved, desired) < 1.6 * NEAR


class Stuck(Reach):
    def __init__(self, where):
        self.where = where

    def compute_reward(self, *goals):
        time.sleep(99 * (self.where == "ask"))
        return super().compute_reward(*goals)

    def state_dict(self):
        time.sleep(99)

    def load_state_dict(self, state):
        pass
