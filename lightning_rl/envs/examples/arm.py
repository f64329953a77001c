"""A goal-conditioned environment: a MuJoCo arm that carries an unknown load to a target."""

from typing import Any, ClassVar

import gymnasium as gym
import mujoco
import numpy as np
from gymnasium import spaces

Observation = dict[str, np.ndarray]

TOLERANCE = 0.04
"""Metres within which the hand is at its goal."""

_MODEL = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint damping="3" armature="0.05"/>
    <geom type="capsule" size="0.025" contype="0" conaffinity="0" rgba="0.3 0.5 0.8 1"/>
    <motor ctrlrange="-1 1" gear="6"/>
  </default>
  <worldbody>
    <light pos="0 -1 2" dir="0 0.5 -1"/>
    <camera name="side" pos="1.3 -0.9 0.9" xyaxes="0.57 0.82 0 -0.3 0.21 0.93"/>
    <geom type="plane" size="1 1 0.1" rgba="0.9 0.9 0.9 1"/>
    <geom fromto="0 0 0 0 0 0.4" size="0.04" rgba="0.4 0.4 0.4 1"/>
    <body name="goal" mocap="true"><geom type="sphere" size="0.04" rgba="0.9 0.3 0.2 0.5"/></body>
    <body pos="0 0 0.4" gravcomp="1">
      <joint name="turn" axis="0 0 1" range="-1.5 1.5"/>
      <joint name="shoulder" axis="0 -1 0" range="-0.5 1.6"/>
      <geom fromto="0 0 0 0.3 0 0"/>
      <body pos="0.3 0 0" gravcomp="1">
        <joint name="elbow" axis="0 -1 0" range="-2.3 -0.1"/>
        <geom fromto="0 0 0 0.3 0 0"/>
        <body name="hand" pos="0.3 0 0"><geom type="sphere" size="0.035" mass="0.2"/></body>
      </body>
    </body>
  </worldbody>
  <actuator><motor joint="turn"/><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""
_HOME = np.array([0.0, 0.6, -1.2])
_REACH = np.array([1.2, 0.7, 0.8])  # how far from home the joints are at a goal
_SUBSTEPS = 5
_LOAD, _DAMPING, _GEAR = 0.2, 3.0, 6.0


class Arm(gym.Env[Observation, np.ndarray]):
    """Bring the hand to a goal and hold it there, by the torques of three joints.

    The reward is 0 within 4 cm of the goal, and -1 elsewhere. An episode has 40 steps of 50 ms, and
    is a success if it ends at the goal. Each one draws the mass in the hand, the joints' damping
    and the motors' strength. `dynamics` holds those, which a real arm could not observe.

    Args:
        randomization: From 0, where the dynamics are always the same, to 1.
        load: The mass in the hand, in kg, in place of a random one.
        render_mode: `rgb_array` or None.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 20}  # type: ignore[misc]
    max_steps = 40

    def __init__(
        self, randomization: float = 1.0, load: float | None = None, render_mode: str | None = None
    ) -> None:
        self.randomization, self.load, self.render_mode = randomization, load, render_mode
        self.model = mujoco.MjModel.from_xml_string(_MODEL)
        self.data = mujoco.MjData(self.model)
        sizes = {"observation": 6, "achieved_goal": 3, "desired_goal": 3, "dynamics": 3}
        self.observation_space: spaces.Space[Any] = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()}
        )
        self.action_space = spaces.Box(-1, 1, (3,))
        self._hand = self.model.body("hand").id
        self._renderer: Any = None

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        target, start, factors = self.np_random.uniform(-1, 1, (3, 3))
        dynamics = 1 + self.randomization * factors * (0.9, 0.5, 0.3)
        dynamics[0] = dynamics[0] if self.load is None else self.load / _LOAD
        self.data.qpos = _HOME + _REACH * target
        mujoco.mj_kinematics(self.model, self.data)
        goal = self.data.xpos[self._hand].copy()
        joints = np.concatenate([_HOME + 0.1 * start, np.zeros(3)])
        self.load_state_dict({"joints": joints, "goal": goal, "dynamics": dynamics, "age": 0})
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self.data.ctrl, self.data.qacc_warmstart = action, 0  # the joints are all the state
        mujoco.mj_step(self.model, self.data, _SUBSTEPS)
        self._age += 1
        obs = self._observe()
        reward = float(self.compute_reward(obs["achieved_goal"], self._goal, {}))
        distance = float(np.linalg.norm(obs["achieved_goal"] - self._goal))
        info = {"is_success": reward == 0, "distance": distance}
        return obs, reward, False, self._age >= self.max_steps, info

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """For one pair of goals or a batch. Hindsight replay calls this with other goals."""
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < TOLERANCE) - 1.0

    def state_dict(self) -> dict[str, Any]:
        """With this, a run resumes exactly in mid-episode."""
        joints = np.concatenate([self.data.qpos, self.data.qvel])
        return {"joints": joints, "goal": self._goal, "dynamics": self._dynamics, "age": self._age}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Undo `state_dict`."""
        self._goal, self._dynamics, self._age = state["goal"], state["dynamics"], state["age"]
        load, damping, strength = self._dynamics
        self.model.body_mass[self._hand] = _LOAD * load
        self.model.dof_damping[:] = _DAMPING * damping
        self.model.actuator_gear[:, 0] = _GEAR * strength
        self.data.qpos, self.data.qvel = np.split(state["joints"], 2)
        self.data.mocap_pos[0] = self._goal

    def render(self) -> Any:
        self._renderer = self._renderer or mujoco.Renderer(self.model, 360, 480)
        mujoco.mj_forward(self.model, self.data)
        self._renderer.update_scene(self.data, "side")
        return self._renderer.render()

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def _observe(self) -> Observation:
        mujoco.mj_kinematics(self.model, self.data)
        parts = {
            "observation": np.concatenate([self.data.qpos, self.data.qvel]),
            "achieved_goal": self.data.xpos[self._hand],
            "desired_goal": self._goal,
            "dynamics": self._dynamics,
        }
        return {key: x.astype(np.float32) for key, x in parts.items()}
