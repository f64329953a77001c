"""Each algorithm learns what arithmetic says it should."""

import functools

import numpy as np
import pytest
import torch

from lightning_rl import DQN, PPO, RecurrentPPO, Transitions, evaluate
from tests.runs import ALL, OFF_POLICY, small, train
from tests.toys import Constant, Cue, Masked, Peak

FALLING = {"start": 0.02, "end": 0.001}


def learned_value(name, model):
    obs = torch.ones(1, 1)
    if name == "DQN":
        return model.policy.actor(obs).max().item()
    if name in OFF_POLICY:
        return model.critics(obs, model.policy.actor.best(obs, None)).mean().item()
    with torch.no_grad():
        return model.estimate(model.collector.collect(10)).value.mean()


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 1)])
@pytest.mark.parametrize("name", ALL)
def test_a_time_limit_bootstraps_and_termination_does_not(name, terminates, value):
    settings = {"tau": 0.5, "batch_size": 32} if name in OFF_POLICY else {"n_steps": 8}
    settings |= {
        "SAC": {"ent_coef": 0.0},
        "DQN": {"train_freq": 1, "target_update_interval": 1},
        "A2C": {"optimizer": "Adam", "n_steps": 4},
    }.get(name, {})
    model = small(name, gamma=0.9, learning_rate=FALLING, net_arch=[32], **settings)
    env = functools.partial(Constant, terminates, discrete=name == "DQN")
    train(model, env, 600 if name in OFF_POLICY else 1600)
    assert learned_value(name, model) == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "PPO", "A2C"])
def test_the_policy_finds_a_peak_inside_uneven_bounds(name):
    if name in OFF_POLICY:
        settings = {"buffer_size": 1000, "batch_size": 128, "learning_starts": 400}
        settings |= {"critic_learning_rate": {"start": 0.01, "end": 0.001}, "learning_rate": 0.003}
        settings |= {"ent_coef": 0.01} if name == "SAC" else {"action_noise": {"sigma": 0.3}}
        model, steps = small(name, net_arch={"pi": [8], "qf": [64, 64]}, **settings), 1000
    else:
        model = small(name, n_steps=64, learning_rate={"start": 0.005, "end": 0}, log_std_init=-1)
        steps = 6400
    train(model, Peak, steps)
    action, _ = model.policy.predict([1.0])
    assert np.abs((action - [0.2, 7]) / [1, 15]).max() < 0.06


def test_only_a_policy_with_memory_repeats_a_cue():
    shared = {"n_steps": 32, "batch_size": 128, "n_epochs": 4, "learning_rate": 0.005}
    scores = []
    for model in (RecurrentPPO(lstm_hidden_size=16, net_arch=[16], **shared), PPO(**shared)):
        train(model, Cue, 15_000, {"num_envs": 8})
        scores.append(evaluate(model.policy, Cue, 200).mean_reward)
    assert scores[0] > 0.9
    assert scores[1] == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 30), (True, 1 + 0.5 * 20)])
def test_dqn_bootstraps_from_a_legal_action(double, target):
    model = DQN(net_arch=[], double=double, value_loss="mse", buffer_size=10)
    train(model, Masked, 4)
    for network, values in (
        (model.policy.actor.network, [0, 5, 1, 9]),
        (model.target_values.copy.network, [10, 20, 30, 40]),
    ):
        network[0].weight.data.zero_()
        network[0].bias.data[:] = torch.tensor(values)
    obs, legal = torch.zeros(1, 3), torch.tensor([[True, True, True, False]])
    first = torch.zeros(1, 1, dtype=torch.long)
    batch = Transitions(obs, first, torch.ones(1), torch.tensor([0.5]), obs, next_mask=legal)
    assert model.critic_loss(batch).item() == target**2


def test_dueling_streams_add_up_to_a_value_and_centered_advantages():
    model = DQN(net_arch=[], dueling=True, buffer_size=10)
    train(model, Masked, 4)
    streams = model.policy.actor.network
    streams.value[0].bias.data[:] = 10
    streams.advantage[0].bias.data[:] = torch.tensor([1, 2, 3, 6])
    assert model.policy.actor(torch.zeros(1, 3)).tolist() == [[8, 9, 10, 13]]
