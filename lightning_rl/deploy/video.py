"""Watching a policy."""

import contextlib
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from lightning_rl.algorithms.evaluator import Evaluator, own_random_streams
from lightning_rl.config.merging import Assignment, blamed_on
from lightning_rl.config.sb3_inputs import refuse_sb3_object
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.deploy.screens import check_output, open_screen
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.rendering import render_frame
from lightning_rl.errors import InputError
from lightning_rl.experience.evaluation import Scores, play_episodes, stream_seed
from lightning_rl.experience.games.matches import AbandonedError
from lightning_rl.process_state import left_as_found
from lightning_rl.progress import progress_bar
from lightning_rl.storage.run_folder import local_folder
from lightning_rl.training.command_line import load_for_evaluation
from lightning_rl.training.trainer_base import TrainerBase
from lightning_rl.validation import Count, validated

_MAX_FPS = 34
_MIN_HEIGHT = 256


def play(
    ckpt_path: str | os.PathLike[str],
    episodes: int = 1,
    output: str | os.PathLike[str] | None = None,
    trust_checkpoint: bool = False,
    **data: Any,
) -> Scores:
    """Show a trained policy in a window, or write it as a video, which needs no display.

    Args:
        ckpt_path: A checkpoint, or a run folder for its `best.ckpt`.
        episodes: How many to play. They are the first episodes of `validate`.
        output: A `.mp4` or `.gif` file. Without it a window opens.
        trust_checkpoint: Import the code that the checkpoint names.
        data: `data` settings to change, such as `env`.
    """
    refuse_sb3_object(ckpt_path)
    given = {"ckpt_path": str(ckpt_path), "trust_checkpoint": trust_checkpoint}
    given |= {f"data.{key}": value for key, value in data.items()}
    return play_as_set([Assignment(*item) for item in given.items()], episodes, output)


@left_as_found()
@validated("--")
def play_as_set(assignments: Sequence[Assignment], episodes: Count, output: Any) -> Scores:
    """`play`, from the command line's settings."""
    path = output and local_folder("--output", output)
    check_output(path)
    cli = load_for_evaluation(assignments)
    data = cli.datamodule
    seed = stream_seed("validation", cli.trainer.seed if data.eval_seed is None else data.eval_seed)
    with blamed_on(assignments), progress_bar(episodes, unit=" episodes", leave=False) as bar:
        scores = Scores()
        with _Camera(cli.model, data, path) as camera:
            for episode in range(episodes):
                if (score := camera.film(range(episode, episode + 1), seed, data.eval_cap)) is None:
                    break
                scores += score
                bar.update()
    return scores


class EvaluationVideo(Callback):
    """Films one evaluation episode into the run's `videos/` folder and into TensorBoard.

    It uses an environment of its own, and does not change training.

    Args:
        every_n_steps: Film the first evaluation at or after each multiple of this.
        max_steps: The longest stretch to film.
    """

    @validated()
    def __init__(self, every_n_steps: Count = 100_000, max_steps: Count = 1_000) -> None:
        self.every_n_steps, self.max_steps = every_n_steps, max_steps
        self._filmed_at = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Find out now if the environment cannot render."""
        trainer = TrainerBase.of(trainer)
        assert isinstance(pl_module, Evaluator)
        if trainer.datamodule.eval_env_config.is_instance and not trainer.enable_validation:
            raise InputError("EvaluationVideo: needs an environment of its own. Pass eval_env=.")
        with own_random_streams(0), _Camera(pl_module, trainer.datamodule, None, False):
            pass

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer = TrainerBase.of(trainer)
        assert isinstance(pl_module, Evaluator)
        step, data = trainer.global_step, trainer.datamodule
        due = step // self.every_n_steps > self._filmed_at // self.every_n_steps
        if not trainer.is_global_zero or not (due or step >= trainer.max_steps):
            return
        self._filmed_at = step
        path = trainer.run_dir / "videos" / f"step_{step}.gif"
        seed = stream_seed("evaluation", trainer.seed if data.eval_seed is None else data.eval_seed)
        with own_random_streams(seed), _Camera(pl_module, data, path) as camera:
            camera.film(range(1), seed, self.max_steps)
        with Image.open(path) as gif:
            size = {"width": gif.width, "height": gif.height}
        image = Summary.Image(encoded_image_string=path.read_bytes(), colorspace=3, **size)
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):  # its own add_video would need moviepy
                summary = Summary(value=[Summary.Value(tag="eval/video", image=image)])
                logger.experiment._get_file_writer().add_summary(summary, step)

    def state_dict(self) -> dict[str, Any]:
        return {"filmed_at": self._filmed_at}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._filmed_at = state_dict["filmed_at"]


class _Camera:
    """One rendering environment, and the screen that its frames go to in real time."""

    def __init__(
        self, model: Evaluator, data: EnvDataModule, output: Path | None, shown: bool = True
    ) -> None:
        self._model, self._data, policy = model, data, model.policy
        with contextlib.ExitStack() as stack:
            env_config = data.eval_env_config
            self._envs = Environments(env_config, single_episode=True, render_mode="rgb_array")
            stack.callback(self._envs.close)
            if not isinstance(env := self._envs.first, gym.Env):
                raise InputError("data.env: a video needs a single environment, not a VectorEnv.")
            self._env = env
            self._envs.require_fit(policy.spec)
            self._envs.reset(0)
            render_frame(env)
            rate = (
                60 / env_config.atari["frame_skip"]
                if env_config.atari
                else env.metadata.get("render_fps")
            )
            rate = (rate or 30) / env_config.action_repeat
            self._stride = math.ceil(rate / _MAX_FPS)
            if shown:
                self._screen = stack.enter_context(open_screen(output, rate / self._stride))
            self._stack = stack.pop_all()

    def __enter__(self) -> "_Camera":
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def film(self, episodes: range, seed: int, cap: int | None) -> Scores | None:
        """None if the viewer closed the window."""
        steps = itertools.count()

        def on_step(finished: int) -> bool:
            if next(steps) % self._stride:
                return False
            frame = render_frame(self._env)
            zoom = math.ceil(_MIN_HEIGHT / len(frame))
            return self._screen(frame.repeat(zoom, 0).repeat(zoom, 1))

        model, data = self._model, self._data
        if self._envs.roster is None:
            options = (seed, data.eval_deterministic, cap, on_step)
            return play_episodes(model.policy, self._envs, episodes, *options)
        try:
            scores = model.matches(self._envs, data, episodes, seed, cap, on_step).at_home()
        except AbandonedError:
            return None
        steps = itertools.count()
        on_step(0)  # how a game ended is worth a frame
        return scores
