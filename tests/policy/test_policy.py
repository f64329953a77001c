import functools
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from torch import distributions

from lightning_rl import MLP, SAC, EnvSpec, InputError, evaluating, load_policy
from lightning_rl.policy.distributions import TanhGaussian
from lightning_rl.policy.normalizer import Normalizer
from lightning_rl.policy.observations import Preprocessor, interleaved_floats, random_shift
from lightning_rl.policy.player import Player
from tests.runs import assert_identical, built, classic, small, train
from tests.toys import Masked, Noise

IMAGE = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)


def test_a_saturated_tanh_gaussian_has_a_finite_log_probability_and_gradient(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    mean, log_std = torch.full((1, 1), 20.0, requires_grad=True), torch.zeros(1, 1)
    _, log_prob = TanhGaussian(mean, log_std).sample()
    assert log_prob.item() == pytest.approx(37.695, abs=1e-3)
    assert torch.autograd.grad(log_prob, mean)[0].item() == pytest.approx(2)


def test_tanh_gaussian_equals_torchs():
    mean, log_std, raw = torch.randn(3, 9, 2, generator=torch.Generator().manual_seed(0)).double()
    normal = distributions.Normal(mean, log_std.exp())
    expected = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    torch.testing.assert_close(
        TanhGaussian(mean, log_std).log_prob(raw), expected.log_prob(raw.tanh()).sum(1)
    )


def test_running_statistics_equal_those_of_all_the_data():
    data = np.random.default_rng(0).normal(1000, [1, 30], (500, 2))
    normalizer = Normalizer((2,))
    for part in np.split(data, [1, 2, 50, 300]):
        normalizer.update(torch.as_tensor(part))
    np.testing.assert_allclose(normalizer.mean, data.mean(0), rtol=1e-9)
    np.testing.assert_allclose(normalizer.variance, data.var(0), rtol=1e-3)


def test_the_same_image_as_hwc_and_as_chw_gives_the_same_input():
    image = torch.randint(256, (2, 40, 36, 3), dtype=torch.uint8)
    for given in (image, image.permute(0, 3, 1, 2)):
        space = gym.spaces.Box(0, 255, given.shape[1:], np.uint8)
        prepared = Preprocessor(EnvSpec(space, space))({"obs": given})
        torch.testing.assert_close(prepared, image.permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize("shape", [(40, 36), (3, 40, 36), (40, 36, 3), (2, 40, 36, 3)])
def test_normalized_images_keep_only_what_moves_even_when_shifted(shape):
    rng = np.random.default_rng(0)
    images = np.tile(rng.integers(200, size=shape, dtype=np.uint8), (10, *[1] * len(shape)))
    images.reshape(10, -1)[0, 380] += 50
    space = gym.spaces.Box(0, 255, shape, np.uint8)
    preprocessor = Preprocessor(EnvSpec(space, space, normalize_images=True))
    preprocessor.update({"obs": torch.as_tensor(images).reshape(5, 2, *shape)})
    for shift in (0, 1):
        prepared = preprocessor({"obs": torch.as_tensor(images)}, shift).flatten(1)
        # One value in ten differs: a share p lies sqrt((1 - p) / p) deviations from the mean.
        assert prepared[prepared.abs() > 0.01].tolist() == pytest.approx([3] + [-1 / 3] * 9, 1e-3)


def test_normalizing_images_alone_gathers_statistics_and_cannot_change_in_a_later_fit():
    model, env = small("DQN"), functools.partial(Noise, IMAGE, gym.spaces.Discrete(2))
    policy = load_policy(train(model, env, 40, {"normalize_images": True}).run_dir)
    assert policy.preprocessor.parts[0].normalizer.count == 40
    with pytest.raises(InputError, match=r"data\.normalize_images: .* as in the model's last run"):
        train(model, env, 40)


def test_a_random_shift_is_a_crop_of_the_padded_image():
    image = torch.arange(60.0).view(1, 2, 5, 6)
    padded = torch.nn.functional.pad(image, (1,) * 4, mode="replicate")[0]
    crops = [padded[:, y : y + 5, x : x + 6] for y in range(3) for x in range(3)]
    torch.manual_seed(0)
    shifted = random_shift(image.expand(200, -1, -1, -1), 1)
    assert torch.equal(shifted.unique(dim=0), torch.stack(crops).unique(dim=0))


def test_initializations():
    weight = MLP(8, 2, [4], weight_init="orthogonal")[0].weight
    torch.testing.assert_close(weight @ weight.T, 2 * torch.eye(4))
    weight = MLP(300, 100, [], weight_init="xavier")[0].weight
    assert weight.var().item() == pytest.approx(2 / 400, rel=0.05)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "TQC", "DQN", "A2C", "PPO"])
@pytest.mark.parametrize("activation", ["ReLU", "tanh", "SiLU"])
def test_acting_in_numpy_equals_the_torch_policy(name, activation):
    model = small(name, activation=activation, learning_rate=0.01)
    train(model, classic(name), 32, {"normalize_obs": True})
    policy = model.policy
    obs = torch.randn(50, *policy.observation_space.shape)
    with torch.no_grad(), evaluating(policy):
        best = policy.actor.best(policy.preprocessor({"obs": obs}), None)
    np.testing.assert_allclose(
        policy.predict(obs.numpy())[0], policy.actions.to_env_tensor(best), atol=1e-5
    )


def test_an_lstm_in_numpy_follows_the_torch_policy_across_episodes(run_seed):
    model = small("RecurrentPPO", n_lstm_layers=2, learning_rate=0.01)
    train(model, "Pendulum-v1", 32, {"normalize_obs": True})
    players, rng = [Player(model.policy) for _ in range(2)], np.random.default_rng(run_seed)
    assert players[0]._shortcut is not None
    for _ in range(20):
        obs, start = rng.normal(size=(5, 3)).astype(np.float32), rng.random(5) < 0.2
        quick = players[0].act({"obs": obs}, start, None)
        defined = players[1].act({"obs": torch.tensor(obs)}, torch.tensor(start), None)
        np.testing.assert_allclose(quick, defined, atol=1e-5)
        np.testing.assert_allclose(players[0].state, players[1].state, atol=1e-5)


def test_sampled_choices_follow_the_masked_softmax(run_seed):
    env = functools.partial(Masked, gym.spaces.MultiDiscrete([3, 2]))
    model = built(small("PPO", net_arch=[]), env)
    layer = model.policy.actor.network[0]
    layer.bias.data[:] = torch.tensor([1.0, 3, 50, 4, 1]).log()
    mask = np.tile([True, True, False, True, True], (100_000, 1))
    obs = {"obs": np.zeros((100_000, 3)), "<action mask>": mask}
    actions = Player(model.policy).act(obs, mask[:, 0], np.random.default_rng(run_seed))
    assert actions.mean(0) == pytest.approx([3 / 4, 1 / 5], abs=0.01)
    assert actions.max() == 1


def test_a_normalized_policy_acts_the_same_in_a_new_process_without_lightning():
    model = small("SAC")
    train(model, Noise, 40, {"normalize_obs": True}, run_dir="run")
    script = (
        "import sys, lightning_rl\n"
        "print(lightning_rl.load_policy('run').predict([1000.5, 999.2, 1000])[0].tolist())\n"
        "assert 'lightning' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    action = model.policy.predict([1000.5, 999.2, 1000])[0]
    assert printed.strip() == str(action.tolist()) and abs(action[0]) < 1.0


@pytest.mark.parametrize("name", ["SAC", "RecurrentPPO"])
def test_sb3s_evaluate_policy_takes_a_policy(name):
    policy = load_policy(train(small(name), "Pendulum-v1", 32).run_dir)
    rewards, lengths = evaluate_policy(
        policy, Monitor(gym.make("Pendulum-v1")), 2, return_episode_rewards=True
    )
    assert lengths == [200, 200] and max(rewards) < 0


def test_predict_carries_the_lstm_state_and_clears_it_where_an_episode_starts():
    policy = built(small("RecurrentPPO"), "Pendulum-v1").policy
    obs = np.ones((2, 3))
    first, state = policy.predict(obs)
    second, _ = policy.predict(obs, state, episode_start=[True, False])
    assert second[0] == first[0] and second[1] != first[1]


def test_load_from_checkpoint_gives_the_whole_model():
    model = small("SAC", gamma=0.5)
    loaded = SAC.load_from_checkpoint(train(model, "Pendulum-v1", 30).run_dir)
    assert loaded.gamma == 0.5
    assert_identical(dict(loaded.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("obs", [[1, 2], [[1, 2]], (np.zeros(3), {}), [0, np.nan, 0]], ids=str)
def test_predict_names_a_wrong_observation(obs):
    model = built(small("SAC"), "Pendulum-v1")
    with pytest.raises(InputError, match="observation: "):
        model.policy.predict(obs)


def test_interleaving_changes_the_layout_and_no_value():
    images = torch.randint(256, (3, 4, 5, 6), dtype=torch.uint8)
    assert torch.equal(interleaved_floats(images), images / 255)
    assert interleaved_floats(images).is_contiguous(memory_format=torch.channels_last)
