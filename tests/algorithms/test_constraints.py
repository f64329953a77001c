"""A limit on an episode's cost is kept, and cloning holds an actor near its data."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_rl import InputError, evaluate, record
from lightning_rl.optim import fast_path
from tests.game_toys import Signal
from tests.runs import ALL, GREEDY, assert_same_run, cli, scalars, small, train
from tests.toys import Toy


class Throttle(Toy):
    """Pays for the throttle, whose square is the cost. A limit of 1 allows half of it."""

    limit = 4

    def __init__(self, discrete=False, unit=1.0):
        super().__init__(discrete)
        self.unit = unit

    def step(self, action):
        obs, _, *ends, _ = super().step(action)
        opened = float(action if self.action_space.shape == () else (action[0] + 1) / 2)
        return obs, opened, *ends, {"heat": self.unit * opened**2}


@pytest.mark.parametrize(("name", "unit"), [("PPO", 1e4), ("SAC", 1e-4)])
def test_the_policy_ends_at_its_limit_in_any_units(name, unit):
    settings = {"n_steps": 8, "n_epochs": 4, "log_std_init": -1.5}
    settings["learning_rate"] = {"start": 0.01, "end": 0.001}
    if name == "SAC":  # critics that lag behind the price make the actor swing
        settings = {"learning_rate": 0.003, "critic_learning_rate": 0.03}
        settings |= {"buffer_size": 6000, "learning_starts": 200}
    model = small(name, constraints={"heat": unit}, gamma=0, batch_size=64, **settings)
    env = functools.partial(Throttle, unit=unit)
    train(model, env, 12_000 if name == "PPO" else 6_000, {"num_envs": 8})
    scores = evaluate(model.policy, env, 1, log_info=["heat"])
    assert scores.mean_reward == pytest.approx(2, abs=0.5)  # of 4 without the limit
    assert scores.summary()["heat_sum"] / unit == pytest.approx(1, abs=0.5)


@pytest.mark.parametrize("name", ALL)
def test_every_algorithm_logs_its_multiplier_and_resumes_exactly(name):
    env, data = functools.partial(Throttle, name in GREEDY), {"eval_episodes": 1, "num_envs": 2}
    for folder, epochs in (("whole", None), ("parts", 1), ("parts", None)):
        more = {"n_steps": 5} if "n_steps" in small(name).arguments() else {}
        model = small(name, constraints={"heat": -1}, **more)
        options = {"run_dir": folder, "val_check_interval": 30, "max_epochs": epochs}
        train(model, env, 60, {**data, "resume_env": "replay"}, **options)
    assert_same_run("whole", "parts")
    logged = scalars("whole")
    assert logged["train/heat_multiplier"][-1][1] > 1
    assert {"eval/heat_sum", "rollout/heat_sum"} < logged.keys()


@pytest.mark.parametrize("settings", [{}, {"return_steps": 3}, {"memory": "Window"}])
def test_a_replay_is_charged_the_present_price(settings, monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    model = small("DQN", constraints={"heat": 0}, **settings)
    train(model, functools.partial(Throttle, True, 2.0), 40, compile=True)
    assert model.updater.fast_path.compiled
    rewards = []
    for price in (0, 3):
        model.constraints.prices.fill_(price)
        rewards.append(model.replay.read(np.arange(30)).reward)
    assert rewards[0].any()
    torch.testing.assert_close(rewards[1], (1 - 3 * 2) * rewards[0])


class Scripted(Throttle):
    """Each evaluation is one episode, with the next return and cost."""

    def __init__(self, script=()):
        super().__init__()
        self.script, self.played = script, 0

    def step(self, action):
        obs, *_ = super().step(action)
        self.played += 1
        reward, cost = self.script[self.played - 1] if self.script else (0, 0)
        return obs, reward, True, False, {"heat": cost}


@pytest.mark.parametrize(
    ("limit", "step", "said"),
    [(2, 15, "That policy keeps every limit"), (0.5, 10, "No policy kept every limit")],
)
def test_the_best_policy_keeps_the_limit_or_comes_nearest(limit, step, said, capsys):
    data = {"eval_episodes": 1, "eval_env_kwargs": {"script": [[9, 5], [1, 1], [2, 2], [8, 3]]}}
    train(small("A2C", constraints={"heat": limit}), Scripted, 20, data, val_check_interval=5)
    assert f"at step {step}. {said}" in capsys.readouterr().err


def test_validate_shows_each_episodes_cost_and_a_new_run_may_change_the_limits():
    env = f"{__file__}:Throttle"
    train(first := small("A2C", constraints={"heat": -1}), env, 20, run_dir="run")
    assert cli("validate", "--ckpt_path=run", f"--data.env={env}", "--output=s.json") == 0
    scores = json.loads(Path("s.json").read_text())
    assert (
        np.mean(scores["sums"]["heat"]) == scores["heat_sum"] == pytest.approx(4 * scores["heat"])
    )
    train(small("A2C"), env, 5, init_from="run", run_dir="free")
    train(small("A2C", constraints={"heat": 1}), env, 5, init_from="free")
    train(second := small("A2C", constraints={"heat": 9}), env, 5, init_from="run/last.ckpt")
    assert second.constraints.state[-1] > first.constraints.state[-1]  # its costs count on


@pytest.mark.parametrize(
    ("name", "limits", "env", "data", "message"),
    [
        ("A2C", {"haet": 1}, Throttle, {}, "has had no 'haet'"),
        ("A2C", ["heat"], Throttle, {}, "expected keys of `info`"),
        ("A2C", {"heat": "low"}, Throttle, {}, "constraints.heat: expected a finite number"),
        ("A2C", {"heat": 1}, Throttle, {"action_repeat": 2}, "costs would be missed"),
        ("A2C", {"heat": 1}, Signal, {}, "cannot be used in a game"),
        ("BC", {"heat": 1}, Throttle, {"dataset": "logs"}, "BC collects nothing"),
    ],
)
def test_a_limit_that_cannot_be_measured_is_refused(name, limits, env, data, message):
    with pytest.raises(InputError, match=message):
        train(small(name, constraints=limits), env, 20, data)


@pytest.mark.parametrize(
    ("name", "discrete"), [("TD3", False), ("SAC", False), ("SAC", True), ("CrossQ", False)]
)
def test_bc_coef_holds_the_actor_at_data_that_the_critics_would_leave(name, discrete):
    env = functools.partial(Throttle, discrete)
    record(lambda obs: 0 if discrete else np.float32([-0.5]), env, 5, output="logs")
    returns = []
    for weight in (0, 30):
        model = small(
            name, bc_coef=weight, gamma=0, learning_rate=0.02, batch_size=32, policy_delay=1
        )
        train(model, env, 150, {"dataset": "logs"})
        returns.append(evaluate(model.policy, env, 1).mean_reward)
    assert returns[0] > 3 and returns[1] == pytest.approx(0 if discrete else 1, abs=0.3)
    with pytest.raises(InputError, match="bc_coef: needs data"):
        train(small(name, bc_coef=1), env, 5)
