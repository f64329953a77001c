"""What environments really return: taken if it fits its space, and refused if not."""

import enum
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from lightning_rl import InputError, RunError, evaluate, record
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from tests.runs import built, small, train
from tests.toys import Toy

BYTES, FLOATS = spaces.Box(0, 255, (3,), np.uint8), spaces.Box(-1, 1, (3,))
FIVE, PAIR = spaces.Discrete(5), spaces.MultiDiscrete([2, 3], start=[1, 0])
IMAGE, NESTED = spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Dict(a=FIVE, b=FLOATS)
PUSH = np.zeros((2, 1), np.float32)


class Scripted(Toy):
    """From step `at` on, the environment with the seed 1 returns `odd` in place of its results."""

    def __init__(self, space=FLOATS, at=0, limit=99, **odd):
        self.observation_space, self.at, self.limit, self.odd = space, at, limit, odd
        self.usual = space.sample()

    def reset(self, *, seed=None, options=None):
        self.is_odd = self.is_odd if seed is None else seed == 1
        return super().reset(seed=seed)

    def result(self, name, usual):
        return self.odd.get(name, usual) if self.is_odd and self.t >= self.at else usual

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        results = (self.result("reward", reward), self.result("terminated", terminated))
        return observation, *results, truncated, info

    def observe(self):
        return self.result("obs", self.usual)

    def info(self):
        return self.result("info", {})


def last_step(steps, *arguments, **odd):
    envs = Environments(EnvConfig.from_settings(lambda: Scripted(*arguments, **odd)), 2)
    envs.reset(0)
    return [envs.step(PUSH, at + 1) for at in range(steps)][-1]


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (BYTES, [1, 2, 3], [1, 2, 3]),
        (BYTES, np.float64([0, 7, 255]), [0, 7, 255]),
        (IMAGE, np.zeros((36, 36, 1)), 0),
        (PAIR, np.float32([2, 0]), [2, 0]),
        (FIVE, 4.0, 4),
        (FIVE, np.array([True]), 1),
        (spaces.MultiBinary(2), (True, 0.0), [1, 0]),
        (spaces.Box(0, 1, (2,), bool), [0, 1], [False, True]),
        (FLOATS, torch.ones(3, requires_grad=True), 1),
        (FLOATS, np.array([1, 0.5, True], object), [1, 0.5, 1]),
        (FLOATS, np.ones((1, 3), int), 1),
        (spaces.Box(-1, 1, (1,)), 0.5, 0.5),
        (FLOATS, [1.25, -3, 0], [1.25, -3, 0]),
        (spaces.Box(0, 9, (1,), np.int32), [10], 10),
    ],
    ids=range(14),
)
def test_a_value_that_fits_is_taken_in_any_type(space, value, expected):
    step = last_step(2, space, limit=2, obs=value)
    for obs in (step.obs["obs"], step.final_obs["obs"]):
        assert (obs.shape, obs.dtype) == ((2, *space.shape), space.dtype)
        np.testing.assert_array_equal(obs[1], expected)


@pytest.mark.parametrize("limit", [99, 15], ids=["in an episode", "at its time limit"])
@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (BYTES, [0, 0.7, 0], "0.7 in the observation 'obs' at step 15: .* uint8"),
        (BYTES, [0, 300, 0], "300 in the observation 'obs' at step 15: .* uint8"),
        (BYTES, np.int8([0, -1, 0]), "-1 in the observation 'obs' at step 15: .* uint8"),
        (BYTES, [0, np.nan, 0], "nan in the observation 'obs' at step 15: .* uint8"),
        (spaces.Box(0, 1, (1,), bool), [2], "2 in the observation 'obs' at step 15: .* bool"),
        (FIVE, 7, r"7 in the observation 'obs' at step 15: .* Discrete\(5\)"),
        (FIVE, 1.5, "1.5 in the observation 'obs' at step 15"),
        (PAIR, [0, 0], "0 in the observation 'obs' at step 15: .* MultiDiscrete"),
        (FLOATS, np.zeros(2), r".* at step 15: it has shape \(2,\), but .* says \(3,\)"),
        (FLOATS, np.zeros(1), r".* at step 15: it has shape \(1,\), but .* says \(3,\)"),
        (FLOATS, 0.0, r".* at step 15: it has shape \(\), but .* says \(3,\)"),
        (FLOATS, None, "None in the observation 'obs' at step 15"),
        (FLOATS, ["1", "2", "3"], r"\['1', '2', '3'\] in the observation 'obs' at step 15"),
        (FLOATS, [1, [2, 3]], r"\[1, \[2, 3\]\] in the observation 'obs' at step 15"),
        (NESTED, {"a": 1}, "{'a': 1} in the observation at step 15: it has no 'b'"),
        (NESTED, {"a": -1, "b": [0, 0, 0]}, "-1 in the observation 'a' at step 15"),
        (NESTED, {"a": 1, "b": [0, np.inf, 0]}, "inf in the observation 'b' at step 15"),
    ],
    ids=range(17),
)
def test_a_value_that_does_not_fit_is_refused_where_it_occurs(space, value, message, limit):
    with pytest.raises(RunError, match=f"^Environment 1 returned {message}"):
        last_step(15, space, at=15, limit=limit, obs=value)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"reward": [1, 2]}, r"\[1, 2\] in the reward at step 15"),
        ({"reward": None}, "None in the reward at step 15"),
        ({"terminated": np.zeros(2, bool)}, r"\[False False\] in the terminated flag at step 15"),
        ({"info": {"is_success": "yes"}}, r"'yes' in info at step 15: info\['is_success'\] must"),
    ],
    ids=range(4),
)
def test_the_other_results_are_checked_at_every_step_too(odd, message):
    with pytest.raises(RunError, match=f"^Environment 1 returned {message}"):
        last_step(15, at=15, limit=15, **odd)


def test_a_reward_and_a_flag_are_taken_in_any_type():
    step = last_step(1, reward=torch.tensor([2.5]), terminated=np.uint8([1]))
    assert (step.reward.tolist(), step.terminated.tolist()) == ([1, 2.5], [False, True])


def test_a_first_value_that_does_not_fit_is_a_mistake_in_the_input():
    with pytest.raises(
        InputError, match=r"data.env: Environment 1 returned 0.7 .* step 0: .*uint8"
    ):
        last_step(1, BYTES, obs=[0.7] * 3)


class Corridor(Toy):
    """Ends by stepping off the last of its three places."""

    observation_space = spaces.Discrete(3)

    def observe(self):
        return self.t

    def is_over(self):
        return self.t == 3


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_terminal_state_may_lie_off_the_board(mode):
    env = mode and gym.vector.VectorWrapper(SyncVectorEnv([Corridor], autoreset_mode=mode))
    assert train(small("A2C"), env or Corridor, 10).run_logger.mean_reward == 3


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [(FIVE, 99, "99"), (FIVE, [0, -1], "-1"), (PAIR, [1, 3], "3"), (BYTES, [0, 0.7, 0], "0.7")],
)
def test_predict_refuses_what_training_would(space, value, message):
    policy = built(small("A2C"), functools.partial(Scripted, space)).policy
    with pytest.raises(InputError, match=f"holds {message}: observation_space says"):
        policy.predict(value)


class Clock(Toy):
    limit = 50

    def __init__(self, first=1.7e9, tick=1, dtype=np.float64):
        self.first, self.tick = first, tick
        self.observation_space = spaces.Dict(clock=spaces.Box(0, 2**40, (2,), dtype))

    def observe(self):
        values = [self.t, self.first + self.tick * self.t]
        return {"clock": np.array(values, self.observation_space["clock"].dtype)}


@pytest.mark.parametrize(
    "env",
    [
        Clock,
        lambda: Clock(dtype=np.int64),
        lambda: Clock(tick=60),
        lambda: Clock(first=1e7, tick=0.1),
        lambda: gym.vector.SyncVectorEnv([Clock] * 2),
    ],
)
def test_an_entry_whose_changes_float32_loses_is_refused_by_name(env, tmp_path):
    with pytest.raises(InputError, match=r"entry \[1\] of the observation 'clock' is 1"):
        train(small("PPO"), env, 64, run_dir="run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("clock", [{"tick": 0}, {"tick": 86_400}, {"first": 1, "tick": 1e-12}])
def test_nothing_is_said_of_an_entry_that_float32_holds_well_enough(clock, capsys):
    train(small("PPO"), Clock, 64, {"env_kwargs": clock, "resume_env": "replay"})
    assert "float32" not in capsys.readouterr().err


def test_a_value_that_gymnasiums_own_vector_cannot_stack_is_explained():
    class Shrinking(Toy):
        observation_space = spaces.Box(-1, 1, (3,))

        def observe(self):
            return np.zeros(2 if self.t == 2 else 3, np.float32)

    with pytest.raises(RunError, match=r"at step 4: Gymnasium cannot stack it into Box"):
        train(small("A2C"), gym.vector.SyncVectorEnv([Shrinking] * 2), 10)


def test_a_trained_policy_is_scored_whatever_float32_loses():
    train(model := small("PPO"), Clock, 16, {"env_kwargs": {"first": 0}})
    assert evaluate(model.policy, Clock, 1).rewards == [50]


def test_keys_that_are_enums_are_recorded_by_their_plain_values():
    class Keyed(Toy):
        Key = enum.Enum("Key", {"SPEED": "speed"})
        observation_space = spaces.Dict({Key.SPEED: Toy.observation_space})

        def observe(self):
            return {self.Key.SPEED: super().observe()}

    record(lambda obs: [0.0], Keyed, 2, output="demos")
    assert train(small("BC"), Keyed, 1, {"dataset": "demos"}).global_step == 1
