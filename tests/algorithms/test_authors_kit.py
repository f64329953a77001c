"""What a subclass or a curious user may rely on, through public names alone."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import SAC, InputError, evaluating, export, functional
from tests.parts import SignalAt
from tests.runs import ALL, RAW, SMALL, assert_same_run, built, classic, small, table, train
from tests.toys import Counter, Masked, Noise, Peak


class QuantileSAC(SAC):
    """SAC whose critics have BatchNorm, and give quantiles of the return."""

    critic_outputs = 5

    def __init__(self, **kwargs):
        network = {"class_path": "MLP", "init_args": {"norm": "batch"}}
        super().__init__(critic_network=network, **kwargs)

    def critic_loss(self, batch):
        with torch.no_grad(), evaluating(self.policy.actor):
            action, log_prob = self.policy.actor(self.actor_features(batch.next_obs)).sample()
            following = self.target_critics(self.target_encoder(batch.next_obs), action).amin(0)
            following = following - self.alpha * log_prob[:, None]
            target = batch.reward[:, None] + batch.discount[:, None] * following
        quantiles = self.critics(self.critic_encoder(batch.obs), batch.action)
        return functional.quantile_loss(quantiles, target).mean()

    def actor_loss(self, batch):
        for_actor, features = self.actor_loss_features(batch.obs)
        action, log_prob = self.policy.actor(for_actor).sample()
        self.record(entropy=-log_prob.mean())
        with evaluating(self.critics):
            value = self.critics(features, action).mean((0, 2))
        return torch.mean(self.alpha * log_prob - value)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_quantile_critic_with_batch_norm_compiles_resumes_and_exports(compiled):
    def run(folder, **options):
        model = QuantileSAC(net_arch=[8], **SMALL["SAC"])
        train(model, "Pendulum-v1", 40, run_dir=folder, **{"compile": compiled, **options})
        return model

    model = run("whole")
    assert model.updater.fast_path.compiled == compiled
    assert model.critics.network[1].members[1].num_batches_tracked == 20
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(30)])
    run("parts")
    assert_same_run("whole", "parts")
    assert export("whole/last.ckpt", "policy.pt2") < 1e-5
    if compiled:
        eager = run("eager", compile=False)
        # BatchNorm cancels the bias before it, so Adam moves that bias by rounding errors alone.
        for name, weight in eager.policy.state_dict().items():
            torch.testing.assert_close(model.policy.state_dict()[name], weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_shaped_rewards_are_learned_from_and_not_logged(name):
    class Shaped(type(small(name))):
        def shape_rewards(self, experience):
            return experience.reward + 10 * experience.obs["obs"][:-1, :, 0]

        def update(self, batch):
            if name == "SAC":
                seen.extend(zip(batch.obs[:, 0].tolist(), batch.reward.tolist(), strict=True))
            else:
                seen.extend(zip(batch.obs[:, 0].tolist(), batch.returns.tolist(), strict=True))
            return super().update(batch)

    seen = []
    folder = train(Shaped(gamma=0, net_arch=[8], **SMALL[name]), Counter, 32, RAW).run_dir
    assert {(obs, round(reward, 3)) for obs, reward in seen} == {(0, 1), (1, 11), (2, 21)}
    assert {row.split(",")[1] for row in table(folder / "episodes.csv")[1:]} == {"3.0"}


@pytest.mark.parametrize(
    ("name", "settings"), [("SAC", {}), ("PPO", {}), ("PPO", {"squash": True})]
)
def test_log_prob_is_a_density_over_the_environments_own_actions(name, settings):
    settings = settings if name == "SAC" else {**settings, "log_std_init": -1.5}
    policy = built(small(name, **settings), Peak).policy
    first, second = np.linspace(0, 1, 201)[1::2], np.linspace(-5, 10, 201)[1::2]
    actions = np.stack(np.meshgrid(first, second), 2).reshape(-1, 2)
    density = np.exp(policy.log_prob(np.ones((len(actions), 1)), actions))
    assert density.mean() * 15 == pytest.approx(1, abs=0.05)
    assert policy.log_prob([1.0], actions[77]) == pytest.approx(np.log(density[77]), abs=1e-4)


def test_discrete_probabilities_sum_to_one_over_the_legal_actions():
    policy, obs = built(small("PPO"), Masked).policy, np.zeros((4, 3))
    masks = np.tile([True, False, True, True], (4, 1))
    probabilities = np.exp(policy.log_prob(obs, [-1, 0, 1, 2], action_masks=masks))
    assert probabilities[1] == 0 and probabilities.sum() == pytest.approx(1)
    with pytest.raises(InputError, match="is not in Discrete"):
        policy.log_prob(obs[0], 3, action_masks=masks[0])
    with pytest.raises(InputError, match="deterministic"):
        built(small("TD3"), Noise).policy.log_prob(obs[0], [0])


@pytest.mark.parametrize("name", ALL)
def test_values_come_for_one_observation_or_a_batch_in_the_units_of_the_reward(name):
    model = built(small(name), classic(name), {"normalize_reward": True})
    obs = np.random.default_rng(0).random((5, *model.policy.observation_space.shape))
    values = model.value(obs)
    assert values.shape == (5,) and model.value(obs[2]) == pytest.approx(values[2], abs=1e-6)
    if hasattr(model, "q_values"):
        best = model.q_values(obs, model.policy.predict(obs)[0])
        np.testing.assert_allclose(best.reshape(5, -1).min(1), values, atol=1e-6)
    model.reward_scaler.normalizer.scale.fill_(0.25)
    getattr(model.reward_scaler, "largest", torch.zeros(())).fill_(1)
    np.testing.assert_allclose(model.value(obs), 4 * values, rtol=1e-6)


def test_a_second_fit_says_that_its_replay_starts_empty(capsys):
    model = small("SAC")
    train(model, "Pendulum-v1", 5)
    assert "replay" not in capsys.readouterr().err
    train(model, "Pendulum-v1", 3)
    assert "replay starts empty" in capsys.readouterr().err and len(model.replay) == 3


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_call_without_the_mask_that_training_had_is_refused(name):
    model, obs = built(small(name), Masked), np.zeros(3)
    assert model.policy.predict(obs, action_masks=[False, False, True, False])[0] == 1
    other = model.value if name == "DQN" else lambda obs: model.policy.log_prob(obs, 1)
    for call in (model.policy.predict, other):
        with pytest.raises(InputError, match="Pass action_masks="):
            call(obs)


def test_predict_takes_one_mask_for_each_part_of_an_action():
    policy = built(small("PPO"), functools.partial(Masked, spaces.MultiDiscrete([2, 3]))).policy
    one, other = (np.eye(2)[1], np.eye(3)[2]), (np.eye(2)[0], np.eye(3)[1])
    assert policy.predict(np.zeros(3), action_masks=one)[0].tolist() == [1, 2]
    for masks in ([one, other], [np.stack(pair) for pair in zip(one, other, strict=True)]):
        assert policy.predict(np.zeros((2, 3)), action_masks=masks)[0].tolist() == [[1, 2], [0, 1]]
