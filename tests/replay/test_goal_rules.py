"""Hindsight holds an environment's rules against what really happens in it."""

import gymnasium as gym
import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import SAC, InputError
from tests.reach_toys import (
    NEAR,
    Dense,
    Endless,
    Lenient,
    Maze,
    Panda,
    PresentGoal,
    Reach,
    distance,
)
from tests.runs import SMALL, assert_same_run, small, train


class Shaping(SAC):
    def shape_rewards(self, experience):
        return experience.reward + 1


def rescaled():
    scale = lambda obs: {key: 10 * x for key, x in obs.items()}  # noqa: E731
    return gym.wrappers.TransformObservation(Reach(), scale, None)


@pytest.mark.parametrize(
    ("env", "data"),
    [
        (Reach, {}),
        (Endless, {}),
        (Panda, {}),
        (Maze, {"num_workers": 1}),
        (Maze, {"frame_stack": 2}),
    ],
)
def test_sampled_rewards_and_ends_are_the_true_ones(env, data):
    model, rng, drawn = (
        small("SAC", hindsight=True, learning_starts=100),
        np.random.default_rng(0),
        [],
    )
    draw = LambdaCallback(on_train_end=lambda *_: drawn.append(model.replay.sample(500, rng)))
    train(model, env, 100, data, callbacks=[draw])
    (batch,) = drawn
    goals = [batch.next_obs[key][:, -1:].reshape(-1, 1).numpy() for key in env.observation_space]
    near = distance(*goals) < NEAR
    assert 0.1 < near.mean() < 0.9
    assert batch.reward.numpy() == pytest.approx(env().compute_reward(*goals, {}))
    assert ((batch.discount == 0).numpy() == (near & env.ends)).all()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (rescaled, "TransformObservation changes achieved_goal"),
        (lambda: gym.wrappers.TransformReward(Reach(), lambda r: 10 * r), "a step paid -10, wh"),
        (lambda: gym.wrappers.TransformReward(Reach(), lambda r: r or 5.0), "a step paid 5, wh"),
        (PresentGoal, "compute_reward ignores desired_goal"),
        (Lenient, "an episode went on where compute_terminated says that it ends"),
        (Dense, "an episode ended in success.*Give the environment a compute_terminated"),
    ],
)
def test_rules_that_disagree_with_real_steps_stop_the_run(env, message):
    with pytest.raises(InputError, match=f"model.hindsight: {message}"):
        train(small("SAC", hindsight=True, learning_starts=300), env, 300)


def test_shaped_rewards_are_not_mixed_with_relabelled_ones():
    with pytest.raises(InputError, match="shape_rewards"):
        train(Shaping(net_arch=[8], hindsight=True, **SMALL["SAC"]), Reach, 10)


def test_what_real_steps_have_shown_of_the_ends_outlives_them_and_a_resume():
    for folder, lengths in (("whole", [60]), ("parts", [30, 60])):
        for steps in lengths:
            model, options = small("SAC", hindsight=True, buffer_size=4), {"run_dir": folder}
            train(model, Reach, steps, {"resume_env": "replay"}, val_check_interval=30, **options)
    assert_same_run("whole", "parts")


def test_ends_near_the_goal_that_no_rule_shows_are_refused_without_a_success_flag():
    class Silent(Dense):
        def step(self, action):
            return *super().step(action)[:4], {}

    with pytest.raises(InputError, match=r"episodes end near their goal.*compute_terminated"):
        train(small("SAC", hindsight=True, learning_starts=300), Silent, 300)
