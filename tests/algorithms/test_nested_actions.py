"""Dict and Tuple actions, with discrete and continuous parts."""

import functools
import math

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from lightning_rl import InputError, export, load_policy
from tests.parts import SignalAt
from tests.runs import ON_POLICY, assert_same_run, built, small, train
from tests.tensor_toys import Ticks
from tests.toys import ORDER, Noise, Shop

SPACES = [
    spaces.Tuple([spaces.Box(-1, 1, (2, 2), np.float64), spaces.MultiBinary(2)]),
    spaces.Dict(
        a=spaces.Discrete(2), b=spaces.Tuple([spaces.MultiDiscrete([3, 4], start=[1, -2])])
    ),
    spaces.Dict(a=spaces.Box(0, 5, (), np.int32), b=spaces.Box(-np.inf, np.inf, (2,))),
]


class TensorShop(Ticks):
    single_action_space = ORDER

    def step(self, actions):
        assert (actions["machine"] == 2).all() and actions["amount"].shape == (self.num_envs, 1)
        return super().step(actions["amount"])

    def info(self):
        rows = torch.ones(self.num_envs, 1)
        return {"action_mask": {"machine": rows * torch.eye(3)[1], "flags": rows.expand(-1, 4)}}


class Strict(Noise):
    def pay(self, action):
        assert action in self.action_space
        return 0.0


@pytest.mark.parametrize("space", SPACES, ids=["mixed", "discrete", "continuous"])
@pytest.mark.parametrize("name", ON_POLICY)
def test_every_action_lies_in_its_space_and_exports(name, space):
    settings = {"random_action_rates": [0.5, 0]} if name == "A2C" and space != SPACES[2] else {}
    env = functools.partial(Strict, None, space)
    trainer = train(small(name, **settings), env, 32, {"num_envs": 2, "eval_episodes": 1})
    policy = load_policy(trainer.run_dir)
    obs = policy.observation_space.sample()
    action = policy.predict(obs, deterministic=False)[0]
    assert action in space and np.isfinite(policy.log_prob(obs, action))
    if name == "PPO":
        assert export(policy, "policy.pt2") < 1e-5


def test_the_log_probability_is_the_sum_of_the_parts_in_the_environments_units():
    policy = built(small("PPO", net_arch=[]), Shop).policy
    policy.actor.network[0].weight.data.zero_()
    mask = {"machine": [1, 0, 1], "flags": [1, 1, 0, 1]}
    found = policy.log_prob([0], {"machine": 3, "amount": [10], "flags": [0, 1]}, action_masks=mask)
    # The amount has a mean of 5 and a standard deviation of 5.
    assert found == pytest.approx(math.log(0.5 * 0.5 / 5 / math.sqrt(2 * math.pi)) - 0.5)
    with pytest.raises(InputError, match="no entry for the discrete part 'flags'"):
        policy.predict([0], action_masks={"machine": [1, 0, 1]})


def test_ppo_learns_both_kinds_of_part_under_masks_and_its_onnx_file_names_them():
    settings = {"n_steps": 32, "batch_size": 64, "n_epochs": 4, "gamma": 0, "log_std_init": -1}
    model = small("PPO", learning_rate={"start": 0.02, "end": 0}, **settings)
    train(model, Shop, 3000, {"num_envs": 4})
    export(model.policy, "shop.onnx")
    session = onnxruntime.InferenceSession("shop.onnx")
    masks = np.array([[1, 0, 1, 1, 1, 0, 1], [0, 1, 1, 1, 1, 0, 1]], bool)
    names = ["action.machine", "action.amount", "action.flags"]
    inputs = {"obs": np.float32([[-1], [1]]), "action_mask": masks}
    machine, amount, flags = session.run(names, inputs)
    assert machine.tolist() == [1, 2] and flags.tolist() == [[1, 1], [1, 1]]
    assert amount.ravel() == pytest.approx([3, 7], abs=0.7)


@pytest.mark.parametrize("workers", [None, 1])
def test_a_resume_replays_nested_actions_exactly(workers):
    def run(folder, **options):
        data = {"num_envs": 2, "num_workers": workers, "resume_env": "replay", "eval_episodes": 1}
        train(small("PPO"), Shop, 64, data, run_dir=folder, **options)

    run("whole")
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(32)])
    run("parts")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    "env",
    [lambda: gym.vector.SyncVectorEnv([Shop] * 2), lambda: TensorShop(2)],
    ids=["gym", "torch"],
)
def test_a_vector_gets_nested_batches_under_its_masks(env):
    model = small("A2C", random_action_rates=[0.5, 0.5])
    train(model, env, 40, {"eval_episodes": 2})
    assert model.policy.spec.masked and len(model.scores.rewards) == 2


@pytest.mark.parametrize("name", ["SAC", "DQN"])
def test_other_algorithms_point_to_ppo(name):
    with pytest.raises(InputError, match="PPO"):
        built(small(name), Shop)


@pytest.mark.slow
def test_mixed_actions_and_an_adaptive_rate_compile_to_the_eager_result():
    def run(compile):
        model = small("PPO", learning_rate={"kind": "adaptive", "start": 1e-4})
        train(model, Shop, 32, compile=compile)
        assert model.updater.fast_path.compiled == compile
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), atol=1e-4, rtol=0)
