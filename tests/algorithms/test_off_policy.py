import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import SAC, InputError, Transitions, record
from lightning_rl.experience.exploration import ActionNoise
from tests.parts import Tiny
from tests.runs import GREEDY, OFF_POLICY, SMALL, built, scalars, small, train
from tests.toys import Masked, Noise

IMAGE = spaces.Box(0, 255, (36, 36), np.uint8)


def steps_taken(optimizer):
    return int(next(iter(optimizer.state.values()))["step"])


def test_td3_with_delay_2_makes_2_actor_updates_in_4_gradient_steps():
    model = small("TD3", policy_delay=2, gradient_steps=4)
    train(model, "Pendulum-v1", 21)
    assert (steps_taken(model.critic_optimizer), steps_taken(model.actor_optimizer)) == (4, 2)


@pytest.mark.parametrize("return_steps", [1, 3])
def test_a_scheduled_gamma_discounts_the_replay_and_the_dataset_alike(return_steps):
    class Watching(SAC):
        def update(self, batch):
            # A window that is cut short has a higher discount.
            seen[self.steps] = [float(half.min()) for half in batch.discount.chunk(2)]
            return super().update(batch)

    seen, rising = {}, {"start": 0.5, "end": 0.9}
    record(lambda obs: [0.0], "Pendulum-v1", 1, output="demos.npz")
    model = Watching(**{**SMALL["SAC"], "batch_size": 64}, gamma=rising, return_steps=return_steps)
    train(model, "Pendulum-v1", 40, {"dataset": "demos.npz"})
    assert seen[30] == pytest.approx([0.8**return_steps] * 2)
    assert seen[40] == pytest.approx([0.9**return_steps] * 2)


def test_gradient_steps_of_minus_one_is_an_update_for_each_step_collected():
    model = small("SAC", gradient_steps=-1, train_freq=5)
    train(model, "Pendulum-v1", 60, {"num_envs": 2})
    assert steps_taken(model.critic_optimizer) == 60 - 20


@pytest.mark.parametrize("name", ["DDPG", "TD3", "SAC"])
def test_a_target_with_batch_norm_starts_equal_follows_by_tau_and_is_never_optimized(name):
    encoder = {"class_path": Tiny, "init_args": {"batch_norm": True}}
    model = small(name, encoder=encoder, tau=0.25)
    train(model, "Pendulum-v1", 20)
    source, target = model.policy.encoder, model.target_encoder.copy
    before = {name: x.clone() for name, x in target.state_dict().items()}
    torch.testing.assert_close(before, dict(source.state_dict()), rtol=0, atol=0)
    obs = torch.randn(8, 3) + 5
    model.update(Transitions(obs, torch.zeros(8, 1), torch.ones(8), torch.ones(8), obs))
    for key, value in source.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(target.state_dict()[key], before[key].lerp(value, 0.25))
    assert not torch.equal(before["layers.1.running_mean"], target.layers[1].running_mean)
    optimized = {p for o in model.optimizers() for g in o.param_groups for p in g["params"]}
    assert not optimized & set(target.parameters())


@pytest.mark.parametrize("kind", ["gaussian", "ou"])
def test_noise_on_4_environments_and_3_dimensions_is_12_independent_draws(kind, run_seed):
    noise, rng = ActionNoise({"kind": kind, "sigma": 0.05}), np.random.default_rng(run_seed)
    draws = [noise.perturb(np.zeros((4, 3)), np.zeros(4, bool), 0, rng) for _ in range(10_000)]
    draws = np.reshape(draws, (-1, 12))
    assert np.abs(np.corrcoef(draws.T) - np.eye(12)).max() < 0.15
    memory = 0.85 if kind == "ou" else 0.0
    assert np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1] == pytest.approx(memory, abs=0.05)
    assert draws.std() == pytest.approx(0.05 / np.sqrt(1 - memory**2), rel=0.05)


def test_ornstein_uhlenbeck_noise_restarts_with_the_episode():
    noise = ActionNoise({"kind": "ou", "sigma": 0.0, "theta": 0.5})
    noise.previous = np.full((2, 1), 0.8)
    action = noise.perturb(np.zeros((2, 1)), np.array([True, False]), 0, np.random.default_rng(0))
    assert action[:, 0] == pytest.approx([0, 0.4])


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG"])
def test_infinite_action_bounds_are_refused_with_the_fix(name):
    env = functools.partial(Noise, None, spaces.Box(-np.inf, np.inf, (1,)))
    with pytest.raises(InputError, match=r"low=\[-inf\] and high=\[inf\].*finite bounds"):
        train(small(name), env, 10)


def test_target_entropy_is_minus_the_size_of_an_action_with_several_axes():
    model = built(small("SAC"), functools.partial(Noise, None, spaces.Box(-1, 1, (2, 3))))
    assert model.target_entropy == -6


def test_actor_and_critic_have_their_own_rate_and_decay():
    falling = {"start": 1e-3, "end": 0}
    model = small(
        "DDPG", learning_rate=1e-4, critic_learning_rate=falling, critic_weight_decay=0.01
    )
    curves = scalars(train(model, "Pendulum-v1", 100, log_every_n_steps=50).run_dir)
    assert dict(curves["train/critic_learning_rate"]) == pytest.approx({50: 5e-4, 100: 0})
    assert dict(curves["train/learning_rate"]) == pytest.approx({50: 1e-4, 100: 1e-4})
    assert [o.param_groups[0]["weight_decay"] for o in model.optimizers()] == [0, 0.01]


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_the_image_encoder_is_bounded_and_trained_by_the_critic_alone(name):
    model = built(small(name), functools.partial(Noise, IMAGE))
    obs = torch.rand(4, 1, 36, 36)
    batch = Transitions(obs, torch.zeros(4, 1), torch.ones(4), torch.ones(4), obs)
    weight = next(model.policy.encoder.parameters())
    assert torch.autograd.grad(model.actor_loss(batch), weight, allow_unused=True) == (None,)
    assert torch.autograd.grad(model.critic_loss(batch), weight)[0].any()
    assert model.policy.encoder(1000 * obs).abs().max() <= 1


@pytest.mark.parametrize("name", OFF_POLICY)
def test_every_replay_option_combines(name):
    observations = spaces.Dict(camera=IMAGE, joints=spaces.Box(999, 1001, (3,)))
    env = functools.partial(Noise, observations, spaces.Discrete(3) if name in GREEDY else None)
    model = small(name, return_steps=3, prioritized=True, random_shift=2)
    data = {"num_envs": 3, "frame_stack": 4, "normalize_obs": True, "normalize_reward": True}
    train(model, env, 120, data)
    replay = model.replay.storage
    assert replay.frames["camera"].shape[1:] == (3, 36, 36)
    assert replay.frames["camera"].dtype == torch.uint8
    assert replay.frames["joints"].min() >= 999  # raw, not normalized
    assert len(np.unique(model.replay.sampler.tree.values)) > 20


def test_importance_weights_scale_the_loss_and_errors_come_back_unweighted():
    model, errors = small("SAC"), []
    model.feed.take_errors = errors.append
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert model.regression(values, torch.zeros(2), torch.tensor([1.0, 0.5])) == 1.5 + 8.5
    assert errors[0].tolist() == [2, 3]


def test_dqn_refuses_widths_for_an_actor():
    with pytest.raises(InputError, match=r"net_arch\.pi: this model has no actor"):
        small("DQN", net_arch={"pi": [4], "qf": [32]})


def test_a_model_can_go_on_in_an_environment_that_has_masks():
    model = small("DQN")
    train(model, functools.partial(Noise, None, spaces.Discrete(4, start=-1)), 30)
    train(model, Masked, 32)
    assert model.replay[:].action_mask.sum(1).tolist() == [2] * 32
    with pytest.raises(InputError, match="action_masks"):
        model.policy.predict(np.zeros(3))


def test_priorities_go_with_batches_that_come_from_a_dataset_alone():
    record(lambda obs: [0.0], Noise, 3, output="demos")
    model = small("SAC", prioritized=True, dataset_fraction=1)
    train(model, Noise, 25, {"dataset": "demos"})
    assert model.diagnostics()["n_updates"] == 5
