"""Scoring a policy on whole episodes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils._pytree import tree_map

from lightning_rl.envs import chain
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.matching import in_space, require_fit
from lightning_rl.envs.spaces import MASK, Layout, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.envs.step import Step
from lightning_rl.envs.wrappers import ActionRepeat
from lightning_rl.errors import InputError, RunError, notice
from lightning_rl.experience.rule_policy import Chooser, Rule
from lightning_rl.experience.trajectories import Tape, Trajectory
from lightning_rl.policy.player import Player
from lightning_rl.policy.policy import Policy
from lightning_rl.transfers import beside, download
from lightning_rl.validation import Count, Whole, validated

DEFAULT_MAX_STEPS = 30_000
"""Where an episode without a time limit is cut. A whole Atari game has at most 27,000 steps."""

SIDE_BY_SIDE = 10
"""How many copies of a known simulator play at once."""

_STREAMS = ("training", "exploration", "evaluation", "validation", "opponents")


def stream_seed(stream: str, *entropy: int) -> int:
    """A seed for one purpose. Different purposes, seeds and ranks get unrelated ones."""
    sequence = np.random.SeedSequence(entropy, spawn_key=(_STREAMS.index(stream),))
    return int(sequence.generate_state(1)[0]) // 4


@dataclass
class Scores:
    """The results of an evaluation, one entry for each episode.

    Attributes:
        rewards: Raw returns.
        lengths: Steps.
        successes: The last `info["is_success"]`, of the episodes that gave one.
        cut: How many episodes were stopped at the cap on their length.
        episode_info: For each key of `log_info`, its mean over the steps of each episode that
            gave it.
        episode_sums: Likewise its sum over each episode, in which a step without it counts as 0.
        agents: In a game, each agent's returns. `rewards` are then the means over them.
        margins: Against an opponent: by how much each return was above theirs.
        trajectories: Each episode's steps, if `evaluate` was asked for them.
    """

    rewards: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[float] = field(default_factory=list)
    cut: int = 0
    episode_info: dict[str, list[float]] = field(default_factory=dict)
    episode_sums: dict[str, list[float]] = field(default_factory=dict)
    agents: dict[str, list[float]] = field(default_factory=dict)
    margins: list[float] = field(default_factory=list)
    trajectories: list[Trajectory] = field(default_factory=list)

    @property
    def info(self) -> dict[str, float]:
        """The mean over episodes of each key of `log_info` that was reported."""
        return {key: float(np.mean(values)) for key, values in self.episode_info.items() if values}

    @property
    def mean_reward(self) -> float:
        """The mean return."""
        return float(np.mean(self.rewards))

    @property
    def std_reward(self) -> float:
        """The standard deviation of the returns."""
        return float(np.std(self.rewards))

    def summary(self) -> dict[str, float]:
        """The figures that are logged under `eval/`."""
        figures = {
            "mean_reward": self.mean_reward,
            "std_reward": self.std_reward,
            "min_reward": min(self.rewards),
            "max_reward": max(self.rewards),
            "mean_length": float(np.mean(self.lengths)),
        }
        if self.successes:
            figures["success_rate"] = float(np.mean(self.successes))
        for name, sign in {"win": 1, "draw": 0, "loss": -1}.items() if self.margins else ():
            figures[f"{name}_rate"] = float(np.mean(np.sign(self.margins) == sign))
        figures |= {
            f"{name}/mean_reward": float(np.mean(x)) for name, x in self.agents.items() if x
        }
        sums = {f"{key}_sum": float(np.mean(self.episode_sums[key])) for key in self.info}
        return figures | sums | self.info

    def __add__(self, other: "Scores") -> "Scores":
        def joined(mine: Any, theirs: Any) -> Any:
            if isinstance(mine, dict):
                return {key: mine.get(key, []) + theirs.get(key, []) for key in mine | theirs}
            return mine + theirs

        return Scores(*map(joined, vars(self).values(), vars(other).values()))


def evaluation_tags(log_info: Sequence[str], scenarios: Iterable[str]) -> list[str]:
    """Every tag that an evaluation can log."""
    own = Scores([0.0], [0], [0.0]).summary()
    sums = [f"{key}_sum" for key in log_info]
    for key in {*own, *sums} & set(log_info):
        raise InputError(f"data.log_info: eval/{key} is taken. Give that key another name.")
    prefixes = ["eval", *(f"eval/{name}" for name in scenarios)]
    return [f"{prefix}/{name}" for prefix in prefixes for name in (*own, *log_info, *sums)]


def cut_notice(scores: Scores, setting: str) -> str:
    """What to tell the user when episodes met the cap."""
    cap = max(scores.lengths)
    return (
        f"Evaluation cut {scores.cut} of {len(scores.rewards)} episodes at {cap:,} steps. "
        f"Give the environment a time limit, or raise {setting}."
    )


def play_episodes(
    policy: Policy | Rule,
    envs: Environments,
    episodes: range,
    seed: int,
    deterministic: bool,
    cap: int | None,
    on_step: Callable[[int], bool] | None = None,
    watch: Callable[[Leaves, Any, Step], None] | None = None,
) -> Scores | None:
    """Play episode `i` from the seed `seed + i`, in waves of one episode for each environment.

    So quick episodes cannot crowd out slow ones. `on_step` is given the number of finished
    episodes before each step, and ends the evaluation, with no result, by returning true.
    `watch` is shown the observations, the actions and the result of each step. An episode is cut
    at `cap`, by default its time limit or `DEFAULT_MAX_STEPS`, whichever is the longer.
    """
    with envs.counters_held():
        return _play(policy, envs, episodes, seed, deterministic, cap, on_step, watch)


def _play(
    policy: Policy | Rule,
    envs: Environments,
    episodes: range,
    seed: int,
    deterministic: bool,
    cap: int | None,
    on_step: Callable[[int], bool] | None,
    watch: Callable[[Leaves, Any, Step], None] | None,
) -> Scores | None:
    scores, cap = Scores(), cap or max(DEFAULT_MAX_STEPS, envs.time_limit)
    envs.use_observed_mask(isinstance(policy, Rule) or policy.spec.mask_in_obs)
    for wave in episodes[:: envs.count]:
        rng = None if deterministic else np.random.default_rng(seed + wave)
        size = min(envs.count, episodes.stop - wave)
        playing = np.arange(envs.count) < size
        returns, lengths = np.zeros(envs.count), np.zeros(envs.count, int)
        successes = np.full(envs.count, np.nan)
        totals = {key: np.zeros((2, envs.count)) for key in envs.log_info}  # sums and counts
        obs, choose = envs.reset(seed + wave), _chooser(policy, envs)
        start = beside(np.ones(envs.count, bool), next(iter(obs.values())))
        for length in range(1, cap + 1):
            if on_step is not None and on_step(len(scores.rewards) + size - int(playing.sum())):
                return None
            step = envs.step(action := choose(obs, start, rng), length, screened=True)
            if watch is not None:
                watch(obs, action, step)
            obs, start = step.obs, step.done
            np.add(returns, download(step.reward), returns, where=playing)
            lengths += playing
            for key, total in totals.items():
                values = download(step.info[key])
                counted = playing & ~np.isnan(values)
                total += [np.where(counted, values, 0), counted]
            if step.any_ended:
                done = download(step.done)
                np.copyto(successes, download(step.success), where=playing & done)
                playing &= ~done
                if not playing.any():
                    break
        if not np.isfinite(returns).all():  # a tensor environment's rewards are not screened
            raise RunError(
                f"Environment {np.isfinite(returns).argmin()} returned NaN or infinity in the "
                "reward of an evaluation episode. Fix the environment."
            )
        reported = successes[~np.isnan(successes)].tolist()
        info = means_and_sums(totals, size)
        scores += Scores(
            returns[:size].tolist(), lengths[:size].tolist(), reported, int(playing.sum()), *info
        )
    return scores


def means_and_sums(totals: Mapping[str, np.ndarray], size: int) -> tuple[Any, Any]:
    """`episode_info` and `episode_sums` of `size` episodes, from each key's sums and counts."""
    means = {key: (sums[n > 0] / n[n > 0]).tolist() for key, (sums, n) in totals.items()}
    return means, {key: sums[:size].tolist() for key, (sums, _) in totals.items()}


def _chooser(policy: Policy | Rule, envs: Environments) -> Chooser:
    """For environments that have just been reset, so that their spaces and masks are known."""
    if isinstance(policy, Rule):
        return policy.chooser(envs)
    require_fit(policy.spec, envs.spec(), "env")
    if policy.spec.masked and MASK not in envs.obs:
        raise InputError(
            "env: the policy was trained with action masks, but this environment reports none. "
            "Give it the action_masks() or the wrapper that it had in training."
        )
    player, to_env = Player(policy), policy.actions.to_env

    def choose(obs: Leaves, start: Any, rng: np.random.Generator | None) -> Any:
        action = player.act(obs, start, rng)
        if not policy.spec.inferred_actions:
            return to_env(action)
        fitted = in_space(to_env(download(action)), envs.action_space)
        return tree_map(lambda x: beside(x, start), fitted)

    return choose


def config_for(
    policy: Policy,
    env: Any,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    action_repeat: int | None = None,
) -> EnvConfig:
    """A config that gives `env` the frames, stacking and action repeat that `policy` learned on."""
    bare = EnvConfig.from_settings(env, env_kwargs, wrappers, atari=False)
    settings = policy.spec.preprocessing
    if bare.is_instance:  # it brings its own frames, and perhaps their stacks
        space = getattr(env, "single_observation_space", None) or env.observation_space
        shapes = [
            {leaf.name: leaf.shape for leaf in Layout(one).leaves}
            for one in (space, policy.observation_space)
        ]
        names = ["action_repeat", *["frame_stack", "stack_padding"] * (shapes[0] != shapes[1])]
        settings = {name: settings[name] for name in names if name in settings}
    if action_repeat is not None:
        settings = {**settings, "action_repeat": action_repeat}
    elif bare.is_instance and settings.get("action_repeat", 1) > 1:
        _require_single_steps(env, policy.spec)
    return EnvConfig.from_settings(
        env, env_kwargs, wrappers, **{**settings, "atari": settings.get("atari") or False}
    )


def _require_single_steps(env: Any, trained: EnvSpec) -> None:
    """A wrapper that training lacked may repeat actions already, and they would be twice over."""
    known = {one["name"] for one in trained.wrappers or ()}
    new = [x["name"] for x in chain.describe(env) if x["changes"] == "anything"]
    if (unknown := [name for name in new if name not in known]) and not chain.has_layer(
        env, ActionRepeat
    ):
        times = trained.preprocessing["action_repeat"]
        raise InputError(
            f"env: the policy repeats each action {times} times, which {unknown[0]} may do "
            f"already. If it does, pass action_repeat=1, and if not, action_repeat={times}."
        )


@contextlib.contextmanager
def opened_for(
    policy: Any,
    env: Any,
    episodes: int,
    env_kwargs: Mapping[str, Any] | None,
    wrappers: Sequence[Any] | None,
    action_repeat: int | None,
    log_info: Sequence[str] = (),
) -> Iterator[tuple[Policy | Rule, Environments]]:
    """A user's policy or rule, and the environments in which to play its episodes."""
    if isinstance(policy, Policy):
        config = config_for(policy, env, env_kwargs, wrappers, action_repeat)
    else:
        policy = Rule(policy)
        config = EnvConfig.from_settings(
            env, env_kwargs, wrappers, action_repeat=action_repeat or 1
        )
    count = min(episodes, SIDE_BY_SIDE) if config.is_simulator else 1
    count = episodes if config.needs_count else count
    envs = Environments(config, count, log_info=log_info, single_episode=True)
    with contextlib.closing(envs):
        if envs.roster is not None:
            raise InputError(
                "env: is a game, whose players the `data` settings name. Use `lightning-rl "
                "validate` or `record`, or Trainer.validate."
            )
        yield policy, envs


@validated()
def evaluate(
    policy: Any,
    env: Any,
    episodes: Count = 10,
    *,
    deterministic: bool = True,
    seed: Whole = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    action_repeat: Count | None = None,
    max_steps: Count | None = None,
    log_info: Sequence[str] = (),
    trajectories: bool = False,
) -> Scores:
    """Score a policy. The episodes are not those that chose `best.ckpt`.

    Args:
        policy: From `load_policy`, or a model's `policy`. As a baseline, also a function from one
            observation to one action, or an object with `__call__` or the `predict` of
            Stable-Baselines3, or its class. Each episode has an object of its own.
        env: Any form of `data.env`. The policy's Atari pipeline, pixels, action repeat and frame
            stacking are applied to it. An instance gets only the last two, if it lacks them.
        episodes: How many to play.
        deterministic: Take the best action instead of sampling.
        seed: Chooses the episodes.
        env_kwargs: Arguments of the environment.
        wrappers: As in `data.wrappers`.
        action_repeat: How many times each action is applied. By default as in training.
        max_steps: Where an episode is cut. By default its time limit, or else 30,000.
        log_info: Keys of `info` whose means go into `Scores.info`.
        trajectories: Also keep each episode's `observations`, `actions` and `rewards`.
    """
    first_seed = stream_seed("validation", seed)
    keys = [log_info] if isinstance(log_info, str) else log_info
    with opened_for(policy, env, episodes, env_kwargs, wrappers, action_repeat, keys) as (
        acting,
        envs,
    ):
        scores = Scores()
        for first in range(0, episodes, envs.count):
            wave, tape = range(first, min(first + envs.count, episodes)), Tape(envs)
            options = (first_seed, deterministic, max_steps)
            played = play_episodes(
                acting, envs, wave, *options, watch=tape.add if trajectories else None
            )
            assert played is not None
            if trajectories:
                played.trajectories = [tape.trajectory(*pair) for pair in enumerate(played.lengths)]
            scores += played
    if scores.cut:
        notice(cut_notice(scores, "max_steps"))
    return scores
