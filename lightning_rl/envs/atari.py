"""The Atari pipeline of Mnih et al. (2015), on ale-py."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from lightning_rl.envs.chain import note_arguments
from lightning_rl.envs.step import LIFE_LOST
from lightning_rl.errors import InputError, require
from lightning_rl.machine import usable_cores
from lightning_rl.validation import Count, Fraction, Whole, record_from

STICKY = "repeat_action_probability"


class AtariOptions(NamedTuple):
    """`data.atari`."""

    noop_max: Whole = 30
    frame_skip: Count = 4
    screen_size: Count = 84
    grayscale: bool = True
    fire_reset: bool = True
    terminal_on_life_loss: bool = True
    clip_reward: bool = True
    repeat_action_probability: Fraction = 0.25  # as ale-py has it, for an id that does not say
    native: bool = False


def looks_like_atari(env_id: str) -> bool:
    """Whether an id that is not registered is one of ale-py's."""
    return bool(re.search(r"^ALE/|NoFrameskip-v\d|Deterministic-v\d", env_id))


def register_games() -> None:
    """Import ale-py, which registers its ids, and keep its banner off the terminal."""
    ale_py = require("ale_py", "Atari", "atari", "ale-py")
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def atari_options(value: Any, game: Mapping[str, Any]) -> dict[str, Any]:
    """Check and complete `data.atari`. `game` holds the arguments that the id stands for."""
    given = {} if value in (None, True) else value
    if isinstance(given, Mapping) and STICKY in game:
        given = {STICKY: game[STICKY], **given}
    return record_from("data.atari", given, AtariOptions)._asdict()


def emulator_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The same emulator for every id of a game: the pipeline alone skips frames."""
    return {
        "frameskip": 1,
        "repeat_action_probability": options["repeat_action_probability"],
        "obs_type": "grayscale" if options["grayscale"] else "rgb",
    }


def wrap_atari(env: gym.Env[Any, Any], options: dict[str, Any]) -> gym.Env[Any, Any]:
    """No-op starts, frame skip with max pooling, resizing, FIRE and life loss."""
    require("cv2", "Atari", "atari", "opencv-python-headless")
    game: Any = env.unwrapped
    fire = options["fire_reset"] and game.get_action_meanings()[1:2] == ["FIRE"]
    if isinstance(env.action_space, gym.spaces.Box) and (fire or options["noop_max"]):
        raise InputError(
            "data.env_kwargs.continuous: the Atari pipeline starts a game by pressing NOOP and "
            "FIRE, which are discrete actions. Set data.atari: {noop_max: 0, fire_reset: false}."
        )
    env = gym.wrappers.AtariPreprocessing(
        env,
        noop_max=options["noop_max"],
        frame_skip=options["frame_skip"],
        screen_size=options["screen_size"],
        grayscale_obs=options["grayscale"],
    )
    return Lives(env, options["fire_reset"], options["terminal_on_life_loss"])


class Lives(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE to start each life, and reports lost lives without ending the game.

    An episode is a whole game, so scores stay raw and no reset follows a lost life.
    """

    def __init__(self, env: gym.Env[Any, Any], fire: bool, report: bool) -> None:
        super().__init__(env)
        note_arguments(self, {"fire_reset": fire, "terminal_on_life_loss": report})
        game: Any = env.unwrapped
        self._game = game
        self._fire = fire and game.get_action_meanings()[1:2] == ["FIRE"]
        self._report = report
        self._lives = 0
        self._unpaid = 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        self._unpaid = 0.0
        if self._fire:
            observation, reward, terminated, truncated, info = self.env.step(1)
            self._unpaid = float(reward)
            if terminated or truncated:
                observation, info = self.env.reset(options=options)
                self._unpaid = 0.0
        self._lives = self._game.ale.lives()
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        total, self._unpaid = float(reward) + self._unpaid, 0.0
        lost = self._game.ale.lives() < self._lives
        if lost and self._fire and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self.env.step(1)
            total += float(reward)
        self._lives = self._game.ale.lives()
        if lost and self._report:
            info = {**info, LIFE_LOST: True}
        return observation, total, terminated, truncated, info


class NativeGames(gym.vector.VectorWrapper):
    """ale-py's threaded vector, giving single frames, raw rewards and whole games.

    Its own `episodic_life` would restart the game, so lost lives are read from `info`.
    """

    def __init__(self, game: dict[str, Any], count: int, options: dict[str, Any]) -> None:
        from ale_py.vector_env import AtariVectorEnv

        vector = AtariVectorEnv(
            game["game"],
            count,
            num_threads=min(count, usable_cores()),
            autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
            full_action_space=game.get("full_action_space", False),
            repeat_action_probability=options["repeat_action_probability"],
            img_height=options["screen_size"],
            img_width=options["screen_size"],
            grayscale=options["grayscale"],
            frameskip=options["frame_skip"],
            noop_max=options["noop_max"],
            use_fire_reset=options["fire_reset"],
            stack_num=1,
            reward_clipping=False,
        )
        super().__init__(vector)
        note_arguments(self, options)
        stacked: Any = vector.single_observation_space
        self.single_observation_space = gym.spaces.Box(0, 255, stacked.shape[1:], np.uint8)
        self.observation_space = batch_space(self.single_observation_space, count)
        self._report = options["terminal_on_life_loss"]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        frames, info = self.env.reset(seed=seed)
        self._lives = info["lives"]
        return frames[:, 0], {}

    def step(self, actions: Any) -> Any:
        frames, reward, terminated, truncated, info = self.env.step(actions)
        kept = {"final_obs": info["final_obs"][:, 0]} if "final_obs" in info else {}
        lost, self._lives = (info["lives"] < self._lives) & ~truncated, info["lives"]
        if self._report and lost.any():
            kept |= {LIFE_LOST: lost, f"_{LIFE_LOST}": lost}
        return frames[:, 0], reward, terminated, truncated, kept
