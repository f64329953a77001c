"""The `data` settings: which environment, how many, and how it is evaluated."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import gymnasium as gym
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from lightning.pytorch import LightningDataModule

from lightning_rl.config.arguments import RemembersArguments
from lightning_rl.config.plain_values import plain
from lightning_rl.data.env_access import EnvAccess
from lightning_rl.data.streams import DatasetStream, TransitionStream
from lightning_rl.datasets import DatasetSource, open_dataset
from lightning_rl.datasets.compatibility import (
    require_same_env,
    require_same_spaces,
    spec_of,
    with_column_names,
)
from lightning_rl.datasets.opening import checked_dataset
from lightning_rl.envs.atari import STICKY
from lightning_rl.envs.backends.tensor_vector import TensorVector
from lightning_rl.envs.backends.worker_count import worker_count
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.hidden_keys import hidden_keys
from lightning_rl.envs.matching import arranged_like
from lightning_rl.envs.spaces import STATE, Layout, key_name, nest
from lightning_rl.envs.spec import OPEN_BY_DEFAULT, SCALING, EnvSpec, RewardScaling
from lightning_rl.envs.stacking import padding_frame
from lightning_rl.errors import InputError, notice
from lightning_rl.experience.curriculum import Curriculum
from lightning_rl.experience.evaluation import SIDE_BY_SIDE, evaluation_tags, stream_seed
from lightning_rl.experience.games.collector import GameCollector
from lightning_rl.experience.games.game import Game
from lightning_rl.experience.games.league import League
from lightning_rl.machine import usable_cores
from lightning_rl.validation import Count, Positive, Whole, completed, validated


class Earlier(NamedTuple):
    """The spec of the checkpoint that a run starts from, and the setting that names it."""

    spec: EnvSpec
    setting: str


class EnvDataModule(EnvAccess, RemembersArguments, LightningDataModule):
    """Environments for training and for evaluation.

    Args:
        env: A Gymnasium id, `package.module:Name` or `file.py:Name`. In Python also a callable, an
            `Env` or a `VectorEnv`, which may use tensors. Code may give a PettingZoo game. Offline
            algorithms only evaluate in it, and can do without.
        dataset: Recorded steps: an `.npz` file, the folder or local id of a Minari dataset, or a
            table as `{path, observations, actions, reward, time, episode, terminated,
            action_bounds}`.
        check_dataset_env: Refuse a dataset that was recorded in another registered environment.
        env_kwargs: Arguments of the environment. Each copy of it gets its own copy of them.
        wrappers: Gymnasium wrappers, innermost first: names or `{class_path, init_args}`.
        num_envs: Environments on each rank. A class or function that takes `num_envs` is given it.
        vectorization: `sync` steps them in this process and `async` in workers. `auto` takes
            workers where they are known to be faster.
        num_workers: Processes that share the environments. By default one for each core with
            Gymnasium's simulators and Atari, and otherwise one for each environment.
        max_episode_steps: A time limit, in place of the registered one.
        normalize_obs: Standardize vector observations with running statistics. On by default.
        normalize_images: The same for each pixel, which removes a background that stands still.
        normalize_reward: True divides rewards by the discounted return's standard deviation, and
            clips them at 10. The default, `bounded`, never clips, and keeps returns within 5. On
            Atari, and beside a `model` setting in the reward's units, the default is false.
        clip_obs: The bound on a standardized observation.
        norm_obs_keys: The only keys of a Dict observation that `normalize_obs` applies to.
        frame_stack: Frames in one observation. By default 4 for Atari and pixels, else 1.
        stack_padding: What fills an episode's first stacks: its first frame (`reset`), `zero`, or
            a frame's values, as a list or a list for each dotted key.
        action_repeat: How many times each action is applied.
        pixels: Observe rendered frames: true, or `{size: 84, grayscale: true}`.
        atari: Options of the Atari pipeline, which a game's id turns on. False turns it off.
        critic_only: Keys of a Dict observation that the actor never sees, or needs once deployed.
        actor_only: Keys of a Dict observation that the critic never sees.
        policies: In a game, names with the agents of each, or patterns such as `red_*`. By default
            agents with equal spaces share a policy.
        agent_ids: Tell a policy that several agents share which of them it is.
        central_critic: Show critics the game's `state()`, or else all agents' observations.
        self_play: Train against earlier selves: true, or `{every: 10_000, pool: 20, latest: 0.5}`.
        opponents: Agents that do not learn, each with `random`, a rule or a checkpoint.
        curriculum: Attributes of the training environments, each with a schedule.
        log_info: Keys of `info` whose means are logged under `info/` and `eval/`, with their sums
            over an episode as `eval/KEY_sum`.
        step_timeout: Seconds after which a worker counts as hung. By default 300.
        resume_env: For an environment without `state_dict`: `replay` repeats the episode's actions
            and `reset` starts a new one. By default only known simulators replay.
        eval_env: Another environment for evaluation, in any form of `env`. It gets no `env_kwargs`.
        eval_episodes: Episodes in one evaluation. 0 turns evaluation off.
        eval_env_kwargs: Arguments that differ in evaluation.
        eval_scenarios: Further evaluations, each a name with the arguments that differ in it.
        eval_opponents: Names, each with `random`, a rule or a checkpoint to be scored against.
        eval_seed: Chooses the evaluation episodes. By default the run's seed.
        eval_deterministic: Evaluate the best action instead of a sample.
        eval_max_steps: Where an evaluation episode is cut. By default its time limit, or 30,000.
    """

    @validated("data.")
    def __init__(
        self,
        env: Any = None,
        *,
        dataset: str | Path | dict[str, Any] | None = None,
        check_dataset_env: bool = True,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: list[Any] | None = None,
        num_envs: Count = 1,
        vectorization: Literal["auto", "sync", "async"] = "auto",
        num_workers: Count | None = None,
        max_episode_steps: Count | None = None,
        normalize_obs: bool | None = None,
        normalize_images: bool = False,
        normalize_reward: RewardScaling = None,
        clip_obs: Positive = 10.0,
        norm_obs_keys: list[str] | None = None,
        frame_stack: Count | None = None,
        stack_padding: str | list[Any] | dict[str, Any] = "reset",
        action_repeat: Count = 1,
        pixels: bool | dict[str, Any] = False,
        atari: bool | dict[str, Any] | None = None,
        critic_only: list[str] | None = None,
        actor_only: list[str] | None = None,
        policies: dict[str, Any] | None = None,
        agent_ids: bool = True,
        central_critic: bool = False,
        self_play: bool | dict[str, Any] = False,
        opponents: dict[str, Any] | None = None,
        curriculum: dict[str, Any] | None = None,
        log_info: list[str] | None = None,
        step_timeout: Positive | None = None,
        resume_env: Literal["replay", "reset"] | None = None,
        eval_env: Any = None,
        eval_episodes: Whole = 10,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_scenarios: dict[str, dict[str, Any]] | None = None,
        eval_opponents: dict[str, Any] | None = None,
        eval_seed: Whole | None = None,
        eval_deterministic: bool = True,
        eval_max_steps: Count | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        self._refuse_unknown("data", unknown)
        shared: tuple[Any, ...] = (wrappers, max_episode_steps, action_repeat, frame_stack)
        shared = (*shared, pixels, atari, stack_padding)
        if dataset is None and env is None:
            _absent_environment()
        self.dataset, self._to_open = checked_dataset(dataset)
        self.source: DatasetSource | None = None
        self.has_env = env is not None or eval_env is not None
        self.check_dataset_env = check_dataset_env
        stacking = {"frame_stack": frame_stack, "stack_padding": stack_padding}
        self._stacking = {k: v for k, v in stacking.items() if v not in (None, "reset")}
        env = _absent_environment if env is None else env
        self.env_config = EnvConfig.from_settings(env, env_kwargs, *shared)
        self.game = Game(policies, agent_ids, central_critic, self_play, opponents, eval_opponents)
        self.central_critic, self.further_specs = central_critic, list[EnvSpec]()
        self.normalize_obs, self.normalize_images = normalize_obs, normalize_images
        self.normalize_reward, self.clip_obs = normalize_reward, clip_obs
        self.critic_only, self.actor_only, self.norm_obs_keys, logged = (
            [keys] if isinstance(keys, str) else keys and list(map(key_name, keys))
            for keys in (critic_only, actor_only, norm_obs_keys, log_info)
        )
        self.log_info = logged or []
        self.curriculum = Curriculum(curriculum)
        self.step_timeout = step_timeout
        self.resume_env = resume_env
        self.eval_episodes = eval_episodes
        self.eval_seed = eval_seed
        self.eval_deterministic = eval_deterministic
        self.eval_env_config = self.env_config
        if eval_env is not None:
            self.eval_env_config = EnvConfig.from_settings(eval_env, None, *shared)
        if not isinstance(eval_env_kwargs or {}, dict):
            raise InputError(f"data.eval_env_kwargs: expected a mapping, got {eval_env_kwargs!r}.")
        self.eval_env_config = self.eval_env_config.with_kwargs(eval_env_kwargs or {})
        self._has_eval_kwargs = bool(eval_env_kwargs)
        self.scenarios = _scenarios(self.eval_env_config, eval_scenarios)
        self.eval_tags = evaluation_tags(self.log_info, self.scenarios)
        self.eval_cap = eval_max_steps
        self.num_envs, self.vectorization, self.num_workers = num_envs, vectorization, num_workers
        self._check_workers()
        self.workers = self._worker_count()
        self.envs: Environments | None = None
        self.eval_envs: Environments | None = None
        self.scenario_envs: dict[str, Environments] = {}
        self.stream: TransitionStream | DatasetStream | None = None
        self._is_strict = True
        self._last_assignments: dict[str, dict[str, Any]] = {}

    @property
    def tensors(self) -> TensorVector | None:
        """The open training environments, if they take and return tensors."""
        return None if self.envs is None else self.envs.tensors

    @property
    def league(self) -> League | None:
        """The earlier selves of a run in self-play."""
        collector = getattr(self.stream, "collector", None)
        return collector.league if isinstance(collector, GameCollector) else None

    @property
    def restarts_episodes(self) -> bool:
        """Whether evaluation borrows training's environments, which cannot go back afterwards."""
        borrowed = self.tensors if self.eval_envs is self.envs else None
        return borrowed is not None and not borrowed.can_restore

    def arguments(self) -> dict[str, Any]:
        """The dataset is saved by its whole path, and a game with its chance of a sticky action."""
        found = {**super().arguments(), "dataset": self.dataset, **plain(self.game.written)}
        if game := self.env_config.atari or self.eval_env_config.atari:
            given = found["atari"] if isinstance(found["atari"], dict) else {}
            found["atari"] = {**given, STICKY: game[STICKY]}
        return found

    def unset(self, saved: dict[str, Any]) -> dict[str, Any]:
        found, own, game = super().unset(saved), self._given.get("atari"), saved.get("atari")
        found.pop("atari", None)
        if isinstance(game, dict) and self.env_config.atari:
            stated = {STICKY: game[STICKY], **(own if isinstance(own, dict) else {})}
            found["atari"] = stated if "atari" in self._given else game
        return found

    def open(
        self,
        seed: int,
        rank: int = 0,
        processes: int = 1,
        collects: bool = True,
        earlier: Earlier | None = None,
        costs: Sequence[str] = (),
    ) -> EnvSpec:
        """Open the dataset and the environments: for training too, if the run `collects`."""
        self.close()
        self.workers = self._worker_count(processes)
        if costs:  # saved, so that `validate` shows them too
            self._resolved["log_info"] = self.log_info = [*dict.fromkeys([*self.log_info, *costs])]
            self.eval_tags = evaluation_tags(self.log_info, self.scenarios)
        self.source = None if self._to_open is None else open_dataset(self._to_open, costs)
        resumed = earlier.spec if earlier and earlier.setting == "ckpt_path" else None
        self._is_strict = resumed is None or resumed.is_strict
        spec = self._open_training(seed, rank) if collects else self._open_offline(seed, earlier)
        if (opened := self.envs or self.eval_envs) is not None and opened.roster is not None:
            return self._open_game(opened, earlier)
        self.game.require_unused()
        spec, self.further_specs = self._completed(spec, earlier), []
        if self.eval_envs not in (None, self.envs) and collects:
            self.open_evaluation().require_fit(spec, "data.eval_env_kwargs")
        for name in self.scenarios if self.eval_envs is not None else ():
            self.open_evaluation(name).require_fit(spec, f"data.eval_scenarios.{name}")
        for name in self.curriculum.schedules if collects else ():
            self._require_unshared(name, f"data.curriculum.{name}")
        if self.source is not None:
            if self.check_dataset_env:
                require_same_env(self.source, spec)
            require_same_spaces(self.source, spec)
        spec = with_column_names(spec, self.source, earlier and earlier.spec)
        if not (collects or self.eval_episodes):
            self.close()
        return spec

    def _open_game(self, envs: Environments, earlier: Earlier | None) -> EnvSpec:
        """The first policy's spaces. Those of the others go into `further_specs`."""
        assert envs.roster is not None
        if self.dataset is not None:
            raise InputError(
                "data.dataset: cannot be used in a game. Learn from it without data.env, and give "
                "that run to --init_from, data.opponents or data.eval_opponents."
            )
        roster, state = envs.roster, envs.obs.get(STATE)
        first, *others = self.game.specs(roster, 0 if state is None else state.shape[1])
        self.further_specs = [self._completed(spec, None) for spec in others]
        self.eval_tags = evaluation_tags(self.log_info, self.scenarios) + self.game.tags(roster)
        for name in self.scenarios.keys() & {*self.game.rivals, *roster.names}:
            raise InputError(f"data.eval_scenarios.{name}: the name is taken. Choose another.")
        self.game.require_fit(roster)
        return self._completed(first, earlier)

    def _open_offline(self, seed: int, earlier: Earlier | None) -> EnvSpec:
        if self.source is not None and not self.has_env:
            # What is known of the spaces beats what a file's values suggest.
            knows_more = earlier is not None and not self.source.declares_spaces
            return earlier.spec if earlier and knows_more else spec_of(self.source, self._stacking)
        envs = self.open_evaluation()
        envs.use_observed_mask(True)
        envs.reset(stream_seed("training", seed, 0))
        return envs.spec()

    def _open_training(self, seed: int, rank: int) -> EnvSpec:
        options = (self.workers, self.step_timeout, self.resume_env, self.log_info)
        env_config = replace(
            self.env_config, is_strict=self._is_strict, with_state=self.central_critic
        )
        self.envs = envs = Environments(env_config, self.num_envs, *options)
        if envs.came_as_vector and self.num_envs not in (1, envs.count):
            raise InputError(
                f"data.num_envs: is {self.num_envs}, but the VectorEnv has {envs.count}."
            )
        if envs.came_as_vector and self.resume_env == "replay":
            raise InputError("data.resume_env: replay needs single environments, not a VectorEnv.")
        envs.use_observed_mask(True)
        self.curriculum.begin(envs)
        envs.reset(stream_seed("training", seed, rank))
        same_source = self.eval_env_config.source is self.env_config.source
        if self.eval_episodes and self.tensors and same_source and not self._has_eval_kwargs:
            self.eval_envs = envs  # some simulators allow only one instance in a process
        elif self.eval_episodes and same_source and self.env_config.is_instance:
            if rank == 0:
                notice("Evaluation is off: a lone instance is never copied. Pass eval_env= too.")
        elif self.eval_episodes:
            self.open_evaluation()
        return envs.spec()

    def open_evaluation(self, scenario: str | None = None) -> Environments:
        """The environments for evaluation, or for one of its scenarios."""
        if scenario is None:
            self.eval_envs = self.eval_envs or self._build_for_evaluation(self.eval_env_config)
            return self.eval_envs
        if scenario not in self.scenario_envs:
            try:
                self.scenario_envs[scenario] = self._build_for_evaluation(self.scenarios[scenario])
            except InputError as error:
                raise InputError(f"data.eval_scenarios.{scenario}: {error}") from error
        return self.scenario_envs[scenario]

    @contextlib.contextmanager
    def evaluating(self, seed: int, scenario: str | None = None) -> Iterator[Environments]:
        """The environments for one evaluation, which a tensor environment's training lends.

        Training goes on from `seed`, if its episodes cannot be continued afterwards.
        """
        envs = self.open_evaluation(scenario)
        with contextlib.ExitStack() as stack:
            if envs is self.envs and isinstance(self.stream, TransitionStream):
                stack.enter_context(self.stream.collector.lent(seed))
                stack.enter_context(envs.lent())
            yield envs

    def make_env(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        """One evaluation environment, wrapped and stacked as the policy expects."""
        env, depth = self.eval_env_config.build(render_mode), self.env_config.frame_stack
        if isinstance(env, VectorEnv):
            raise InputError("data.env: is a VectorEnv, so there is no single environment to make.")
        if depth == 1:
            return env
        space = env.observation_space
        padding = padding_frame(self.env_config.stack_padding, batch_space(space, depth))
        stacked = gym.wrappers.FrameStackObservation(env, depth)
        if padding is not None:  # as an argument, it would have to lie inside the space
            parts = (padding[x.name].astype(x.space.dtype)[()] for x in Layout(space).leaves)
            vars(stacked).update(padding_type="_custom", padding_value=nest(space, parts))
        return stacked

    def close(self) -> None:
        """Close every environment that was built here."""
        opened, self._last_assignments = self._opened(), self.assignments()
        self.envs = self.eval_envs = self.stream = None
        self.scenario_envs = {}
        with contextlib.ExitStack() as stack:
            for envs in reversed(opened.values()):
                stack.callback(envs.close)

    def train_dataloader(self) -> TransitionStream | DatasetStream | None:
        return self.stream

    def val_dataloader(self) -> list[int]:
        """One batch, which is the number of episodes to play."""
        return [self.eval_episodes]

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """A rollout stays where it is. Only what an update needs is moved."""
        return batch

    def _build_for_evaluation(self, env_config: EnvConfig) -> Environments:
        env_config = replace(env_config, is_strict=self._is_strict)
        many = SIDE_BY_SIDE if env_config.is_simulator else self.num_envs
        count = 1 if env_config.is_instance else min(self.eval_episodes or 1, many)
        shares = env_config.is_stock or self.num_workers
        workers = (
            0 if env_config.is_instance else self.workers if shares else self.workers and count
        )
        return Environments(
            env_config, count, workers, self.step_timeout, None, self.log_info, single_episode=True
        )

    def _completed(self, spec: EnvSpec, earlier: Earlier | None) -> EnvSpec:
        """With the settings that the environments know nothing of, in a checkpoint's order."""
        keys = {leaf.key: None for leaf in Layout(spec.observation_space).leaves if leaf.key}
        completed("data.norm_obs_keys", dict.fromkeys(self.norm_obs_keys or ()), keys)
        own: dict[str, Any] = {name: getattr(self, name) for name in SCALING}
        for name in OPEN_BY_DEFAULT if earlier else ():
            own[name] = getattr(earlier and earlier.spec, name) if own[name] is None else own[name]
        if earlier is not None and earlier.setting == "ckpt_path":
            kept = ("critic_only", "actor_only", "is_strict")
            own |= {name: getattr(earlier.spec, name) for name in kept}
            if spec.mask_in_obs and not earlier.spec.mask_in_obs:  # it goes on without such masks
                own |= {"masked": False, "mask_in_obs": False}
        else:
            is_simulator = any(envs.tensors for envs in self._opened().values())
            own |= hidden_keys(spec, self.critic_only, self.actor_only, is_simulator)
            own["critic_only"] += [STATE] * (STATE in keys)
        spec = replace(spec, **own)
        return spec if earlier is None else arranged_like(earlier.spec, spec, earlier.setting)

    def _worker_count(self, processes: int = 1) -> int:
        """`processes` are the ranks that share this machine's cores."""
        if self.env_config.is_instance or self.vectorization == "sync":
            return 0
        if self.num_workers:
            return self.num_workers
        asked = self.vectorization == "async" or bool(self.step_timeout)
        cores = max(1, usable_cores() // processes)
        return worker_count(self.env_config, self.num_envs, cores, only_if_faster=not asked)

    def _check_workers(self) -> None:
        needy = "step_timeout" if self.step_timeout else "num_workers" if self.num_workers else None
        if self.env_config.is_instance:
            copies = self.num_envs > 1 and not isinstance(self.env_config.source, VectorEnv)
            if copies or self.vectorization == "async" or needy:
                raise InputError(
                    "data.env: an instance is never copied, so num_envs, workers and step_timeout "
                    "cannot apply. Pass its class, or a function that builds it."
                )
        if needy and self.vectorization == "sync":
            raise InputError(f"data.{needy}: needs workers. Remove data.vectorization: sync.")


def _absent_environment(**_: Any) -> NoReturn:
    """Stands in for `data.env` in a run that has only a dataset."""
    raise InputError("data.env: is required. Give an id such as Pendulum-v1, or file.py:Name.")


def _scenarios(env_config: EnvConfig, setting: Any) -> dict[str, EnvConfig]:
    given = setting or {}
    if not isinstance(given, dict) or not all(isinstance(x or {}, dict) for x in given.values()):
        raise InputError(
            "data.eval_scenarios: expected names with the environment's arguments, such as "
            f"{{heavy: {{mass: 2.0}}}}, got {setting!r}."
        )
    return {str(name): env_config.with_kwargs(kwargs or {}) for name, kwargs in given.items()}
