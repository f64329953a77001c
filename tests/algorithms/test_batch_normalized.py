"""FlashSAC's and CrossQ's parts, and noisy layers, against arithmetic."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_rl import Ensemble, FlashNetwork, RenormMLP, Transitions, evaluating
from lightning_rl.experience.exploration import HeldNoise
from lightning_rl.networks.noisy import NoisyLinear, exploring
from lightning_rl.networks.normalization import BatchNorm, BatchRenorm
from tests.runs import built, small, train
from tests.toys import Constant, Counter, Noise


def test_batch_norm_equals_torchs_in_both_modes():
    ours, stock = BatchNorm(3, 0.3), nn.BatchNorm1d(3, momentum=0.3)
    for training in (True, True, False):
        x = 5 + 2 * torch.randn(8, 3)
        torch.testing.assert_close(ours.train(training)(x), stock.train(training)(x))


@pytest.mark.parametrize(
    ("batch", "expected"),
    [([1, 3], [1, 3]), ([90, 110], [5 - 3 / math.sqrt(2), 5 + 3 / math.sqrt(2)])],
)
def test_renormalization_uses_the_running_statistics_within_its_bounds(batch, expected):
    layer = BatchRenorm(1, 0.01, 1e-12, warmup=0)
    layer.batches += 1
    assert layer(torch.tensor(batch).float()[:, None])[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", [FlashNetwork, RenormMLP])
def test_an_ensembles_members_keep_their_own_statistics(kind):
    members = [kind(3, 2, [4, 6]) for _ in range(2)]
    ensemble = Ensemble(iter(copy.deepcopy(members)).__next__, 2)
    for training in (True, False):
        x = torch.randn(9, 3)
        expected = torch.stack([member.train(training)(x) for member in members])
        torch.testing.assert_close(ensemble.train(training)(x), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ensemble.member(1, x), expected[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CrossQ", "actor:8:eval critics:16:train actor:8:train critics:8:eval"),
        ("FlashSAC", "actor:16:train critics:8:eval actor:8:eval target:16:train critics:16:train"),
    ],
)
def test_each_network_is_in_the_mode_that_its_paper_gives(name, expected):
    model, seen = built(small(name, policy_delay=1), Noise), []
    networks = {"actor": model.policy.actor.network, "critics": model.critics.network}
    if name == "FlashSAC":
        networks["target"] = model.target_critics.copy.network
    for label, network in networks.items():
        network[0].register_forward_pre_hook(
            lambda layer, x, label=label: seen.append(
                f"{label}:{x[0].shape[-2]}:{'train' if layer.training else 'eval'}"
            )
        )
    train(model, Noise, 21, {"eval_episodes": 1})
    acting = [call for call in seen if call.startswith("actor:1:")]
    assert set(acting) == {"actor:1:eval"} and len(acting) > 1
    assert [call for call in seen if call not in acting] == expected.split()


def test_flashsacs_weights_keep_their_lengths():
    model = small("FlashSAC", learning_rate=0.1)
    train(model, Noise, 30)
    actor, critics = model.policy.actor.network, model.critics.network
    for weight, axis in ((actor[1].weight, 1), (actor[-1].weight, 1), (critics[-1].weight, 1)):
        torch.testing.assert_close(weight.norm(dim=axis), torch.ones_like(weight.sum(axis)))
    norm = critics[2].branch[1]
    assert norm.bias.abs().max() > 0.01
    lengths = torch.cat([norm.weight, norm.bias], 2).norm(dim=2)
    assert lengths.ravel().tolist() == pytest.approx([math.sqrt(32)] * 2)


def test_flashsac_backs_up_the_distribution_of_the_lowest_target():
    model = built(small("FlashSAC", n_bins=11, ent_coef=0.0, critic_network=nn.Linear), Noise)
    for network in (model.critics, model.target_critics.copy):
        for parameter in network.parameters():
            parameter.data.zero_()
    target, trained = (one.network[0].members for one in (model.target_critics.copy, model.critics))
    target[0].bias.data[9], target[1].bias.data[7] = 99, 99  # sure of 4, and of 2
    for member in trained:
        member.bias.data[:] = torch.arange(1.0, 12).log()
    obs = torch.zeros(2, 3)
    batch = Transitions(
        obs, torch.zeros(2, 1), torch.tensor([0.25, 9]), torch.tensor([0.5, 0]), obs
    )
    # 0.25 + 0.5 * 2 lies between the atoms 1 and 2, and 9 is clipped to the last atom.
    losses = [-0.75 * math.log(7 / 66) - 0.25 * math.log(8 / 66), -math.log(11 / 66)]
    assert model.critic_loss(batch).item() == pytest.approx(np.mean(losses))


def test_flashsac_scales_rewards_so_that_the_largest_return_fits_its_bins():
    model = small("FlashSAC", gamma=0.5)
    train(model, Counter, 18)  # the running returns are 1, 1.5 and 1.75
    assert model.scale_rewards(torch.tensor(1.0)) == pytest.approx(5 / 1.75)


def test_noise_is_held_for_k_steps_with_a_chance_of_one_over_k_squared(run_seed):
    held, rng = HeldNoise(3), np.random.default_rng(run_seed)
    noise = np.array([held.draw(20_000, 1, rng)[:, 0] for _ in range(4)])
    steps = (noise == noise[0]).sum(0)
    assert np.bincount(steps)[1:] / 20_000 == pytest.approx([36 / 49, 9 / 49, 4 / 49], abs=0.02)


def test_a_noisy_layer_shares_a_sample_in_training_and_has_none_in_evaluation():
    layer, x = NoisyLinear(nn.Linear(4, 2)), torch.ones(50_000, 4)
    mean = x @ layer.weight.T + layer.bias
    assert (layer(x) != mean).all() and layer(x).std(0).max() < 1e-5
    with evaluating(layer):
        torch.testing.assert_close(layer(x), mean)
        with exploring(layer):
            noise = layer(x) - mean
    # Each factor has the variance E|z| = sqrt(2 / pi), and each std is 0.5 / sqrt(4).
    factor = math.sqrt(2 / math.pi)
    assert noise.var().item() == pytest.approx(0.25**2 * (4 * factor + 1) * factor, rel=0.05)


@pytest.mark.parametrize("name", ["DQN", "QRDQN"])
def test_noisy_layers_explore_without_epsilon(name):
    model = small(name, noisy=True, exploration=None, learning_rate=0, learning_starts=0)
    built(model, Constant, {"env_kwargs": {"discrete": True}})
    model.policy.actor.network[-1].weight.data.zero_()
    model.policy.actor.network[-1].bias.data.zero_()
    train(model, Constant, 100, {"env_kwargs": {"discrete": True}})
    assert model.exploration.at(0) == 0 and 0.2 < model.replay[:].action.mean() < 0.8
    assert model.policy.predict(np.ones((50, 1)))[0].tolist() == [0] * 50
