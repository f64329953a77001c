"""Recording a policy's episodes as a dataset."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec as Registration

from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.config.plain_values import plain
from lightning_rl.datasets.minari_files import RecordedEpisode, minari_writer
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import describe, rebuild
from lightning_rl.errors import notice
from lightning_rl.experience.evaluation import (
    Scores,
    cut_notice,
    opened_for,
    play_episodes,
    stream_seed,
)
from lightning_rl.experience.rule_policy import Rule
from lightning_rl.experience.trajectories import Tape
from lightning_rl.policy.policy import Policy
from lightning_rl.progress import progress_bar
from lightning_rl.storage.run_folder import local_folder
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
            wave, tape = range(first, min(first + envs.count, episodes)), Tape(envs)
            played = play_episodes(
                policy, envs, wave, first_seed, deterministic, cap, watch=tape.add
            )
            assert played is not None
            append(
                [
                    RecordedEpisode(first_seed + first + i, *tape.leaves(i, n))
                    for i, n in enumerate(played.lengths)
                ]
            )
            scores += played
            bar.update(len(wave))
    return scores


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
