"""What is stored, in every kind of vector."""

import functools

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_rl import InputError, evaluate
from lightning_rl.transfers import blank_rows, write_rows
from tests.parts import Batches
from tests.runs import RAW, built, scalars, small, table, train
from tests.toys import Counter, Masked, Rewriting, Toy, Walker


def stored(model):
    sample = model.replay.sample(500, np.random.default_rng(0))
    assert (sample.discount == model.gamma).all() and (sample.reward == 1).all()
    pairs = (obs["obs"].ravel().tolist() for obs in (sample.obs, sample.next_obs))
    return sample, set(zip(*pairs, strict=True))


def check_counter(env, **data):
    model = small("SAC", learning_starts=130)
    folder = train(model, env, 150, data).run_dir
    sample, pairs = stored(model)
    assert pairs == {(0, 1), (1, 2), (2, 3)}
    assert sample.action.abs().max() <= 1
    assert {row.partition(",")[2] for row in table(folder / "episodes.csv")[1:]} == {"3.0,3"}


@pytest.mark.parametrize("env", [Counter, Rewriting])
@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_counter_stores_only_its_true_transitions(env, vectorization):
    check_counter(env, num_envs=2, vectorization=vectorization)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv, "wrapped"])
def test_counter_in_a_users_vector_in_each_autoreset_mode(kind, mode):
    make = {"wrapped": SyncVectorEnv, AsyncVectorEnv: spawned}.get(kind, kind)
    vector = make([Counter, Counter], autoreset_mode=mode)
    check_counter(gym.vector.VectorWrapper(vector) if kind == "wrapped" else vector)
    vector.close()


def spawned(makers, **options):
    return AsyncVectorEnv(makers, context="spawn", **options)


def test_a_next_step_reset_is_never_learned_from_on_policy():
    for name in ("A2C", "PPO", "RecurrentPPO"):
        model, seen = small(name), set()
        update = model.update
        model.update = lambda b, u=update, s=seen: (
            s.update(getattr(b.obs, "now", b.obs).ravel().tolist()),
            u(b),
        )[1]
        train(model, gym.vector.VectorWrapper(SyncVectorEnv([Counter, Counter])), 96, RAW)
        assert seen == {0, 1, 2}


def test_a_natively_vectorized_environment_trains():
    model = small("PPO")
    data = {"eval_env": gym.make_vec("CartPole-v1", 3), "eval_episodes": 5}
    folder = train(model, gym.make_vec("CartPole-v1", 4), 640, data).run_dir
    episodes = np.loadtxt(folder / "episodes.csv", delimiter=",", skiprows=1)
    assert len(episodes) > 10 and (episodes[:, 1] == episodes[:, 2]).all()
    assert len(model.scores.rewards) == 5


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("through", ["method", "info"])
def test_masks_hold_in_a_users_vector(mode, through):
    vector = SyncVectorEnv([functools.partial(Masked, through=through)] * 2, autoreset_mode=mode)
    model = small("DQN")
    train(model, vector, 96)
    assert model.policy.spec.masked


def test_counter_in_frame_sharing_replay_ends_on_3_past_wrap_around():
    model = small("SAC", buffer_size=10)
    train(model, Counter, 50, {"frame_stack": 3})
    sample, _ = stored(model)
    stacks = np.concatenate([sample.obs["obs"], sample.next_obs["obs"]], 1)[..., 0]
    assert np.unique(stacks, axis=0).tolist() == [
        [0, 0, 0, 0, 0, 1],
        [0, 0, 1, 0, 1, 2],
        [0, 1, 2, 1, 2, 3],
    ]


def test_rewards_are_scaled_by_the_running_return_and_logged_raw():
    model = small("A2C", gamma=0.9, n_steps=2)
    folder = train(model, Counter, 30, {"normalize_reward": True, "normalize_obs": True}).run_dir
    assert model.reward_scaler.normalizer.variance == pytest.approx(
        np.var([1, 1.9, 2.71]), rel=1e-3
    )
    assert scalars(folder)["rollout/ep_rew_mean"] == [(30, 3.0)]
    statistics = model.policy.preprocessor.parts[0].normalizer
    evaluate(model.policy, Counter)
    assert (statistics.count, statistics.mean) == pytest.approx((30, 1), rel=1e-3)


def test_info_values_and_success_are_logged():
    batches, data = Batches(), {"log_info": ["position"], "eval_episodes": 20}
    model = small("A2C")
    curves = scalars(train(model, Walker, 220, data, callbacks=[batches]).run_dir)
    finals = [x for b in batches.seen for x in b.final_obs["obs"][b.done].ravel()]
    inner = [x for b in batches.seen for x in b.obs["obs"][1:][~b.done].ravel()]
    assert curves["rollout/success_rate"][0][1] == pytest.approx(np.mean(np.array(finals) > 0))
    assert curves["info/position"][0][1] == pytest.approx(np.mean(finals + inner), abs=1e-4)
    assert 0 < curves["eval/success_rate"][0][1] < 1
    with pytest.raises(InputError, match=r"info\['label'\] must be a number"):
        train(small("A2C"), Walker, 20, {"log_info": ["label"]})


class Lasting(Toy):
    def __init__(self, limit):
        self.limit = limit


def test_quick_episodes_do_not_crowd_out_slow_ones():
    model = built(small("A2C"), Counter)
    pair = SyncVectorEnv([functools.partial(Lasting, 1), functools.partial(Lasting, 100)])
    scores = evaluate(model.policy, pair, 10)
    assert (scores.mean_reward, np.mean(scores.lengths)) == (50.5, 50.5)


def test_an_episode_that_never_ends_is_cut_at_a_stated_cap(capsys):
    model = small("A2C")
    train(model, functools.partial(Lasting, np.inf), 5, {"eval_episodes": 1})
    assert model.scores.lengths == [30_000]
    assert "cut 1 of 1 episodes at 30,000 steps" in capsys.readouterr().err


def counted(steps, env=Counter, **data):
    batches = Batches()
    train(small("A2C", n_steps=steps), env, 2 * steps, {"num_envs": 2, **data}, callbacks=[batches])
    return batches.seen[0]


def test_a_rollout_shows_its_episode_ends():
    rollout = counted(4, frame_stack=2)
    expected = np.zeros((4, 2, 2, 1))
    expected[2] = [[2], [3]]
    np.testing.assert_array_equal(rollout.final_obs["obs"], expected)
    np.testing.assert_array_equal(rollout.to(torch.device("cpu")).final_obs["obs"], expected)
    assert rollout.episodes == [(6, 3.0, 3, None)] * 2


def test_only_the_final_observations_that_exist_travel_to_a_device():
    moved = []

    class Transfers(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default and args[0].dtype == torch.float32:
                moved.append(tuple(args[0].shape))
            return func(*args, **(kwargs or {}))

    rollout = counted(4, frame_stack=3)
    with Transfers():
        experience = rollout.to(torch.device("meta"))
    assert experience.final_obs["obs"].shape == (4, 2, 3, 1)
    assert (2, 3, 1) in moved and (4, 2, 3, 1) not in moved


def test_final_frames_take_memory_only_where_an_episode_ended():
    frame, before = np.ones((8, 4, 84, 84), np.uint8), psutil.Process().memory_info().rss
    finals = blank_rows(frame, 128)
    for t in range(0, 128, 8):
        write_rows(finals[t], frame, np.arange(8) == 0)
    assert psutil.Process().memory_info().rss - before < finals.nbytes / 10
    assert finals.sum() == 16 * 4 * 84 * 84
