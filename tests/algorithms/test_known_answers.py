"""Each algorithm learns what arithmetic says it should.

The settings must pass whatever the seed, since another CPU's rounding acts as one. After changing
them, or an algorithm, run this file with `--seeds 20`.
"""

import functools

import numpy as np
import pytest
import torch

from lightning_rl import DQN, PPO, RecurrentPPO, Transitions, evaluate
from tests.runs import ALL, GREEDY, OFF_POLICY, built, small, train
from tests.toys import Constant, Cue, Masked, Peak


def falling(start, end=0.0):
    return {"start": start, "end": end}


class Square(torch.nn.Module):
    """With this activation, one hidden layer can fit a quadratic reward exactly."""

    def forward(self, x):
        return x.square()


def learned_value(name, model):
    if name in GREEDY:
        return model.value([1.0])
    if name in OFF_POLICY:
        return model.q_values([1.0]).mean()
    with torch.no_grad():
        scaled = model.feed.estimate(model.collector.collect(10).to("cpu")).value.mean()
    return float(scaled / model.reward_scaler.scale)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 1)])
@pytest.mark.parametrize("name", [name for name in ALL if name not in ("CrossQ", "FlashSAC")])
def test_a_time_limit_bootstraps_and_termination_does_not(name, terminates, value):
    if name in OFF_POLICY:
        settings, steps = {"tau": 1.0, "batch_size": 16, "learning_rate": falling(0.03, 0.001)}, 240
    elif name == "PQN":
        settings = {"n_steps": 5, "batch_size": 5, "n_epochs": 1, "optimizer": "Adam"}
        settings, steps = {**settings, "learning_rate": falling(0.05, 0.001), "q_lambda": 1}, 1000
    else:
        settings, steps = (
            {"n_steps": 5, "gae_lambda": 1, "learning_rate": falling(0.05, 0.001)},
            500,
        )
    settings |= {
        "SAC": {"ent_coef": 0.0},
        # An actor that climbs its only critic seeks out that critic's errors.
        "DDPG": {"learning_rate": 0, "critic_learning_rate": falling(0.03, 0.001)},
        "DQN": {"train_freq": 1, "target_update_interval": 1},
        "TQC": {"ent_coef": 0.0},
        "QRDQN": {"train_freq": 1, "target_update_interval": 1},
        "A2C": {"optimizer": "Adam"},
        "PPO": {"batch_size": 5, "n_epochs": 1},
        "RecurrentPPO": {"batch_size": 5, "n_epochs": 1},
    }.get(name, {})
    model = small(name, gamma=0.9, net_arch=[32], **settings)
    train(model, functools.partial(Constant, terminates, discrete=name in GREEDY), steps)
    assert learned_value(name, model) == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "PPO", "A2C"])
def test_the_policy_finds_a_peak_inside_uneven_bounds(name):
    if name in OFF_POLICY:
        settings = {"buffer_size": 1000, "batch_size": 64, "learning_starts": 150}
        settings |= {"train_freq": 10, "gradient_steps": 10, "activation": Square}
        settings |= {"learning_rate": falling(0.05, 0.002)}
        settings |= {"critic_learning_rate": falling(0.05, 0.01)}
        settings |= {"ent_coef": 0.03} if name == "SAC" else {"action_noise": {"sigma": 0.3}}
        model = small(name, net_arch={"pi": [], "qf": [16]}, **settings)
        train(model, Peak, 450)
    else:
        settings = {"batch_size": 64} if name == "PPO" else {"normalize_advantage": True}
        model = small(name, n_steps=16, learning_rate=falling(0.02), log_std_init=-1, **settings)
        train(model, Peak, 4096, {"num_envs": 8})
    action, _ = model.policy.predict([1.0])
    assert np.abs((action - [0.2, 7]) / [1, 15]).max() < 0.06


def test_only_a_policy_with_memory_repeats_a_cue():
    # Once the task is solved, advantages are noise. Normalized, and at a constant learning rate,
    # they can undo the policy.
    shared = {"normalize_advantage": False, "learning_rate": falling(0.01)}
    shared |= {"n_steps": 32, "batch_size": 128, "n_epochs": 4}
    scores = []
    for model in (RecurrentPPO(lstm_hidden_size=16, net_arch=[16], **shared), PPO(**shared)):
        train(model, Cue, 6000, {"num_envs": 8})
        scores.append(evaluate(model.policy, Cue, 400).mean_reward)
    assert scores[0] > 0.9
    assert scores[1] == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 30), (True, 1 + 0.5 * 20)])
def test_dqn_bootstraps_from_a_legal_action(double, target):
    model = built(DQN(net_arch=[], double=double, value_loss="mse"), Masked)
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
    model = built(DQN(net_arch=[], dueling=True), Masked)
    streams = model.policy.actor.network
    streams.value[0].bias.data[:] = 10
    streams.advantage[0].bias.data[:] = torch.tensor([1, 2, 3, 6])
    assert model.policy.actor(torch.zeros(1, 3)).tolist() == [[8, 9, 10, 13]]
