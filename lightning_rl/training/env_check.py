"""`check`: what stands between an environment and learning, each with its remedy."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import check_env

from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.data.random_play import RandomPlay, play_at_random
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, Layout, is_image
from lightning_rl.errors import InputError, RunError, first_line
from lightning_rl.process_state import left_as_found
from lightning_rl.text import shown_score
from lightning_rl.training.suggesting import suggestion_for
from lightning_rl.validation import Positive, validated

_STEPS, _REPEATED_STEPS, _ENOUGH_STEPS = 20_000, 100, 200
_SMALL, _LARGE = 1e-2, 1e2
"""Networks start out suited to numbers between these."""

_CHECKED_HERE = re.compile("seed|determinis|random number generator", re.IGNORECASE)


class Finding(NamedTuple):
    """One thing that `check` saw. An `error` would stop or spoil a run, and a `warning` may."""

    kind: Literal["error", "warning", "fact"]
    message: str
    remedy: str = ""

    def __str__(self) -> str:
        label = "" if self.kind == "fact" else f"{self.kind}: "
        return f"{label}{self.message}" + (f"\n  {self.remedy}" if self.remedy else "")


@left_as_found()
@validated()
def check(env: Any, seconds: Positive = 3.0, **data: Any) -> list[Finding]:
    """Play random actions, and report what would keep a policy from learning.

    Args:
        env: Any form of `data.env`, or an `EnvDataModule`.
        seconds: The longest to play.
        data: Other `data` settings, such as `wrappers`.
    """
    module = env if isinstance(env, EnvDataModule) else EnvDataModule(env, **data)
    try:
        with contextlib.closing(Environments(module.env_config)) as envs:
            play = play_at_random(envs, _STEPS, seconds)
            again = play_at_random(envs, min(_REPEATED_STEPS, len(play.rewards)), seconds)
            found = [*_contract(envs), *_episodes(envs, play, again), *_rewards(module, play)]
            if envs.roster is None:
                found += _observations(module, envs, play)
        chosen = suggestion_for(module, None).reason.replace("Chose", "`fit` would choose", 1)
    except (InputError, RunError) as error:
        return [Finding("error", str(error), "Mend that, and check again.")]
    found.append(
        Finding("fact", f"It takes {len(play.rewards) / play.seconds:,.0f} steps a second.")
    )
    found.append(Finding("fact", chosen))
    return sorted(found, key=lambda one: ("error", "warning", "fact").index(one.kind))


def _contract(envs: Environments) -> Iterator[Finding]:
    """What Gymnasium's checker says of an environment of the user's own."""
    env = envs.first
    if not isinstance(env, gym.Env) or envs.roster or envs.env_config.is_simulator:
        return
    if MASK in envs.obs:  # the checker would make illegal moves
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
    except Exception as error:
        if not _CHECKED_HERE.search(text := first_line(error)):
            remedy = "Training may still work, but other libraries and wrappers rely on that."
            yield Finding("warning", f"Gymnasium's checker says: {text}", remedy)


def _episodes(envs: Environments, play: RandomPlay, again: RandomPlay) -> Iterator[Finding]:
    steps = len(play.rewards)
    if not play.repeats(again):
        yield Finding(
            "warning",
            "The same seed and actions gave another episode, so no run will repeat.",
            "In reset(), call super().reset(seed=seed), reset all state, and draw only from "
            "self.np_random.",
        )
    if play.returns:
        mean, length = np.mean(play.returns), play.ends[-1] / len(play.ends)
        yield Finding(
            "fact",
            f"Random actions earn {shown_score(float(mean))} on average, over "
            f"{len(play.returns):,} episodes of {length:,.0f} steps.",
        )
    elif envs.time_limit or steps < _ENOUGH_STEPS:
        yield Finding("fact", f"No episode ended in {steps:,} steps. For more, raise --seconds.")
    else:
        yield Finding(
            "warning",
            f"No episode ended in {steps:,} steps, so there may be no return to learn or score.",
            "Give it a time limit: --data.max_episode_steps 1000",
        )


def _rewards(data: EnvDataModule, play: RandomPlay) -> Iterator[Finding]:
    rewards = np.array(play.rewards)
    if not rewards.any():
        yield Finding(
            "warning",
            f"The reward was 0 in all {len(rewards):,} steps, so nothing shows the way.",
            "Pay for progress too, start some episodes near the goal, or give demonstrations as "
            "--data.dataset.",
        )
        return
    low, high = shown_score(rewards.min()), shown_score(rewards.max())
    yield Finding("fact", f"Rewards lie from {low} to {high}.")
    size = np.abs(rewards[rewards != 0]).mean()
    if data.normalize_reward is False and not _SMALL / 10 <= size <= _LARGE:
        message = f"Rewards are about {size:.2g} in size, far from 1."
        yield Finding("warning", message, "Scale them: --data.normalize_reward bounded")


def _observations(data: EnvDataModule, envs: Environments, play: RandomPlay) -> Iterator[Finding]:
    for leaf in Layout(envs.observation_space).leaves:
        values = np.array([one[leaf.name] for one in play.observations], float)
        values = values.reshape(len(values), -1)
        name = leaf.place if leaf.path else "the observation"
        still = np.ptp(values, axis=0) == 0
        if len(values) >= _ENOUGH_STEPS and (still.all() or (still.any() and len(leaf.shape) == 1)):
            which = "No entry" if still.all() else f"None of the entries {_listed(still)}"
            remedy = "If they should, see that step() updates them. Otherwise they do no harm."
            yield Finding("warning", f"{which} of {name} ever changed.", remedy)
        if is_image(leaf.space) or not isinstance(leaf.space, gym.spaces.Box):
            continue
        size, spread = np.abs(values).mean(0), values.std(0)
        low, high = shown_score(values.min()), shown_score(values.max())
        yield Finding("fact", f"The entries of {name} lie from {low} to {high}.")
        odd = (size > _LARGE) | (~still & (spread < _SMALL / 10))
        if odd.any() and data.normalize_obs is False:
            message = f"The entries {_listed(odd)} of {name} are very large, or vary very little."
            yield Finding("warning", message, "Standardize them: --data.normalize_obs true")


def _listed(marks: np.ndarray) -> str:
    places = np.flatnonzero(marks).tolist()
    return str(places) if len(places) <= 8 else f"{str(places[:8])[:-1]}, ...]"
