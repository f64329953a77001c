from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_rl import EvaluationVideo, evaluate, load_policy, play
from lightning_rl.deploy import screens
from tests.runs import assert_identical, cli, small, train
from tests.toys import Counter

SHORT = {"max_episode_steps": 6, "eval_episodes": 1}


@pytest.mark.parametrize(("env", "frames"), [("Pendulum-v1", 12), ("Hopper-v5", 4)])
def test_mp4_shows_two_moving_episodes_in_real_time_without_a_display(env, frames, capsys):
    train(small("SAC"), env, 1, SHORT, run_dir="run")
    assert cli("play", "--ckpt_path", "run", "--episodes", 2, "--output", "out.mp4") == 0
    video = imageio.mimread("out.mp4")
    assert len(video) == frames and (video[0] != video[1]).any()
    assert "Episode 2" in capsys.readouterr().out


def test_a_gif_plays_the_episodes_of_validate():
    train(small("A2C"), "CartPole-v1", 5, run_dir="run")
    scores = play("run", 2, "out.gif")
    assert scores.rewards == evaluate(load_policy("run"), "CartPole-v1", 2).rewards
    with Image.open("out.gif") as gif:
        assert gif.n_frames > 4


def test_a_window_shows_the_frames_and_closes(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    import pygame

    with screens.open_screen(None, 1000) as show:
        assert not show(np.full((20, 30, 3), 7, np.uint8))
        assert pygame.surfarray.array3d(pygame.display.get_surface()).sum() == 7 * 20 * 30 * 3
        pygame.event.post(pygame.event.Event(pygame.QUIT))
        assert show(np.zeros((20, 30, 3), np.uint8))


def test_what_cannot_be_shown_is_explained(capsys):
    train(small("A2C"), Counter, 5, run_dir="run")
    for output, message in (
        ([], "no display"),
        (["--output=a.avi"], ".mp4"),
        (["--output=a.gif"], "render()"),
    ):
        assert cli("play", "--ckpt_path", "run", "--trust_checkpoint", *output) == 2
        assert message in capsys.readouterr().err


def test_the_callback_logs_videos_and_does_not_change_training():
    filmed, plain = small("A2C"), small("A2C")
    train(
        filmed,
        "Pendulum-v1",
        30,
        SHORT,
        callbacks=[EvaluationVideo(20)],
        val_check_interval=10,
        run_dir="run",
    )
    train(plain, "Pendulum-v1", 30, SHORT)
    assert_identical(dict(filmed.state_dict()), dict(plain.state_dict()))
    images = EventAccumulator("run").Reload().Images("eval/video")
    assert [image.step for image in images] == [20, 30]
    assert images[0].encoded_image_string == Path("run/videos/step_20.gif").read_bytes()
