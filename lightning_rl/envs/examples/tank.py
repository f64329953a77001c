"""A heated tank with a dead time, a hidden state and a limit, and the PID rule that runs it."""

import csv
import os
from datetime import datetime, timedelta
from typing import Any

import gymnasium as gym
import numpy as np

LIMIT = 80.0
"""Degrees above which the batch spoils."""

ALARM = 77.5
"""Degrees above which a drop of the flow may carry it past the limit."""

_BATCH, _DELAY, _INLET, _BAND = 60, 3, 20.0, 3.0


def reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Up to 1 for a step, which falls to a half at 3 degrees from the setpoint."""
    return 1 / (1 + ((next_obs[..., 0] - obs[..., 2]) / _BAND) ** 2)


class Tank(gym.Env[np.ndarray, np.ndarray]):
    """Heat a batch of an hour to a setpoint just under `LIMIT`, while the flow through it varies.

    It observes `temp_c`, `flow_lpm` and `setpoint_c` once a minute, and sets the steam's
    `valve_pct`. The steam takes three minutes to arrive, and heats a jacket whose temperature is
    not measured. `info["overheat"]` is 1 in a minute above the limit, and `info["above_alarm"]` is
    the degrees above `ALARM`.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(0, 100, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.temperature, self.flow, self.setpoint = self.np_random.uniform(
            [55, 8, 72], [70, 12, 79.5]
        )
        self.jacket, self.steam, self.minute = self.temperature + 20, [50.0] * _DELAY, 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before, self.minute = self._observe(), self.minute + 1
        steam, *self.steam = *self.steam, float(np.clip(action[0], 0, 100))
        passed = 0.1 * (self.jacket - self.temperature)
        self.jacket += 0.16 * steam - 3 * passed
        self.temperature += passed - 0.005 * self.flow * (self.temperature - _INLET)
        if self.np_random.random() < 0.04:
            self.flow = self.np_random.uniform(8, 12)
        obs, above = self._observe(), round(max(0.0, float(self.temperature) - ALARM), 2)
        info = {"overheat": float(self.temperature > LIMIT), "above_alarm": above}
        return obs, float(reward(before, action, obs)), False, self.minute == _BATCH, info

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs, beside the generator."""
        names = ("temperature", "flow", "setpoint", "jacket", "steam", "minute")
        return {name: getattr(self, name) for name in names} | {
            "rng": self.np_random.bit_generator.state
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        vars(self).update({name: x for name, x in state.items() if name != "rng"})
        self.np_random.bit_generator.state = state["rng"]

    def _observe(self) -> np.ndarray:
        return np.array([self.temperature, self.flow, self.setpoint], np.float32).round(2)


class PID:
    """The plant's present controller. Its integral rests while the valve is at an end."""

    def __init__(self, gains: tuple[float, float, float] = (6.0, 0.15, 12.0)) -> None:
        self.gains, self.total = gains, 0.0
        self.before: float | None = None

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        error = float(obs[2] - obs[0])
        change, self.before = 0.0 if self.before is None else error - self.before, error
        valve = 50 + np.dot(self.gains, (error, self.total + error, change))
        self.total += error * (0 < valve < 100)
        return np.array([np.clip(valve, 0, 100)], np.float32)


def write_logs(path: str | os.PathLike[str], batches: int = 150, seed: int = 0) -> None:
    """A historian's CSV file of the PID's batches, with some dither on the valve."""
    tank, rng, now = Tank(), np.random.default_rng(seed), datetime(2026, 3, 2)
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["timestamp", "temp_c", "flow_lpm", "setpoint_c", "valve_pct", "above_alarm"]
        )
        for _ in range(batches):
            obs, rule = tank.reset(seed=int(rng.integers(2**31)))[0], PID()
            for _ in range(_BATCH):
                valve = (rule(obs) + rng.normal(0, 8)).clip(0, 100).round(1)
                following, *_, info = tank.step(valve)
                writer.writerow([now, *obs, *valve, info["above_alarm"]])
                obs, now = following, now + timedelta(minutes=1)
            now += timedelta(minutes=7)
