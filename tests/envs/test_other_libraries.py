"""Small stand-ins for what other libraries hand over."""

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from lightning_rl import EnvDataModule, InputError, RunError
from tests.parts import Batches
from tests.runs import small, train
from tests.toys import Counter


class Agents(gym.vector.VectorEnv):
    """Two Counters as SuperSuit gives them: one agent's spaces, and a list as `info`."""

    num_envs, observation_space, action_space = 2, spaces.Box(0, 3, (1,)), spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 1)), [{"action_mask": [1, 0, 0]}, {"action_mask": [0, 0, 1]}]

    def step(self, actions):
        assert actions.tolist() == [0, 2]
        t = self.t + 1
        obs, infos = self.reset()
        if t == 3:
            for agent, info in enumerate(infos):
                info |= {"terminal_observation": np.float32([3]), "is_success": agent}
        else:
            self.t, obs = t, obs + t
        return obs, np.float32([1, 2]), np.uint8([0, 0]), np.uint8([t == 3] * 2), infos


def test_supersuits_agents_train_one_shared_policy():
    batches, model = Batches(), small("A2C", n_steps=3)
    train(model, Agents, 12, {"eval_episodes": 2}, callbacks=[batches])
    rollout = batches.seen[1]
    assert rollout.obs["obs"][:, 1, 0].tolist() == [0, 1, 2, 0] and rollout.valid.all()
    assert rollout.done[:, 0].tolist() == rollout.done[:, 1].tolist() == [False, False, True]
    assert rollout.final_obs["obs"][2, :, 0].tolist() == [3, 3]
    assert rollout.episodes == [(12, 3, 3, 0), (12, 6, 3, 1)]
    assert (model.scores.rewards, model.scores.successes) == ([3, 6], [0, 1])


class Batched(gym.vector.VectorEnv):
    """Counts to 2 in lists, and reports as a batched simulator does."""

    num_envs, metadata = 2, {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Dict(t=spaces.Discrete(3))
    single_action_space = spaces.Discrete(2)

    def __init__(self, **odd):
        self.odd = odd

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"t": [0.0, 0.0]}, {}

    def step(self, actions):
        self.t = (self.t + 1) % 2
        odd = {} if self.t else self.odd
        obs, info = odd.get("obs", [self.t] * 2), odd.get("info", {"final_obs": {"t": [2, 2]}})
        return {"t": obs}, odd.get("reward", [[1], [1]]), [0, 0], [not self.t] * 2, info


def test_a_vector_may_give_lists_and_dense_final_observations():
    batches = Batches()
    train(small("A2C", n_steps=2), Batched(), 4, callbacks=[batches])
    assert batches.seen[0].final_obs["t"].tolist() == [[0, 0], [2, 2]]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"obs": [0, 0.5]}, "Environment 1 returned 0.5 in the observation 't' at step 4"),
        ({"obs": [0, 3]}, "Environment 1 returned 3 in the observation 't' at step 4"),
        ({"obs": [0]}, r"The VectorEnv .* step 4: it has shape \(1,\), but .* says \(2,\)"),
        ({"reward": 1.0}, r"The VectorEnv returned 1.0 in the reward at step 4"),
        ({"info": {}}, r"at step 4: .* must give info\['final_obs'\]"),
    ],
    ids=range(5),
)
def test_a_vectors_values_are_checked_too(odd, message):
    with pytest.raises(RunError, match=message):
        train(small("A2C"), Batched(**odd), 10)


@pytest.mark.parametrize(
    ("module", "base", "advice"),
    [
        ("stable_baselines3.common.vec_env.base_vec_env", "VecEnv", "set data.num_envs"),
        ("dm_env._environment", "Environment", "DmControlCompatibilityV0"),
    ],
)
def test_another_librarys_environment_is_told_what_to_pass(module, base, advice):
    kind = type("Theirs", (type(base, (), {"__module__": module, "step": None}),), {})
    for attempt in (lambda: EnvDataModule(kind()), lambda: EnvDataModule(kind).open(0)):
        with pytest.raises(InputError, match=advice) as refusal:
            attempt()
        assert "old Gym" not in str(refusal.value)


def test_a_wrapper_that_returns_no_environment_is_refused():
    with pytest.raises(InputError, match="Return an environment"):
        EnvDataModule(Counter, wrappers=[lambda env: None]).open(0)


def test_continuous_atari_is_told_which_options_it_needs():
    data = {"env_kwargs": {"continuous": True}, "eval_episodes": 0}
    with pytest.raises(InputError, match=r"continuous: .*\{noop_max: 0, fire_reset: false\}"):
        EnvDataModule("ALE/Pong-v5", **data).open(0)
    options = {"noop_max": 0, "fire_reset": False, "screen_size": 36}
    train(small("A2C"), "ALE/Pong-v5", 5, {**data, "atari": options})


BALL = """
import gymnasium as gym, mujoco

class Ball(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def render(self):
        scene = "<mujoco><worldbody><geom size='1'/></worldbody></mujoco>"
        data = mujoco.MjData(model := mujoco.MjModel.from_xml_string(scene))
        mujoco.mj_forward(model, data)
        with mujoco.Renderer(model, 16, 16) as renderer:
            renderer.update_scene(data)
            return renderer.render()
"""


@pytest.mark.parametrize("before", ["pass", "import mujoco"])
def test_a_module_that_imports_mujoco_renders_without_a_display(before, tmp_path):
    (tmp_path / "ball.py").write_text(BALL)
    script = (
        f"{before}\nfrom lightning_rl.envs.config import EnvConfig\n"
        "frame = EnvConfig.from_settings('ball.py:Ball', pixels=True).build().reset()[0]\n"
        "assert frame[42, 42] > frame[0, 0]"
    )
    clean = {key: value for key, value in os.environ.items() if "GL" not in key}
    subprocess.run([sys.executable, "-c", script], env=clean, check=True)
