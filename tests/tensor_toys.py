"""Tensor environments in each simulator's convention."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Ticks(VectorEnv):
    """Environment `i` observes its age and earns 1, until a time limit of `i + 2` steps.

    Like a real simulator, it returns the same tensor at every step.
    """

    single_observation_space = spaces.Box(-np.inf, np.inf, (1,))
    single_action_space = spaces.Box(-1, 1, (1,))
    made = 0

    def __init__(self, num_envs, final="final_obs", mode=AutoresetMode.SAME_STEP, spoil=None):
        Ticks.made += 1
        self.num_envs, self.final, self.mode, self.spoil = num_envs, final, mode, spoil
        self.metadata = {"autoreset_mode": mode}
        self.age, self.count = torch.zeros(num_envs, 1), 0

    def reset(self, *, seed=None, options=None):
        self.age[options["reset_mask"] if options else ...] = 0
        self.over = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.observe(self.age), self.info()

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        self.count += 1
        self.age += 1
        if self.mode is AutoresetMode.NEXT_STEP:
            self.age[self.over] = 0
        self.over = self.age[:, 0] >= torch.arange(self.num_envs) + 2
        info = {"age": self.age[:, 0].clone(), "is_success": self.age[:, 0] > 2}
        if self.mode is AutoresetMode.SAME_STEP:
            if self.final:
                info[self.final] = self.observe(self.age.clone())
            self.age.masked_fill_(self.over[:, None], 0)
        result = [self.observe(self.age), torch.ones(self.num_envs), self.over & False, self.over]
        if self.spoil and self.count == 5:
            self.spoil(result)
        return *result, {**info, **self.info()}

    def observe(self, age):
        return age

    def info(self):
        return {}


class Choices(Ticks):
    """A Dict observation, and a mask under which the only legal action is the age modulo 3."""

    single_observation_space = spaces.Dict(
        age=spaces.Box(0, 9, (1,)),
        kind=spaces.Discrete(9),
        eye=spaces.Box(0, 255, (4, 4, 1), np.uint8),
    )
    single_action_space = spaces.Discrete(3, start=1)

    def step(self, actions):
        assert (actions - 1 == self.age[:, 0] % 3).all(), "illegal action"
        return super().step(actions)

    def observe(self, age):
        eye = age.byte()[..., None, None].expand(-1, 4, 4, 1)
        return {"age": age, "kind": age[:, 0].int(), "eye": eye}

    def info(self):
        return {"action_mask": self.age % 3 == torch.arange(3)}


class IsaacLike(gym.Env):
    """One `Env` with batched spaces, groups of observations, and no final observation."""

    def __init__(self, num_envs, auto_reset=True):
        mode = AutoresetMode.SAME_STEP if auto_reset else AutoresetMode.DISABLED
        self.ticks, self.num_envs = Ticks(num_envs, None, mode), num_envs
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        box = SimpleNamespace(shape=(1,), low=-1.0, high=1.0, dtype="float32")  # as mjlab's
        self.single_observation_space = SimpleNamespace(spaces={"policy": box, "critic": box})
        self.single_action_space = box
        self.action_space = spaces.Box(-1, 1, (num_envs, 1))

    def reset(self, *, seed=None, env_ids=None):
        age, _ = self.ticks.reset(options=None if env_ids is None else {"reset_mask": env_ids})
        return {"policy": age, "critic": -age}, {}

    def step(self, action):
        age, *rest, _ = self.ticks.step(action)
        return {"policy": age, "critic": -age}, *rest, {"log": {"Metrics/speed": torch.tensor(7)}}
