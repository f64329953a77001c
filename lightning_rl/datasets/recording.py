"""Recording a policy's episodes as a dataset."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.config.plain_values import plain
from lightning_rl.datasets.minari_files import RecordedEpisode, minari_writer
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, Layout, Leaves, describe, rebuild
from lightning_rl.envs.step import Step
from lightning_rl.errors import notice
from lightning_rl.experience.evaluation import (
    Scores,
    cut_notice,
    opened_for,
    play_episodes,
    stream_seed,
)
from lightning_rl.experience.rule_policy import Rule
from lightning_rl.policy.policy import Policy
from lightning_rl.progress import progress_bar
from lightning_rl.storage.run_folder import local_folder
from lightning_rl.transfers import download
from lightning_rl.validation import Count, Whole, validated


@validated()
def record(
    policy: Any,
    env: Any,
    episodes: Count = 10,
    *,
    output: str | os.PathLike[str],
    deterministic: bool = True,
    seed: Whole = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    action_repeat: Count | None = None,
    max_steps: Count | None = None,
) -> Scores:
    """Write the episodes that `evaluate` plays as a Minari dataset, and return their scores.

    `output` is a new folder. The other arguments are those of `evaluate`.
    """
    folder = local_folder("output", output)
    with opened_for(policy, env, episodes, env_kwargs, wrappers, action_repeat) as (acting, envs):
        scores = record_episodes(acting, envs, episodes, seed, deterministic, max_steps, folder)
    if scores.cut:
        notice(cut_notice(scores, "max_steps"))
    return scores


def record_episodes(
    policy: Policy | Rule,
    envs: Environments,
    episodes: int,
    seed: int,
    deterministic: bool,
    cap: int | None,
    folder: Path,
) -> Scores:
    """`record`, in open environments. Each frame is written once, and stacked when it is read."""
    env_config, first_seed, scores = envs.env_config, stream_seed("validation", seed), Scores()
    envs.reset(first_seed)  # only then are the spaces known
    # With plain keys in place of any enum.
    spaces = (
        rebuild(describe(envs.vector.observation_space)),
        rebuild(describe(envs.action_space)),
    )
    with (
        minari_writer(folder, spaces, _registration(env_config), envs.spec()) as append,
        progress_bar(episodes, unit=" episodes", leave=False) as bar,
    ):
        for first in range(0, episodes, envs.count):
            wave, tape = range(first, min(first + envs.count, episodes)), _Tape(envs)
            played = play_episodes(
                policy, envs, wave, first_seed, deterministic, cap, watch=tape.add
            )
            assert played is not None
            append(
                [tape.episode(i, first_seed + first + i, n) for i, n in enumerate(played.lengths)]
            )
            scores += played
            bar.update(len(wave))
    return scores


class _Tape:
    """The steps of one episode in each environment."""

    def __init__(self, envs: Environments) -> None:
        self._stacked = envs.env_config.frame_stack > 1
        self._parts = Layout(envs.action_space).leaves
        self._obs: list[Leaves] = []
        self._actions: list[Leaves] = []
        self._rewards: list[np.ndarray] = []
        self._terminated: list[np.ndarray] = []

    def add(self, obs: Leaves, action: Any, step: Step) -> None:
        if not self._obs:
            self._obs.append(self._frames(obs))
        following = self._frames(step.obs)
        if step.any_ended:
            done = download(step.done)
            for name, x in self._frames(step.final_obs).items():
                following[name][done] = x[done]
        self._obs.append(following)
        self._actions.append({p.name: download(p.find(action)).copy() for p in self._parts})
        self._rewards.append(download(step.reward).astype(np.float64))
        self._terminated.append(download(step.terminated).copy())

    def episode(self, env: int, seed: int, length: int) -> RecordedEpisode:
        obs, action = (
            {name: np.stack([row[name][env] for row in rows]) for name in rows[0]}
            for rows in (self._obs[: length + 1], self._actions[:length])
        )
        reward = np.array([row[env] for row in self._rewards[:length]])
        return RecordedEpisode(seed, obs, action, reward, bool(self._terminated[length - 1][env]))

    def _frames(self, obs: Leaves) -> Leaves:
        return {
            name: download(x[:, -1] if self._stacked and name != MASK else x).copy()
            for name, x in obs.items()
        }


def _registration(env_config: EnvConfig) -> Registration | None:
    """What lets Minari build the environment again, where Gymnasium alone can."""
    source = env_config.source
    is_bare = (
        not (env_config.wrappers or env_config.pixels or env_config.atari)
        and env_config.action_repeat == 1
    )
    if not (is_bare and isinstance(source, Registration) and isinstance(source.entry_point, str)):
        return None
    kwargs = plain({**source.kwargs, **env_config.kwargs})
    limit = env_config.max_episode_steps or source.max_episode_steps
    is_named = not PLACEHOLDER.search(str(kwargs))
    return replace(source, kwargs=kwargs, max_episode_steps=limit) if is_named else None
