"""Cloning, ReBRAC, and a dataset beside a replay."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import InputError, LoggedSteps, export, load_policy, record, study
from tests.algorithms.test_spaces import BOXES, CHOICES, NESTED
from tests.goal_toys import Bits
from tests.parts import SignalAt
from tests.runs import OFF_POLICY, OFFLINE, assert_same_run, built, cli, scalars, small, train
from tests.toys import Counter, Noise, Peak

FALLING = {"start": 1e-2, "end": 0}


def random_demos(env, episodes=10, **data):
    policy = built(small("PPO"), env, data).policy
    record(policy, env, episodes, output="demos", deterministic=False, max_steps=20)
    return {"dataset": "demos", **data}


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        *((name, BOXES[0]) for name in OFFLINE),
        ("BC", CHOICES[2]),
        ("BC", spaces.Dict(gear=CHOICES[0], turn=spaces.Box(-np.inf, np.inf, (2,)))),
    ],
    ids=str,
)
def test_nested_observations_train_validate_and_export(name, actions):
    env = functools.partial(Noise, NESTED, actions, pays=False)
    data = random_demos(env, frame_stack=2, normalize_obs=True, eval_episodes=1)
    trainer = train(model := small(name, random_shift=1), env, 4, data)
    policy, obs = load_policy(trainer.run_dir), model.policy.observation_space.sample()
    np.testing.assert_equal(policy.predict(obs)[0], model.policy.predict(obs)[0])
    assert export(policy, "policy.pt2") < 1e-4


@pytest.mark.parametrize(
    ("name", "env", "compile"),
    [
        ("BC", None, False),
        ("ReBRAC", Noise, False),
        ("SAC", Noise, False),
        ("BC", Noise, True),
        *(pytest.param(n, Noise, True, marks=pytest.mark.slow) for n in ("ReBRAC", "SAC")),
    ],
)
def test_a_stopped_run_resumes_exactly_and_compiled_equals_eager(name, env, compile):
    data = random_demos(Noise, normalize_obs=True, normalize_reward=name != "BC", eval_episodes=1)
    data |= {"resume_env": "replay"} if name == "SAC" else {}

    def run(folder, **options):
        own = {"prioritized": True, "return_steps": 2} if name == "SAC" else {}
        model = small(name, learning_rate=FALLING, **own)
        options = {"compile": compile, "val_check_interval": 16, "log_every_n_steps": 5, **options}
        train(model, env, 48, data, run_dir=folder, **options)
        return model

    whole = run("whole")
    for step in (16, 35):
        with pytest.raises(SystemExit):
            run("parts", callbacks=[SignalAt(step)])
    run("parts")
    assert_same_run("whole", "parts")
    assert whole.updater.fast_path.compiled == compile
    if compile:
        eager = run("eager", compile=False)
        torch.testing.assert_close(whole.state_dict(), eager.state_dict(), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("discrete", [False, True])
def test_cloning_learns_a_rule_from_two_columns_and_no_environment(discrete):
    obs = np.random.default_rng(0).uniform(-1, 1, (500, 1))
    np.savez("d.npz", observations=obs, actions=(obs[:, 0] > 0) * 1 if discrete else -0.95 * obs)
    model = small("BC", net_arch=[32], batch_size=64, learning_rate={"start": 0.03, "end": 0})
    trainer = train(model, None, 200, {"dataset": "d.npz"}, val_check_interval=50)
    found = load_policy(trainer.run_dir).predict([[-0.5], [0.5]])[0].ravel()
    assert found == pytest.approx([0, 1] if discrete else [0.475, -0.475], abs=0.08)
    losses = dict(scalars(trainer.run_dir)["val/loss"])
    assert list(losses) == [50, 100, 150, 200]
    assert trainer.run_logger.best[0] == min(losses, key=losses.get)
    held = obs[model.feed.held_out]
    if discrete:
        expected = -model.policy.log_prob(held, (held[:, 0] > 0) * 1).mean()
    else:
        expected = np.square(model.policy.predict(held)[0] + 0.95 * held).mean()
    assert losses[200] == pytest.approx(expected, rel=1e-3)


def test_rebracs_losses_equal_those_worked_out_by_hand():
    settings = {"actor_bc_coef": 2, "critic_bc_coef": 4, "target_policy_noise": 0}
    model = built(small("ReBRAC", net_arch=[], **settings), Counter)
    with torch.no_grad():  # the actor gives 0.5, and the critics give s + a and s + a + 1
        for actor in (model.policy.actor, model.target_actor.copy):
            actor.network[0].weight.zero_()
            actor.network[0].bias.fill_(np.arctanh(0.5))
        for critics in (model.critics, model.target_critics.copy):
            critics.network[0].weight.fill_(1)
            critics.network[0].bias.copy_(torch.tensor([0.0, 1.0]).view(2, 1, 1))
    obs, action, following = torch.tensor([[1.0, -3.0], [0.0, 1.0], [2.0, 2.0]])[..., None]
    reward, discount, continues = torch.ones(2), torch.full((2,), 0.5), torch.tensor([True, False])
    batch = LoggedSteps(obs, action, reward, discount, following, 0 * action, continues, None)
    targets = np.array([1 + 0.5 * (2.5 - 4 * 0.25), 1 + 0.5 * 2.5])
    errors = np.square([[1, -2], [2, -1]] - targets)
    assert model.critic_loss(batch).item() == pytest.approx(errors.mean(1).sum())
    assert model.actor_loss(batch).item() == pytest.approx(2 * 0.25 - (1.5 - 2.5) / (1.5 + 2.5))


def test_rebrac_finds_the_best_action_in_random_data():
    data = random_demos(Peak, 300)
    rates = {"learning_rate": {"start": 1e-3, "end": 0}, "critic_learning_rate": 5e-3}
    # An untrained critic would drive the actor to where tanh is flat.
    model = small("ReBRAC", net_arch=[32, 32], batch_size=64, critic_warmup=200, **rates)
    train(model, None, 500, data)
    assert Peak().pay(model.policy.predict([1.0])[0]) > -0.1  # the data's mean action gets -0.72


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_share_of_each_batch_comes_from_the_dataset(name):
    discrete = "DQN" in name
    columns = {"observations": [7.0] * 4, "next_observations": [7.0] * 4, "rewards": [9] * 4}
    ends = {"terminations": [0, 0, 0, 1], "truncations": [0] * 4}
    np.savez("d.npz", actions=[1] * 4, **columns, **ends)
    model = small(name, dataset_fraction=0.25, prioritized=True)
    train(model, Counter, 32, {"dataset": "d.npz", "env_kwargs": {"discrete": discrete}})
    sample = model.replay.sample(8, np.random.default_rng(0), 1.0)
    assert sample.reward.tolist() == [1] * 6 + [9] * 2
    assert (sample.obs["obs"][:, 0] == 7).tolist() == [False] * 6 + [True] * 2
    assert sample.weight[6:].tolist() == [1, 1]


def test_hindsight_relabels_the_dataset_too():
    data = random_demos(Bits)
    train(model := small("DQN", hindsight=True, dataset_fraction=1), Bits, 24, data)
    sample = model.replay.sample(200, np.random.default_rng(0))
    reached = (sample.next_obs["achieved_goal"] == sample.next_obs["desired_goal"]).all(1)
    assert reached.sum() > 10 and (sample.reward == reached.float() - 1).all()


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (small("PPO"), {"dataset": "demos"}, "PPO learns only from its own rollouts"),
        (small("BC"), {}, "data.dataset: is required"),
        (small("SAC", dataset_fraction=0.5), {}, "needs data.dataset"),
        (small("SAC"), {"dataset": "demo"}, "demo does not exist"),
    ],
)
def test_a_dataset_in_the_wrong_place_is_refused(model, data, message):
    random_demos(Counter, 1)
    with pytest.raises(InputError, match=message):
        train(model, Counter, 4, data)


def test_a_run_without_an_environment_from_the_command_line(capsys):
    random_demos("Pendulum-v1", 2)
    words = ("--data.dataset=demos", "--model.batch_size=4", "--trainer.max_steps=3")
    assert cli("fit", "--model=SAC", *words) == 2
    assert cli("fit", "--model=BC", "--model.learning_rate=1e-3", *words) == 0
    os.chdir("checkpoints")
    assert cli("fit", "--ckpt_path=bc_demos/version_0", "--trainer.max_steps=5") == 0
    assert "checksum" not in capsys.readouterr().err
    Path("../demos").rename("../moved")
    assert cli("validate", "--ckpt_path=bc_demos/version_0") == 2
    assert "data.env: is required" in capsys.readouterr().err
    scored = ("--data.env=Pendulum-v1", "--data.eval_episodes=1")
    assert cli("validate", "--ckpt_path=bc_demos/version_0", *scored) == 0
    random_demos("Pendulum-v1", 3)
    longer = (*words[:1], "--trainer.max_steps=7")
    assert cli("fit", "--ckpt_path=bc_demos/version_0", *longer) == 0
    assert "data.dataset changes from" in capsys.readouterr().err
    shutil.rmtree("demos")
    random_demos("Pendulum-v1", 1)
    assert cli("fit", "--run_dir=bc_demos/version_0", "--trainer.max_steps=9") == 2
    assert "data.dataset: is 'the checksum" in capsys.readouterr().err


def test_a_study_checks_each_cells_dataset_before_any_starts():
    random_demos("Pendulum-v1", 1)
    settings = {"model": "BC", "data.dataset": "demos"}
    plan = {"set": settings, "grid": {"data.env": ["Pendulum-v1", "CartPole-v1"]}, "seeds": [0]}
    with pytest.raises(InputError, match="was recorded in Pendulum-v1"):
        study(plan, "out")


def test_validate_repeats_actions_and_stacks_frames_as_they_were_recorded():
    data = {"action_repeat": 4, "frame_stack": 2}
    train(small("PPO"), "Pendulum-v1", 1, data, run_dir="teacher")
    assert cli("record", "--ckpt_path=teacher", "--episodes=1", "--output=demos") == 0
    train(small("BC"), None, 1, {"dataset": "demos"}, run_dir="run")
    assert cli("validate", "--ckpt_path=run", "--data.env=Pendulum-v1", "--output=s.json") == 0
    assert json.loads(Path("s.json").read_text())["mean_length"] == 200 / 4


@pytest.mark.parametrize("column", ["action_masks", "observations.action_mask"])
def test_a_mask_tells_of_actions_that_were_never_taken(column):
    seen = "observations" if column == "action_masks" else "observations.x"
    np.savez("d.npz", actions=[0, 1], **{seen: [[0.0]] * 2, column: [[1, 1, 0, 1]] * 2})
    train(model := small("BC"), None, 1, {"dataset": "d.npz"})
    assert model.policy.action_space == spaces.Discrete(4) and model.policy.spec.masked
