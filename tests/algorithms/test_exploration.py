"""gSDE, added action noise, and a learning rate that follows the KL."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

from lightning_rl import InputError, export, load_policy
from lightning_rl.optim.schedules import AdaptiveRate
from tests.algorithms.test_against_sb3 import BOX, OBS, WIDTHS, Twins, mlp_pairs
from tests.goal_toys import Points
from tests.parts import SignalAt
from tests.runs import assert_same_run, built, scalars, small, train
from tests.toys import Constant, Noise, SavingWalker

ADAPTIVE = {"kind": "adaptive", "start": 1e-3, "kl": 1e-4}


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_gsdes_log_probabilities_gradients_and_noise_equal_stable_baselines3s(name, run_seed):
    env = functools.partial(Noise, OBS, BOX)
    actor = built(small(name, use_sde=True, net_arch=WIDTHS), env).policy.actor
    layout = {"net_arch": WIDTHS}
    peer = getattr(sb3, name)("MlpPolicy", env(), use_sde=True, policy_kwargs=layout, seed=run_seed)
    theirs = peer.policy if name == "PPO" else peer.actor
    body = (theirs.mlp_extractor.policy_net, theirs.action_net) if name == "PPO" else ()
    pairs = [*mlp_pairs(actor, *(body or (theirs.latent_pi, theirs.mu)))]
    pairs.append((actor.log_std, theirs.log_std))
    theirs.log_std.data.uniform_(-2, -1)
    Twins(pairs)
    obs = torch.randn(32, 5)
    theirs.reset_noise(32)
    if name == "PPO":
        expected = theirs.get_distribution(obs)
    else:
        mean, log_std, latent = theirs.get_action_dist_params(obs)
        expected = theirs.action_dist.proba_distribution(mean, log_std, **latent)
    action = expected.sample().detach()
    noise = (theirs.action_dist.exploration_matrices / theirs.log_std.exp()).detach()
    torch.testing.assert_close(actor.act(obs, None, noise), action)
    found = actor(obs).log_prob(action if name == "PPO" else action.atanh())
    torch.testing.assert_close(found, wanted := expected.log_prob(action), atol=1e-3, rtol=1e-4)
    for ours, peers in pairs:
        gradients = (
            torch.autograd.grad(x.mean(), weight, retain_graph=True)[0]
            for x, weight in ((found, ours), (wanted, peers))
        )
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("period", "held"), [(3, 3), (-1, 6)])
def test_gsde_repeats_its_action_in_a_like_state_for_as_long_as_asked(period, held):
    settings = {"learning_starts": 0, "train_freq": 6, "gradient_steps": 0}
    model = small("SAC", use_sde=True, sde_sample_freq=period, net_arch=[64], **settings)
    train(model, Constant, 24, {"num_envs": 2})
    actions = model.replay[:].action.reshape(-1, held, 2)
    assert (actions == actions[:, :1]).all() and len(np.unique(actions)) == actions[:, 0].size


@pytest.mark.parametrize("name", ["SAC", "TQC", "CrossQ", "FlashSAC"])
def test_the_sac_family_adds_action_noise_to_its_samples(name):
    def actions(**noise):
        model = small(name, learning_starts=0, gradient_steps=0, **noise)
        train(model, Constant, 1, {"num_envs": 100})
        return model.replay[:].action

    added = actions(action_noise={"sigma": 1000, "clip": 1e-3}) - actions()
    assert np.median(abs(added)) == pytest.approx(1e-3, rel=0.01) and abs(added).max() < 1.1e-3


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("SAC", Points, {"use_sde": True, "sde_sample_freq": 7, "action_noise": {"kind": "ou"}}),
        ("CrossQ", SavingWalker, {"use_sde": True, "sde_sample_freq": 7}),
        ("RecurrentPPO", SavingWalker, {"use_sde": True, "squash": True, "sde_sample_freq": 7}),
        ("PPO", Points, {"use_sde": True, "learning_rate": ADAPTIVE}),
    ],
)
def test_a_resume_is_exact_and_the_policy_exports(name, env, settings):
    def run(folder, **options):
        data = {"num_envs": 2, "eval_episodes": 1}
        train(small(name, **settings), env, 96, data, run_dir=folder, **options)

    run("whole")
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(50)])
    run("parts")
    assert_same_run("whole", "parts")
    assert export(load_policy("whole"), "policy.pt2") < 1e-5


def test_an_adaptive_rate_moves_by_half_again_within_its_bounds():
    rate = AdaptiveRate("rate", {"start": 4e-3, "kl": 0.01})
    seen = []
    for kl in (0.021, 0.019, 0.006, 0.004, 0, 0, 0):
        rate.adapt(torch.tensor(float(kl)))
        seen.append(1000 * rate.tensor.item())
    assert seen == pytest.approx([4 / 1.5, 4 / 1.5, 4 / 1.5, 4, 6, 9, 10])


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ppo_steps_by_the_adapted_rate(compile):
    def run(rate):
        model = small("PPO", n_epochs=1, batch_size=16, learning_rate=rate)
        trainer = train(model, SavingWalker, 16, compile=compile)
        assert model.updater.fast_path.compiled == compile
        return model.state_dict(), scalars(trainer.run_dir)["train/learning_rate"][0][1]

    # The one update of a rollout sees a KL of 0, so the rate rises before its step.
    (weights, logged), fixed = run(ADAPTIVE), run(1.5e-3)[0]
    torch.testing.assert_close(weights, fixed)
    assert logged == pytest.approx(1.5e-3)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("SAC", {"learning_rate": ADAPTIVE}, "adaptive follows the KL, which needs PPO"),
        ("PPO", {"learning_rate": {**ADAPTIVE, "start": 1}}, "between `min` and `max`"),
        ("PPO", {"use_sde": True, "state_dependent_std": True}, "its own standard deviation"),
        ("PPO", {"use_sde": True, "sde_sample_freq": 0}, "model.sde_sample_freq"),
        ("PPO", {"use_sde": True, "actor_network": "torch.nn.Linear"}, "last hidden layer"),
    ],
)
def test_settings_that_cannot_apply_are_refused(name, settings, message):
    with pytest.raises(InputError, match=message):
        built(small(name, **settings), Constant)


def test_gsde_needs_continuous_actions():
    with pytest.raises(InputError, match="use_sde: needs only Box actions"):
        built(small("A2C", use_sde=True), functools.partial(Noise, OBS, gym.spaces.Discrete(2)))
