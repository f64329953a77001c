"""What a saved episode brings back, and what it must not."""

import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from tests.runs import assert_same_run, small, train
from tests.toys import SavingWalker, Walker

PUSH = np.zeros((1, 1), np.float32)


@pytest.mark.parametrize("base", [Walker, SavingWalker])
def test_an_environment_with_a_random_state_resumes_exactly(base, capsys):
    class Older(base):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.np_random = np.random.RandomState(seed)
            return super().reset()

    data = {"resume_env": "replay", "eval_episodes": 1}
    for folder, steps in (("whole", 30), ("parts", 15), ("parts", 30)):
        train(small("A2C"), Older, steps, data, run_dir=folder, val_check_interval=15)
    assert "not exactly" not in capsys.readouterr().err
    assert_same_run("whole", "parts")


@pytest.fixture
def videos(monkeypatch):
    """Stands in for MoviePy, and holds the number of frames in each file that was written."""
    written = {}

    def clip(frames, fps):
        return SimpleNamespace(
            write_videofile=lambda path, logger: written.update(
                {Path(path).relative_to(Path.cwd()).as_posix(): len(frames)}
            )
        )

    for name in ("moviepy", "moviepy.video.io.ImageSequenceClip"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(ImageSequenceClip=clip))
    return written


def filmed(base, folder):
    members = {"render_mode": "rgb_array", "render": lambda self: np.zeros((2, 2, 3), np.uint8)}
    wrapper = {"class_path": "RecordVideo", "init_args": {"video_folder": folder}}
    config = EnvConfig.from_settings(type("Filmed", (base,), members), wrappers=[wrapper])
    envs = Environments(config, resume_env="replay")
    envs.reset(0)
    return envs


@pytest.mark.filterwarnings("ignore:.*Unable to save last video")
@pytest.mark.parametrize("text", [str, str.encode, np.str_])
@pytest.mark.parametrize(
    ("base", "expected"), [(Walker, {"new/rl-video-episode-1.mp4": 12}), (SavingWalker, {})]
)
def test_a_checkpoint_does_not_choose_where_videos_go(base, expected, text, videos):
    old = filmed(base, "old")
    for _ in range(15):
        old.step(PUSH, 0)
    saved = old.state_dict()
    (episode,) = saved["episodes"]
    for part in (episode, episode.get("origin", {})):
        for layer in part.get("wrappers", part.get("layers", []))[:1]:
            layer |= {"name_prefix": text("../other"), "_video_name": text("../other")}
    new = filmed(base, "new")
    videos.clear()
    assert new.restore(saved) is None
    for _ in range(7):
        new.step(PUSH, 0)
    assert videos == expected
    assert (new.first.episode_id, Path(new.first.video_folder).name) == (2, "new")


def test_your_own_wrapper_gets_its_text_back_but_keeps_its_paths():
    class Staged(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.stage, self.log = "easy", Path("log.txt")

    envs = Environments(EnvConfig.from_settings(SavingWalker, wrappers=[Staged]))
    envs.reset(0)
    saved = envs.state_dict()
    saved["episodes"][0]["layers"][0] |= {"stage": "hard", "log": "other.txt"}
    assert envs.restore(saved) is None
    assert (envs.first.stage, envs.first.log) == ("hard", Path("log.txt"))
