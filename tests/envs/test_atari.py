import sys
from types import SimpleNamespace

import ale_py
import gymnasium as gym
import numpy as np
import pytest

from lightning_rl import EnvDataModule, InputError
from lightning_rl.envs import atari
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from tests.parts import Batches
from tests.runs import small, table, train
from tests.toys import Toy


class Game(Toy):
    """Pays 7 and loses a life on every second step. With `fragile`, FIRE ends its second life."""

    action_space = gym.spaces.Discrete(2)
    limit = 99

    def __init__(self, fragile=False, fire=False):
        self.fragile, self.fire = fragile, fire
        self.ale = SimpleNamespace(
            lives=lambda: 0 if self.fragile and self.t == 3 else 3 - self.t // 2
        )

    def get_action_meanings(self):
        return ["NOOP", "FIRE" if self.fire else "UP"]

    def pay(self, action):
        assert not self.is_over(), "stepped a finished game"
        return 7.0 * (self.t % 2)

    def is_over(self):
        return self.ale.lives() == 0


@pytest.mark.parametrize("fire", [False, True])
def test_three_lives_of_7_score_21_and_teach_clipped_rewards(fire, monkeypatch):
    monkeypatch.setattr(atari, "wrap_atari", lambda env, options: atari.Lives(env, True, True))
    monkeypatch.setattr(atari, "emulator_arguments", lambda options: {})
    monkeypatch.setattr(ale_py, "Game", Game, raising=False)
    monkeypatch.setattr(ale_py.env, "Game", Game, raising=False)
    game = gym.envs.registration.EnvSpec("Game-v0", "ale_py.env:Game", kwargs={"fire": fire})
    model, batches = small("A2C", n_steps=6), Batches()
    folder = train(model, game, 12, {"eval_episodes": 1}, callbacks=[batches]).run_dir
    assert {row.split(",")[1] for row in table(folder / "episodes.csv")[1:]} == {"21.0"}
    assert model.scores.rewards == [21]
    rollout = batches.seen[0]
    assert rollout.reward[:, 0].tolist() == ([1] * 6 if fire else [0, 1] * 3)
    assert (rollout.terminated == rollout.reward).all() and rollout.done.sum() == 1 + fire


def test_no_step_is_taken_on_a_game_that_ends_while_a_new_life_starts():
    envs = Environments(EnvConfig.from_settings(lambda: atari.Lives(Game(True, True), True, True)))
    envs.reset(0)
    assert [envs.step(np.zeros(1, int), 0).done[0] for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "PongNoFrameskip-v4", "Pong-v4"])
def test_one_step_is_four_frames(name):
    env = EnvDataModule(name).make_env()
    obs, before = env.reset(seed=0)
    assert (obs.shape, obs.dtype) == ((4, 84, 84), np.uint8)
    assert env.step(0)[4]["episode_frame_number"] - before["episode_frame_number"] == 4


@pytest.mark.parametrize("fire", [False, True])
def test_frames_equal_gymnasiums_but_for_the_press_of_fire(fire):
    theirs = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"))
    ours = Environments(EnvConfig.from_settings("PongNoFrameskip-v4", atari={"fire_reset": fire}))
    frame, _ = theirs.reset(seed=5)
    frames = [theirs.step(1)[0] if fire else frame] * 4
    np.testing.assert_array_equal(ours.reset(5)["obs"][0], frames)
    for action in np.random.default_rng(0).integers(6, size=100):
        frames.append(theirs.step(action)[0])
        np.testing.assert_array_equal(ours.step(np.array([action]), 0).obs["obs"][0], frames[-4:])


def test_without_the_extra_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(InputError, match=r'pip install "\.\[atari\]"'):
        EnvDataModule("ALE/Pong-v5")


def test_the_native_vector_scores_whole_games_and_says_that_it_resumes_with_new_ones(capsys):
    data, batches = {"num_envs": 2, "atari": {"native": True, "screen_size": 36}}, Batches()
    for steps in (1000, 1100):
        model = small("A2C", n_steps=50)
        train(model, "ALE/Breakout-v5", steps, data, callbacks=[batches], run_dir="run")
    assert "cannot save its games" in capsys.readouterr().err
    ends = np.concatenate([rollout.done[:, 0] for rollout in batches.seen]).argmax()
    lives = np.concatenate([rollout.terminated[:, 0] for rollout in batches.seen])[: ends + 1]
    assert lives.sum() == 5 and batches.seen[0].obs["obs"].shape == (51, 2, 4, 36, 36)


def test_an_action_repeat_reports_every_lost_life():
    game = EnvConfig.from_settings(
        lambda: atari.Lives(Game(), False, True), action_repeat=3
    ).build()
    game.reset()
    assert [atari.LIFE_LOST in game.step(0)[4] for _ in range(3)] == [True] * 3


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import libgl_is_missing", "No module named 'libgl_is_missing'"),
        ("raise AttributeError('_ARRAY_API not found')", "AttributeError: _ARRAY_API not found"),
    ],
)
def test_a_broken_extra_is_reported_with_its_cause(source, cause, tmp_path, monkeypatch):
    (tmp_path / "ale_py.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ale_py")
    with pytest.raises(InputError, match=f"ale-py, which is installed but fails .*{cause}"):
        EnvDataModule("ALE/Pong-v5")
