"""`fit` chooses a model, learns alike in any units, and says when it does not."""

import functools
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import EnvDataModule, Trainer, evaluate, load_policy, suggest
from lightning_rl.config.config_file import read_config
from lightning_rl.training.logs import symptoms
from tests.game_toys import Nim, Signal
from tests.goal_toys import Bits
from tests.runs import GREEDY, cli, small, train
from tests.tensor_toys import Ticks
from tests.toys import Counter, Noise, Shop, Toy

EYE = spaces.Box(0, 255, (8, 8, 1), np.uint8)


@pytest.mark.parametrize(
    ("env", "name", "setting"),
    [
        ("Pendulum-v1", "SAC", {"gamma": 0.9875, "target_entropy": -0.5, "train_freq": 32}),
        ("CartPole-v1", "SAC", {"target_entropy": "auto", "learning_starts": 6}),
        (Bits, "SAC", {"hindsight": {"strategy": "future", "goals": 4}}),
        (functools.partial(Noise, EYE, spaces.Discrete(2)), "DQN", {"dueling": True}),
        (functools.partial(Noise, EYE), "DDPG", {"random_shift": 2}),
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
    assert (data.normalize_reward, data.normalize_obs) == (True, False)
    assert (bool(data.game.self_play), data.central_critic) == (env is Nim, env is Signal)


def test_fit_says_what_it_chose_and_its_config_repeats_the_run(capsys):
    words = ["--data.env", "Pendulum-v1", "--trainer.max_steps", 64, "--data.eval_episodes", 0]
    assert cli("fit", *words, "--model.tau", 0.5, "--run_dir", "one") == 0
    assert "Chose SAC, with the settings of sac_hopper.yaml, because" in capsys.readouterr().err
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


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN", "PPO"])
def test_with_both_normalizers_units_do_not_matter(name):
    settings = (
        {"n_steps": 32, "batch_size": 32}
        if name == "PPO"
        else {"batch_size": 32, "learning_starts": 100}
    )
    settings |= {"DQN": {"train_freq": 1}}.get(name, {})
    for units in ((1, 0, 1), (1e-5, 3, 1e-5), (1e5, 3, 1e5)):
        model = small(name, gamma=0.5, learning_rate=0.01, net_arch=[16], **settings)
        env = functools.partial(Aim, name in GREEDY, *units)
        train(
            model,
            env,
            1024 if name == "PPO" else 400,
            {"normalize_obs": True, "normalize_reward": True, "num_envs": 2},
        )
        assert evaluate(model.policy, env, 10).mean_reward / units[2] > 3  # of 4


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
    ]
    assert cli(*words) == 0
    (advice,) = re.findall(f"Warning: .*{cause}.*[Tt]ry (--.*)", capsys.readouterr().err)
    assert cli(*words, *shlex.split(advice)) == 0
    assert "Warning" not in capsys.readouterr().err
