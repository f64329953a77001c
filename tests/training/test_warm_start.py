"""`init_from` across algorithms, and the critic's warm-up."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import lightning_rl
from lightning_rl import InputError, load_policy
from lightning_rl.storage.checkpoint import SECTION, read_checkpoint, write_checkpoint
from tests.algorithms.test_offline import random_demos
from tests.parts import SignalAt, Tiny
from tests.runs import RAW, assert_identical, assert_same_run, cli, scalars, small, train
from tests.toys import Noise

CAMERA = spaces.Dict(eye=spaces.Box(0, 255, (8, 8, 3), np.uint8), joint=spaces.Box(-9, 9, (2,)))
WIDE = spaces.Box(-2, 4, (2,))
ADAPTIVE = {"kind": "adaptive", "start": 1e-3}


def source(name, env, **settings):
    data = {"normalize_obs": True} | (random_demos(env) if name in ("BC", "ReBRAC") else {})
    model = small(name, net_arch=[5, 6], activation="ELU", **settings)
    train(model, env, 32, data, run_dir="source")
    return model


def actions_of(policy):
    policy.observation_space.seed(0)
    return [policy.predict(policy.observation_space.sample())[0] for _ in range(20)]


@pytest.mark.parametrize(
    ("old", "new", "actions"),
    [
        *(("BC", new, WIDE) for new in ("PPO", "A2C", "SAC", "TQC", "TD3")),
        ("BC", "PPO", spaces.Discrete(3)),
        ("ReBRAC", "SAC", WIDE),
        ("SAC", "PPO", WIDE),
        ("SAC", "DDPG", WIDE),
    ],
    ids=str,
)
def test_the_policy_is_unchanged_until_the_critic_is_warm(old, new, actions, capsys):
    env = functools.partial(Noise, CAMERA, actions)
    expected = actions_of(source(old, env).policy)
    model = small(new, critic_warmup=45)
    trainer = train(model, env, 32, init_from="source", run_dir="run", val_check_interval=16)
    assert re.search("takes: .*observation statistics, encoder, actor", capsys.readouterr().err)
    rebuilt = getattr(lightning_rl, new).load_from_checkpoint(trainer.run_dir)
    for policy in (model.policy, load_policy("run"), rebuilt.policy):
        np.testing.assert_allclose(actions_of(policy), expected, atol=1e-6)
    before = {k: v.clone() for k, v in rebuilt.state_dict().items()}
    train(later := small(new, critic_warmup=45), env, 64, init_from="source", run_dir="run")
    moved = {k.split(".")[0] for k, v in later.state_dict().items() if not v.equal(before[k])}
    assert "policy" in moved and moved & {"critic", "critics"}


@pytest.mark.parametrize("name", ["PPO", "TD3", "SAC"])
def test_the_critic_and_its_target_learn_during_the_warm_up(name):
    states = []
    for steps in (32, 48):
        train(model := small(name, critic_warmup=99, weight_decay=0.1), Noise, steps, RAW)
        states.append(model.state_dict())
    moved = {k.split(".")[0] for k, v in states[0].items() if not v.equal(states[1][k])}
    assert moved == ({"critic"} if name == "PPO" else {"critics", "target_critics"})


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_warm_up_holds_an_adaptive_rate_and_resumes_exactly(compile):
    source("BC", Noise)

    def run(folder, **options):
        model = small("PPO", critic_warmup=32, learning_rate=ADAPTIVE)
        options |= {"compile": compile, "log_every_n_steps": 16, "init_from": "source"}
        train(model, Noise, 64, {"resume_env": "replay"}, run_dir=folder, **options)

    run("whole")
    for step in (16, 48):
        with pytest.raises(SystemExit):
            run("parts", callbacks=[SignalAt(step)])
        is_cloned = np.allclose(
            *(actions_of(load_policy(f"{x}/last.ckpt")) for x in ("parts", "source"))
        )
        assert is_cloned == (step == 16)
    run("parts")
    assert_same_run("whole", "parts")
    rates = [rate for _, rate in scalars("whole")["train/learning_rate"]]
    assert rates[:2] == [0, 0] and 0 < rates[2] <= 1e-3 * 1.5**4 * 1.001


def test_critics_that_fit_are_taken_and_the_targets_follow():
    old = source("SAC", Noise)
    model = small("TD3", net_arch=[5, 6], activation="ELU")
    train(model, Noise, 1, init_from="source")
    for critics in (model.critics, model.target_critics.copy):
        assert_identical(dict(critics.state_dict()), dict(old.critics.state_dict()))
    features = torch.zeros(1, 3)
    assert model.target_actor(features) == model.policy.actor(features)


@pytest.mark.parametrize(
    ("settings", "new", "env", "message"),
    [
        ({"encoder": Tiny}, "PPO", Noise, "does not fit that of PPO"),
        ({}, "FlashSAC", Noise, "does not fit that of FlashSAC"),
        ({}, "PPO", functools.partial(Noise, None, WIDE), "init_from: the policy acts in"),
    ],
)
def test_a_start_that_would_keep_nothing_is_refused(settings, new, env, message):
    source("TD3", Noise, **settings)
    with pytest.raises(InputError, match=message):
        train(small(new), env, 1, init_from="source")


def test_without_a_model_the_checkpoints_settings_serve():
    train(small("PPO", gamma=0.5), "CartPole-v1", 16, run_dir="source")
    for _ in range(2):
        assert cli("fit", "--init_from=source", "--run_dir=run", "--trainer.max_steps=32") == 0
    assert lightning_rl.PPO.load_from_checkpoint("run").gamma == 0.5


def test_statistics_go_on_adapting_between_algorithms_that_collect():
    source("A2C", Noise)
    train(model := small("PPO"), Noise, 16, {"normalize_obs": True}, init_from="source")
    assert model.policy.preprocessor.parts[0].normalizer.count == 35 + 16


def test_the_sources_activation_is_never_imported():
    source("BC", Noise)
    Path("marker.py").write_text("open('imported', 'w')")
    checkpoint = read_checkpoint(Path("source/best.ckpt"))
    checkpoint[SECTION]["policy"]["design"]["activation"] = "marker.py:1"
    write_checkpoint(checkpoint, Path("odd.ckpt"))
    with pytest.raises(InputError, match="does not fit"):
        train(small("PPO"), Noise, 1, init_from="odd.ckpt")
    assert not Path("imported").exists()


def test_inferred_spaces_never_change_what_the_weights_mean():
    def environment(order, bound):
        observed = spaces.Dict([(key, spaces.Box(-1, 1, (1,))) for key in order])
        return functools.partial(Noise, observed, spaces.Box(-bound, bound, (1,)))

    columns = {f"observations.{key}": np.zeros((4, 1)) for key in "za"}
    np.savez("d.npz", actions=np.array([[-0.85], [0.1]] * 2), **columns)
    train(small("BC", learning_rate=1e-3), None, 2, data := {"dataset": "d.npz"}, run_dir="source")
    train(model := small("PPO"), environment("za", 0.9), 1, init_from="source")
    assert list(model.policy.observation_space) == ["a", "z"]
    for start in ("init_from", "ckpt_path"):
        with pytest.raises(InputError, match=r"acts in Box\(-0.9.* without an environment"):
            train(small("BC"), environment("az", 2), 3, data, **{start: "source"})
    policy = load_policy("source")
    assert lightning_rl.evaluate(policy, environment("za", 2), 1).rewards
    with pytest.raises(InputError, match="the policy acts in"):
        lightning_rl.evaluate(policy, environment("az", 0.1))
