"""`fit` chooses a model, learns alike in any units, and says when it does not."""

import functools
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import EnvDataModule, Trainer, evaluate, load_policy, record, suggest
from lightning_rl.config.config_file import read_config
from lightning_rl.training.logs import symptoms
from tests.game_toys import Nim, Signal
from tests.goal_toys import Bits
from tests.runs import GREEDY, OFFLINE, built, cli, small, train
from tests.tensor_toys import Ticks
from tests.toys import Counter, Noise, Shop, Toy

EYE = spaces.Box(0, 255, (8, 8, 1), np.uint8)
FLAT = spaces.Box(-1, 1, (2,))


@pytest.mark.parametrize(
    ("env", "name", "setting"),
    [
        ("Pendulum-v1", "SAC", {"gamma": 0.9875, "target_entropy": -0.5, "train_freq": 32}),
        ("CartPole-v1", "SAC", {"target_entropy": "auto", "learning_starts": 6}),
        ("MountainCar-v0", "DQN", {"gamma": 0.98}),
        (Bits, "SAC", {"hindsight": {"strategy": "future", "goals": 4}}),
        (functools.partial(Noise, EYE, spaces.Discrete(2)), "DQN", {"dueling": True}),
        (functools.partial(Noise, EYE), "DDPG", {"random_shift": 2}),
        (functools.partial(Noise, FLAT, spaces.Box(-1, 1, (8,))), "FlashSAC", {"n_bins": 51}),
        (Shop, "PPO", {}),
        (Ticks, "PPO", {"gamma": 0.98}),
        (Nim, "PPO", {"ent_coef": 0.15}),
        (Signal, "PPO", {"ent_coef": 0.01}),
    ],
)
def test_a_suggested_model_suits_its_environment(env, name, setting):
    model = suggest(data := EnvDataModule(env, eval_episodes=0, normalize_obs=False), 64)
    assert type(model).__name__ == name and setting.items() <= model.arguments().items()
    Trainer(max_steps=64, enable_progress_bar=False).fit(model, data)
    assert model.reward_scaler and not model.policy.spec.normalize_obs
    assert (bool(data.game.self_play), data.central_critic) == (env is Nim, env is Signal)


@pytest.mark.parametrize(("envs", "steps"), [(64, 100), (1, 10**7)])
def test_a_dataset_gets_a_model_that_can_use_it(envs, steps):
    record(lambda obs: [0.0], Toy, 1, output="logs")
    for dataset, name in ((None, "PPO"), ("logs", "SAC")):
        model = suggest(EnvDataModule(Toy, num_envs=envs, dataset=dataset), steps)
        assert type(model).__name__ == name


def test_fit_says_what_it_chose_and_its_config_repeats_the_run(capsys):
    words = ["--data.env", "Pendulum-v1", "--trainer.max_steps", 64, "--data.eval_episodes", 0]
    assert cli("fit", *words, "--model.tau", 0.5, "--run_dir", "one") == 0
    assert "Chose SAC, starting from sac_hopper.yaml, because" in capsys.readouterr().err
    assert read_config(Path("one/config.yaml"))["model"]["init_args"]["tau"] == 0.5
    assert cli("fit", "--config", "one/config.yaml", "--run_dir", "two") == 0
    torch.testing.assert_close(*(load_policy(x).state_dict() for x in ("one", "two")))


class Aim(Toy):
    """Pays for matching the sign that it shows, in units of its own."""

    limit = 4

    def __init__(self, discrete=False, scale=1.0, shift=0.0, pay=1.0):
        super().__init__(discrete)
        self.units = (scale, shift, pay)

    def observe(self):
        self.sign = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.5, 1)
        return np.float32([(self.sign + self.units[1]) * self.units[0]])

    def pay(self, action):
        chosen = 2 * action - 1 if self.action_space.shape == () else action[0]
        return float(chosen * np.sign(self.sign)) * self.units[2]


UNITS = ((1, 0, 1), (1e-5, 3, 1e-5), (1e5, 3, 1e5))


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN", "PQN", "PPO", "A2C", "BC", "ReBRAC"])
def test_by_default_units_do_not_matter(name):
    replay = {"batch_size": 32, "learning_starts": 100}
    settings, steps = {
        "DQN": ({**replay, "train_freq": 1}, 400),
        "PQN": ({}, 1024),
        "PPO": ({"n_steps": 32, "batch_size": 32}, 1024),
        "A2C": ({}, 1024),
        "BC": ({}, 60),
        "ReBRAC": ({"batch_size": 32}, 150),
    }.get(name, (replay, 400))
    for place, units in enumerate(UNITS):
        model = small(name, gamma=0.5, learning_rate=0.01, net_arch=[16], **settings)
        env, data = functools.partial(Aim, name in GREEDY, *units), {"num_envs": 2}
        if name in OFFLINE:
            rng, zero = np.random.default_rng(0), units[0] * units[1]
            rule = {"BC": lambda x, zero=zero: np.sign(x - zero)}.get(name)
            rule = rule or (lambda x, rng=rng: rng.uniform(-1, 1, 1))
            record(rule, env, 40, output=(data := {"dataset": f"logs{place}"})["dataset"])
        train(model, env, steps, data)
        assert evaluate(model.policy, env, 10).mean_reward / units[2] > 3  # of 4


@pytest.mark.parametrize(
    ("name", "settings", "scaling"),
    [
        ("SAC", {}, "bounded"),
        ("SAC", {"ent_coef": 0.2}, False),
        ("PPO", {"ent_coef": 0.2}, "bounded"),
        ("PPO", {"clip_range_vf": 0.2}, False),
        ("A2C", {"ent_coef": 0.2}, False),
    ],
)
def test_a_setting_in_the_rewards_units_keeps_its_meaning(name, settings, scaling):
    assert built(small(name, **settings), Aim).policy.spec.normalize_reward == scaling


class Jackpot(Toy):
    limit = 400

    def pay(self, action):
        return float(self.t == self.limit - 1)


def test_by_default_a_rare_reward_is_not_clipped():
    train(model := small("PPO", n_steps=400, batch_size=400), Jackpot, 400)
    half, whole = model.scale_rewards(torch.tensor([0.5, 1.0]))
    assert whole == 2 * half == pytest.approx(5)


class Endless(Counter):
    limit = np.inf


class Corridor(Toy):
    """Pays only far from its start, where a random walk does not get."""

    limit, action_space = 16, spaces.Box(-1, 1, (1,))

    def reset(self, **options):
        self.x = 0.0
        return super().reset(**options)

    def pay(self, action):
        self.x += action[0]
        return float(abs(self.x) > 13.5)


class Middle(Aim):
    """The best action is 0, and observations are huge."""

    def __init__(self):
        super().__init__(scale=1e4, shift=3)

    def pay(self, action):
        return -float(action[0] ** 2)


Huge = functools.partial(Aim, True, 1e4, 3)
Faint = functools.partial(Aim, True, 1e-6, 3)
_ROLLOUTS = "--model.n_steps 64 --model.batch_size 64 --model.n_epochs 4 --data.num_envs 4"
_REPLAY = "--model.learning_starts 500 --model.batch_size 32 --model.train_freq 8 --model.gamma 0.5"
WRONG = {
    "no episode has ended": ("Endless", "--model PPO --model.n_steps 500 --model.n_epochs 1"),
    "no reward shows the way": ("Corridor", f"--model PPO {_ROLLOUTS}"),
    "stays at a bound": ("Middle", f"--model TD3 {_REPLAY} --model.learning_rate 0.003"),
    "entropy has collapsed": (
        "Huge",
        f"--model PPO {_ROLLOUTS} --model.activation ReLU --model.learning_rate 0.01",
    ),
    "values diverge": (
        "Huge",
        f"--model DQN {_REPLAY} --model.learning_rate 0.5 --model.exploration 0.2",
    ),
    "no better than a random": ("Faint", f"--model PPO {_ROLLOUTS} --model.learning_rate 0.01"),
}


@pytest.mark.parametrize("cause", WRONG)
def test_fit_says_once_what_has_gone_wrong_and_its_advice_mends_that(cause, capsys, monkeypatch):
    monkeypatch.setattr(symptoms, "_LONG_EPISODE", 1500)
    monkeypatch.setattr(symptoms, "_LONG_RUN", 1500)
    env, settings = WRONG[cause]
    words = ["fit", "--data.env", f"{__file__}:{env}", "--model.net_arch", [16], *settings.split()]
    words += [
        "--trainer.max_steps",
        3000,
        "--trainer.log_every_n_steps",
        250,
        "--data.eval_episodes",
        0,
        *("--data.normalize_obs=false", "--data.normalize_reward=false"),
    ]
    assert cli(*words) == 0
    (advice,) = re.findall(f"Warning: .*{cause}.*[Tt]ry (--.*)", capsys.readouterr().err)
    assert cli(*words, *shlex.split(advice)) == 0
    assert "Warning" not in capsys.readouterr().err
