"""Choosing a model for an environment. Each rule leads to a preset whose scores are measured."""

import contextlib
from typing import NamedTuple

import torch
from gymnasium import spaces

import lightning_rl
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.config import merging, presets
from lightning_rl.config.plain_values import Settings
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.data.random_play import play_at_random
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import Layout, is_image
from lightning_rl.errors import InputError, notice
from lightning_rl.policy.actions import is_bounded
from lightning_rl.replay.goal_rules import ACHIEVED, DESIRED
from lightning_rl.validation import Count, validated

_MANY_ENVS, _MANY_STEPS, _MANY_JOINTS, _MINIBATCHES, _ATARI_SIZE = 64, 5_000_000, 8, 4, 84
_STEPS_FOR_EACH_PAIR, _FEWEST_STEPS, _MOST_STEPS, _NOISY_STEPS = 40_000, 120_000, 600_000, 30_000
_PROBE_STEPS, _PROBE_SECONDS = 2_000, 10
_FROM_PRESET = ("normalize_images", "central_critic", "self_play")


class Suggestion(NamedTuple):
    """The `model`, `data` and `trainer` settings to lay under the user's own, and why."""

    settings: Settings
    reason: str


@validated()
def suggest(datamodule: EnvDataModule, max_steps: Count | None = None) -> Algorithm:
    """The model that `fit` chooses without `--model`, for a run of `max_steps`.

    It also turns on what the model needs in `datamodule`, such as self-play, unless that is set.
    """
    settings, reason = suggestion_for(datamodule, max_steps)
    notice(reason)
    datamodule.default_to(settings["data"])
    model: Algorithm = getattr(lightning_rl, settings["model"]["class_path"])(
        **settings["model"]["init_args"]
    )
    return model


def suggestion_for(data: EnvDataModule, max_steps: int | None) -> Suggestion:
    """It resets an environment. A game, or a task with Discrete actions, is played at random."""
    if not data.has_env:
        raise InputError("model: is required. From a dataset alone, give --model BC or ReBRAC.")
    with contextlib.closing(
        Environments(data.env_config, data.num_envs if data.env_config.needs_count else 1)
    ) as envs:
        envs.reset(0)
        count = envs.count if envs.count > 1 else data.num_envs
        name, why = _rule(envs, count, max_steps or 0, data.dataset is not None)
        limit, observed, actions = envs.time_limit, envs.observation_space, envs.action_space
    preset = merging.merge(merging.from_file(presets.FOLDER / f"{name}.yaml"))
    model, steps = preset["model"]["init_args"], max_steps or preset["trainer"]["max_steps"]
    if name.startswith("sac"):
        del model["ent_coef"]  # stated, it would keep rewards in their own units
    size = spaces.flatdim(actions) if isinstance(actions, spaces.Box) else 0
    if name in ("sac_hopper", "dqn_mountaincar"):
        needed = _STEPS_FOR_EACH_PAIR * spaces.flatdim(observed) * max(size, 1)
        steps = max_steps or min(_MOST_STEPS, max(needed, _FEWEST_STEPS))
    if name == "sac_hopper":
        _fit_sac(model, size, limit or 1000, steps)
    _resize(model, preset["data"].get("num_envs", 1), count, steps)
    leaves = Layout(observed).spaces.values()
    if any(is_image(x) and sorted(x.shape)[-2] < _ATARI_SIZE for x in leaves):
        model.pop("convolutions", None)
    own = {key: preset["data"][key] for key in preset["data"].keys() & _FROM_PRESET}
    trainer = {"max_steps": steps, "val_check_interval": max(1, steps // 20)}
    reason = f"Chose {preset['model']['class_path']}, starting from {name}.yaml, because {why}."
    return Suggestion({"model": preset["model"], "data": own, "trainer": trainer}, reason)


def _rule(envs: Environments, count: int, steps: int, has_dataset: bool) -> tuple[str, str]:
    """A preset's name, and the reason. A dataset needs a replay beside it."""
    if envs.roster is not None:
        play = play_at_random(envs, 500, float("inf"))
        if envs.roster.agents and play.returns and any(play.rewards) and not any(play.returns):
            return "ppo_tictactoe", "the agents' returns cancel, which calls for self-play"
        return "ppo_spread", "several agents learn at once, which a central critic steadies"
    actions, leaves = envs.action_space, Layout(envs.observation_space).spaces
    is_choice = isinstance(actions, spaces.Discrete)
    if (envs.tensors is not None or count >= _MANY_ENVS) and not has_dataset:
        return "ppo_quadrotor", "with so many environments, steps are cheaper than updates"
    if not (is_choice or (isinstance(actions, spaces.Box) and is_bounded(actions))):
        return "ppo_hopper", "only on-policy algorithms take such actions"
    if any(map(is_image, leaves.values())):
        return "dqn_pong" if is_choice else "ddpg_pendulum_pixels", "it learns from few images"
    if {ACHIEVED, DESIRED} <= leaves.keys():
        return "sac_arm", "the observation has goals, so it can learn in hindsight"
    if steps >= _MANY_STEPS and not has_dataset:
        return "ppo_hopper", "so many steps would take hours with a replay"
    if is_choice and _is_unguided(envs):
        return "dqn_mountaincar", "all random episodes earn the same, so it has to seek out the new"
    if not is_choice and spaces.flatdim(actions) >= _MANY_JOINTS:
        if torch.cuda.is_available():
            return "flashsac_gpu", "many joints need large networks, and there is a GPU for them"
        return "flashsac_ant", "many joints need large networks, as far as a CPU allows"
    return "sac_hopper", "it learns the most from each step of a task on vectors"


def _is_unguided(envs: Environments) -> bool:
    returns = play_at_random(envs, _PROBE_STEPS, _PROBE_SECONDS).returns
    return len(returns) > 2 and len(set(returns)) == 1


def _fit_sac(model: Settings, size: int, limit: int, steps: int) -> None:
    """For `size` continuous actions, or 0 for a choice, in episodes of `limit` steps."""
    model["target_entropy"] = -size / 2 if size else "auto"
    # It looks no further ahead than an episode lasts.
    start, end = (min(model["gamma"][x], 1 - 2.5 / max(limit, 25)) for x in ("start", "end"))
    model["gamma"] = model["gamma"] | {"start": start, "end": end} if end > start else end
    if size:  # at first, noise that lasts, for rewards that only a sustained push reaches
        sigma = {"start": 0.3, "end": 0, "steps": min(_NOISY_STEPS, max(1, steps // 4))}
        model["action_noise"] = {"kind": "ou", "theta": 0.05, "sigma": sigma}


def _resize(model: Settings, planned: int, count: int, steps: int) -> None:
    """Keep the preset's updates for each step, with `count` environments for its `planned` ones."""
    if "n_steps" in model:
        rollout = min(model["n_steps"] * planned, max(steps // 20, count))
        model["n_steps"] = max(rollout // count, min(model["n_steps"], 8))
        model["batch_size"] = min(
            model["batch_size"], max(2, model["n_steps"] * count // _MINIBATCHES)
        )
        return
    between, updates = model.get("train_freq", 1) * planned, model.get("gradient_steps", 1)
    model["train_freq"] = max(1, between // count)
    model["gradient_steps"] = max(1, round(updates * model["train_freq"] * count / between))
    model["learning_starts"] = min(model.get("learning_starts", 1000), steps // 10)
