import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import InputError
from tests.parts import Batches, Tiny
from tests.runs import ON_POLICY, RAW, scalars, small, train
from tests.toys import Constant, Masked, Noise

NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "num_envs": 3}
MODAL = {"class_path": Tiny, "init_args": {"batch_norm": True, "dropout": 0.5}}
UNEVEN = functools.partial(Masked, spaces.MultiDiscrete([4, 2, 5]))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Noise, {}),
        (Noise, {"squash": True, "state_dependent_std": True, "log_std_init": 1.5}),
        (Noise, {"encoder": MODAL}),
        (Masked, {}),
        (UNEVEN, {}),
    ],
)
@pytest.mark.parametrize(
    ("name", "memory"),
    [("PPO", {}), ("RecurrentPPO", {"n_lstm_layers": 2}), ("RecurrentPPO", {"shared_lstm": True})],
)
def test_before_a_rollouts_first_step_every_ratio_is_1(name, memory, env, settings):
    model = small(name, n_epochs=1, batch_size=48, learning_rate=0.01, **memory, **settings)
    update, checked = model.update, []

    def checking(batch):
        distribution, value = model.assess(batch)
        ratio = (distribution.log_prob(batch.action) - batch.log_prob).exp()
        torch.testing.assert_close(ratio, torch.ones(48), atol=1e-4, rtol=0)
        torch.testing.assert_close(value, batch.value, atol=1e-4, rtol=0)
        checked.append(True)
        return update(batch)

    model.update = checking
    train(model, env, 48 * 5, NORMALIZED)
    assert len(checked) == 5


@pytest.mark.parametrize("encoder", [None, MODAL])
@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO"])
def test_stored_probabilities_are_those_of_the_policy_that_acted(name, encoder):
    model = small(name, learning_rate=0.01, encoder=encoder)
    train(model, Noise, 96, {**NORMALIZED, "eval_episodes": 1}, val_check_interval=48)
    model.policy.actor.log_std.data[:] = -5  # so a mean that is off by 0.01 shows
    with torch.no_grad():
        log_prob = model.feed.estimate(model.collector.collect(300).to("cpu")).log_prob.numpy()
    assert log_prob.mean() == pytest.approx(5 - 0.5 * np.log(2 * np.pi * np.e), abs=0.1)


@pytest.mark.parametrize("env", [Noise, UNEVEN])
def test_a_short_rollout_is_estimated_in_numpy_as_the_networks_would(env):
    model = small("A2C", learning_rate=0.01)
    train(model, env, 90, NORMALIZED)
    experience = model.collector.collect(5).to("cpu")
    quick, calls = model.feed.estimate(experience), []
    assert all(shortcut._kept for shortcut in model.feed._shortcuts)
    model.critic[0].register_forward_hook(lambda *_: calls.append(True))  # which NumPy cannot run
    torch.testing.assert_close(quick[:3], model.feed.estimate(experience)[:3], atol=1e-5, rtol=0)
    assert calls


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO"])
def test_a_rollout_of_65_with_minibatches_of_64_has_finite_losses(name):
    curves = scalars(train(small(name, n_steps=65, batch_size=64), "Pendulum-v1", 130).run_dir)
    assert np.isfinite(curves["train/loss"]).all() and np.isfinite(curves["train/grad_norm"]).all()


def test_a_minibatch_larger_than_the_rollout_is_refused():
    with pytest.raises(InputError, match=r"minibatch of 64 is larger than the rollout of 32"):
        train(small("PPO", batch_size=64), "Pendulum-v1", 100, {"num_envs": 2})


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 20), (1e-7, 2)])
def test_target_kl_ends_a_rollouts_updates(target_kl, updates):
    model = small("PPO", n_epochs=10, learning_rate=0.01, target_kl=target_kl)
    train(model, "Pendulum-v1", 16)
    assert int(next(iter(model.optimizer.state.values()))["step"]) == updates


def test_each_environment_takes_random_actions_at_its_own_falling_rate():
    rates = [0, 0.5, {"start": 1, "end": 0, "steps": 6000, "every": 6000}]
    model, batches = (
        small("A2C", random_action_rates=rates, n_steps=500, learning_rate=0, log_std_init=-20),
        Batches(),
    )
    train(model, Constant, 12_000, {**RAW, "num_envs": 3}, callbacks=[batches])
    actions = np.concatenate([rollout.action[..., 0] for rollout in batches.seen])
    at_random = np.abs(actions - actions[0, 0]) > 1e-6
    assert at_random[:2000].mean(0) == pytest.approx([0, 0.5, 1], abs=0.05)
    assert at_random[2000:].mean(0) == pytest.approx([0, 0.5, 0], abs=0.05)


@pytest.mark.parametrize("name", ON_POLICY)
def test_diagnostics_reach_tensorboard(name):
    curves = scalars(train(small(name), "Pendulum-v1", 80).run_dir)
    tags = {"policy_loss", "value_loss", "entropy", "explained_variance", "std", "grad_norm"}
    tags |= {"learning_rate", *(() if name == "A2C" else ("approx_kl", "clip_fraction"))}
    assert {f"train/{tag}" for tag in tags} <= curves.keys()


@pytest.mark.parametrize("name", ON_POLICY)
def test_batch_norm_copes_with_a_single_time_limit_or_row(name):
    model = small(name, encoder=MODAL, n_steps=9)
    curves = scalars(train(model, "Pendulum-v1", 27, {"max_episode_steps": 10}).run_dir)
    assert np.isfinite(curves["train/loss"]).all()


def test_ppo_trains_with_another_optimizer_and_none_of_adams_arguments():
    model = small("PPO", optimizer={"class_path": "AdamW", "init_args": {"amsgrad": True}})
    train(model, "Pendulum-v1", 16)
    assert type(model.optimizer) is torch.optim.AdamW and model.optimizer.defaults["eps"] == 1e-8
    assert all(state["max_exp_avg_sq"].any() for state in model.optimizer.state.values())
