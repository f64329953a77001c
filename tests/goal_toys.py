"""Small goal-conditioned environments."""

import gymnasium as gym
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Bits(gym.Env):
    """The bit-flipping task of the hindsight paper."""

    def __init__(self, size=4):
        bits = spaces.MultiBinary(size)
        self.observation_space = spaces.Dict(achieved_goal=bits, desired_goal=bits)
        self.action_space, self.size = spaces.Discrete(size), size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.t = self.np_random.integers(2, size=(2, self.size)), 0
        return self.observe(), {}

    def step(self, action):
        self.bits[action] ^= 1
        self.t += 1
        reached = bool((self.bits == self.goal).all())
        return self.observe(), reached - 1.0, reached, self.t == self.size, {"is_success": reached}

    def observe(self):
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


class Points(VectorEnv):
    """Points that walk to 1 in six steps, in tensors."""

    line = spaces.Box(-9, 9, (1,))
    single_observation_space = spaces.Dict(achieved_goal=line, desired_goal=line)
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, speed=1.0):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.speed = speed

    def reset(self, *, seed=None, options=None):
        self.x, self.t = torch.zeros(self.num_envs, 1), 0
        return self.observe(), {}

    def step(self, actions):
        self.x, self.t = self.x + self.speed * actions, self.t + 1
        info = {"final_obs": self.observe(), "speed": torch.tensor(self.speed)}
        reward = self.compute_reward(*self.observe().values(), {})
        over = torch.full((self.num_envs,), self.t == 6)
        return self.reset()[0] if self.t == 6 else self.observe(), reward, over & False, over, info

    def observe(self):
        return {"achieved_goal": self.x, "desired_goal": torch.ones_like(self.x)}

    def compute_reward(self, achieved, desired, info):
        return ((achieved - desired).norm(dim=-1) < 0.1).float() - 1

    def state_dict(self):
        return {"x": self.x, "t": self.t}

    def load_state_dict(self, state):
        self.x, self.t = state["x"], state["t"]
