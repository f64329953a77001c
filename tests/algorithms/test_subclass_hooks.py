"""What a subclass overrides decides what the base does."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from lightning_rl import A2C, DDPG, DQN, PPO, SAC, TD3, Ensemble, InputError, OnPolicyAlgorithm
from tests.parts import SignalAt
from tests.runs import SMALL, built, classic, small, train
from tests.toys import Masked


def run(cls, base, steps=32, data=None, **trainer):
    model = cls(net_arch=[8], **SMALL[base])
    train(model, classic(base), steps, data, **trainer)
    return model


def counting(base, method, **members):
    calls = []

    def counted(self, *args):
        calls.append(args)
        return getattr(base, method)(self, *args)

    return type("Counting", (base,), {method: counted, **members}), calls


def test_sacs_actor_loss_uses_the_batch_that_it_is_given():
    model, obs = built(small("SAC"), "Pendulum-v1"), torch.zeros(4, 3)
    seen = []
    model.policy.actor.register_forward_pre_hook(lambda _, given: seen.append(given[0].mean()))

    class Augmented(SAC):
        def actor_loss(self, batch):
            self.optimize(super().actor_loss(batch), self.actor_optimizer)
            return super().actor_loss(batch._replace(obs=obs + 50))

    model.__class__ = Augmented
    train(model, "Pendulum-v1", 21)
    assert seen[-1] == 50 and len(seen) == 3  # the critic's target and two losses


@pytest.mark.parametrize(
    ("base", "method", "members", "expected"),
    [
        (TD3, "target_action", {}, 12),
        (DDPG, "actor_loss", {"policy_delay": 4}, 3),
        (SAC, "actor_loss", {"policy_delay": 4}, 3),
        (PPO, "update", {"should_stop": lambda self, metrics: True}, 2),
        (PPO, "update", {"minibatches": lambda self, r: [(np.arange(r.reward.size), None)]}, 2),
        (A2C, "update", {"minibatches": lambda self, r: [(self.feed.valid_rows(r), None)] * 3}, 21),
    ],
)
def test_a_hook_decides_what_it_did(base, method, members, expected):
    cls, calls = counting(base, method, **members)
    run(cls, base.__name__)
    assert len(calls) == expected


def test_a_class_attribute_sets_the_number_of_critics():
    model = run(type("Five", (SAC,), {"critic_count": 5}), "SAC")
    assert model.q_values(np.zeros(3)).shape == (5,)


@pytest.mark.parametrize("times", [0, 2])
def test_normalizers_see_each_raw_step_once_whatever_learn_does(times):
    class Own(A2C):
        def learn(self, rollout):
            rollout = rollout.with_reward(torch.as_tensor(rollout.reward + 1000))
            for _ in range(times):
                OnPolicyAlgorithm.learn(self, rollout)

    model = run(Own, "A2C", 20, {"normalize_obs": True, "normalize_reward": True})
    assert model.policy.preprocessor.parts[0].normalizer.count == 20
    assert model.reward_scaler.normalizer.count == 20
    assert model.reward_scaler.normalizer.scale > 1 / 200  # no return of 20 steps is below -330


@pytest.mark.parametrize(("base", "target"), [(TD3, "target_actor"), (DQN, "target_values")])
def test_a_target_follows_a_network_that_build_replaces(base, target):
    class Own(base):
        def build(self, spec):
            super().build(spec)
            sizes = (self.policy.feature_size, 2 if base is DQN else 1)
            self.policy.actor.network = nn.Sequential(nn.LayerNorm(sizes[0]), nn.Linear(*sizes))

    assert type(getattr(run(Own, base.__name__), target).copy.network[0]) is nn.LayerNorm


def test_a_subclasss_own_progress_is_saved_and_restored():
    class Own(SAC):
        rounds = 0

        def learn(self, rollout):
            self.rounds += 1
            self.replay.add(rollout)

        def progress_state(self, folder):
            return {**super().progress_state(folder), "rounds": self.rounds}

        def load_progress_state(self, state, folder):
            super().load_progress_state(state, folder)
            self.rounds = state["rounds"]

    with pytest.raises(SystemExit):
        run(Own, "SAC", run_dir="run", callbacks=[SignalAt(10)])
    model = run(Own, "SAC", run_dir="run")
    assert model.rounds == len(model.replay) == 32


def test_an_ensemble_refuses_copies_that_would_be_equal():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3))

        def forward(self, x):
            return {"out": x @ self.weight}

    with pytest.raises(InputError, match="no reset_parameters"):
        Ensemble(Bare(), 2)
    first, second = Ensemble(Bare, 2)(torch.ones(1, 3))["out"]
    assert first != second


def test_masks_of_each_part_may_be_lists_and_an_additive_one_is_refused():
    env = functools.partial(Masked, action_space=spaces.MultiDiscrete([2, 2]))
    policy, obs = built(small("PPO"), env).policy, np.zeros((3, 3))
    assert (
        policy.predict(obs, action_masks=[[[1, 0]] * 3, [[0, 1]] * 3])[0].tolist() == [[0, 1]] * 3
    )
    with pytest.raises(InputError, match="1 for a legal action"):
        policy.predict(obs[0], action_masks=[0, -np.inf, 0, -np.inf])


@pytest.mark.parametrize("name", ["value", "critic_encoder"])
def test_a_module_that_the_base_class_would_hide_is_refused(name):
    with pytest.raises(InputError, match=f"self.{name}: belongs to the base class"):
        setattr(small("SAC"), name, nn.Linear(1, 1))


def test_the_temperature_learns_from_a_new_sample_whatever_is_logged():
    class Own(SAC):
        def actor_loss(self, batch):
            self.record(entropy=torch.tensor(-99.0))
            return self.policy.actor(batch.obs).sample()[1].mean()

    assert run(Own, "SAC").log_alpha < 0  # the true entropy is above its target of -1
