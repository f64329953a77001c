"""The environments of a run, behind one interface, whatever form they were given in."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from lightning_rl.envs import chain
from lightning_rl.envs.attributes import Attribute, Request, UnknownAttributeError
from lightning_rl.envs.backends.api_check import check_action_space
from lightning_rl.envs.backends.array_vector import ReturnsTensors, UserVector
from lightning_rl.envs.backends.env_group import InProcess
from lightning_rl.envs.backends.restoring import is_plain
from lightning_rl.envs.backends.returned_values import MisfitError, is_tensor, numbers
from lightning_rl.envs.backends.shared_vector import Lending
from lightning_rl.envs.backends.simulators import simulator_in
from lightning_rl.envs.backends.single_env import SingleEnv
from lightning_rl.envs.backends.step_buffers import StepBuffers
from lightning_rl.envs.backends.step_checks import NoLegalActionError, NotFiniteError, Screen
from lightning_rl.envs.backends.workers import Workers
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.games.game_env import GameEnv
from lightning_rl.envs.masks import ObservedMask
from lightning_rl.envs.matching import require_fit
from lightning_rl.envs.spaces import MASK, Layout, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.envs.stacking import first_stacks, stack_step
from lightning_rl.envs.step import FINAL_LOST, SpacesChanged, Step, Vector
from lightning_rl.errors import InputError, RunError, exit_refused
from lightning_rl.limits import Need, require_memory

if TYPE_CHECKING:
    from lightning_rl.envs.backends.tensor_vector import TensorVector

# The least that one more environment takes: in Python alone, with a simulator, and in a worker.
_ENV_BYTES, _SIMULATOR_BYTES, _WORKER_BYTES = 2_000, 500_000, 20_000_000


class Environments:
    """Builds the right `Vector` for a config, checks its steps and stacks their frames.

    Args:
        env_config: Builds one environment, or the user's own vector.
        count: How many environments to build. A user's vector has its own number.
        workers: How many worker processes share them. With 0 they run in this one.
        timeout: As in `data.step_timeout`.
        resume_env: As in `data.resume_env`.
        log_info: The keys of `info` to keep.
        single_episode: For evaluation: an environment rests after an episode, until `reset`.
        render_mode: That of the first environment.

    Attributes:
        first: The first environment that was built, or the user's vector.
        roster: Its seats, if it is a game.
        workers: How many processes were started.
        obs: What the next actions are chosen from.
        tensors: The adapter of a tensor environment, from its first reset on. Otherwise None.
        assigned: The latest value of each attribute that was set, if a checkpoint can hold it.
    """

    def __init__(
        self,
        env_config: EnvConfig,
        count: int = 1,
        workers: int = 0,
        timeout: float | None = None,
        resume_env: str | None = None,
        log_info: Sequence[str] = (),
        single_episode: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self.env_config, self._evaluating = env_config, single_episode
        self.log_info, self._resume_env = log_info, resume_env
        self.tensors: TensorVector | None = None
        self._asked_for = (count, workers, timeout, render_mode)
        self._wants_observed_mask = self._mask_in_obs = self._stepped = False
        self.obs: Leaves = {}
        self.assigned: dict[str, Any] = {}
        self.assigned_when_lent: dict[str, Any] = {}
        self._build()

    def _build(self) -> None:
        count, workers, timeout, render_mode = self._asked_for
        env_config, log_info = self.env_config, self.log_info
        resume_env, single_episode = self._resume_env, self._evaluating
        native = env_config.is_native and not single_episode
        # A trained policy gets its true score, whatever it cannot see.
        watched = env_config.is_strict and not single_episode
        if native:
            _require_room(env_config, count)
        self.first = first = (
            env_config.build_native(count) if native else env_config.build(render_mode, count)
        )
        self.roster = first.roster if isinstance(first, GameEnv) else None
        self.came_as_vector = isinstance(first, VectorEnv)
        self.workers = 0 if self.came_as_vector else min(workers, count)
        self.vector: Vector
        if isinstance(first, VectorEnv):
            self.vector = UserVector(first, log_info, resume_env, watched)
            check_action_space(self.vector.action_space)
            _require_room(env_config, self.vector.count, self.vector.observation_space)
        else:
            spaces = (first.observation_space, first.action_space)
            options = (resume_env, single_episode, watched)
            _require_room(env_config, count, first.observation_space, self.workers)
            check_action_space(first.action_space)
            if workers:
                first.close()
                self.vector = Workers(
                    env_config, spaces, count, self.workers, log_info, options, timeout
                )
            else:
                buffers = StepBuffers(*spaces, count, log_info)
                built = [first, *(env_config.build() for _ in range(1, count))]
                envs = [SingleEnv(env, index, buffers, *options) for index, env in enumerate(built)]
                self.vector = InProcess(buffers, envs)
        self.count, self.action_space = self.vector.count, self.vector.action_space
        frame, self._depth = self.vector.observation_space, env_config.frame_stack
        self.observation_space = batch_space(frame, self._depth) if self._depth > 1 else frame
        self._screen = Screen(frame, self.action_space)
        self._observed_mask = ObservedMask(self.observation_space, self.action_space, self._depth)
        self._lending = Lending(self.vector)
        self._simulator, self._padding = simulator_in(first), self.spec().padding

    def spec(self, **normalizations: Any) -> EnvSpec:
        """The spaces. Whether there are masks is known after the first reset."""
        return EnvSpec(
            self.observation_space,
            self.action_space,
            MASK in self.obs,
            preprocessing=self.env_config.preprocessing(),
            mask_in_obs=self._mask_in_obs,
            env_id=chain.registered_id(self.first),
            wrappers=chain.describe(self.first),
            **normalizations,
        )

    def require_fit(self, trained: EnvSpec, setting: str = "data.env") -> None:
        """Refuse a policy that cannot act here. Some spaces are known only after a reset."""
        if self.roster is not None:  # each policy is checked as it takes its seats
            return None
        try:
            return require_fit(trained, self.spec(), setting)
        except InputError:
            if self.obs or self.env_config.is_stock:
                raise
        self.reset(0)
        return require_fit(trained, self.spec(), setting)

    @property
    def time_limit(self) -> int:
        """The length at which its wrappers end an episode, or 0 if none is known."""
        return min((one._max_episode_steps for one in chain.time_limits(self.first)), default=0)

    def counters_held(self) -> contextlib.AbstractContextManager[None]:
        """For an evaluation, which must not advance a simulator's own curricula."""
        return self._simulator.counters_held() if self._simulator else contextlib.nullcontext()

    def assignments(self) -> dict[str, Any]:
        """The attributes that a resumed run must set again."""
        return self.assigned | (self._simulator.counters() if self._simulator else {})

    def use_observed_mask(self, wanted: bool) -> None:
        """Whether to obey an observation's own `action_mask`, where no other mask is reported."""
        self._wants_observed_mask = wanted
        may_observe = wanted and bool(self._observed_mask.names)
        if self._mask_in_obs:
            del self.obs[MASK]
        self._mask_in_obs = may_observe and bool(self.obs) and MASK not in self.obs
        if self._mask_in_obs:
            self.obs[MASK] = self._observed_mask.read(self.obs)

    def reset(self, seed: int, at: int = 0) -> Leaves:
        """Start every environment anew, with seeds that count up from `seed`."""
        try:
            frames = self._first_frames(seed)
            self._screen.check_obs({name: numbers(x, name) for name, x in frames.items()})
        except (MisfitError, NoLegalActionError) as error:
            raise self._explained(error, at) from None
        except SystemExit as error:
            raise exit_refused(error) from error
        self.obs = first_stacks(frames, self._depth, self._padding) if self._depth > 1 else frames
        self._mask_in_obs = False
        self.use_observed_mask(self._wants_observed_mask)
        return self.obs

    def step(self, actions: Any, at: int, screened: bool = False) -> Step:
        """Step every environment. `at` is the step count that errors give.

        The values in tensors are checked later, when the host reads them anyway. With `screened`,
        the observations are checked at once.
        """
        try:
            step = self.vector.step(actions)
            if self.tensors is None:
                self._screen.check_step(step, self.vector.resetting)
            elif screened:
                used = self.vector.resetting
                values = {name: numbers(x, name) for name, x in step.obs.items()}
                self._screen.check_obs(values, None if used is None else ~numbers(used, "done"))
        except (MisfitError, NoLegalActionError) as error:
            raise self._explained(error, at) from None
        except SystemExit as error:
            raise exit_refused(error) from error
        if step.any_ended and MASK in step.obs:
            masks = step.final_obs[MASK]
            # Where a game is over, nothing may be legal.
            step.final_obs[MASK] = masks | ~masks.any(1)[:, None]
        if self._depth > 1:
            step = stack_step(self.obs, step, self._padding)
        if self._mask_in_obs:
            step.obs[MASK] = self._observed_mask.read(step.obs)
            if step.any_ended:
                step.final_obs[MASK] = self._observed_mask.read(step.final_obs)
        self.obs, self._stepped = step.obs, True
        return step

    @property
    def info_keys(self) -> list[str]:
        """Those of each step's `info`."""
        return [*self.log_info, *[FINAL_LOST] * (self.tensors is not None)]

    @property
    def all_valid(self) -> bool:
        """Whether it is known, without reading a value, that no step is spent on a reset."""
        return self.tensors is not None and not self.tensors.skips_steps

    def faults(self, *steps: Any) -> dict[str, Any]:
        """Flags for what `step` has left unchecked in a rollout. Arrays are checked at once."""
        return {} if self.tensors is None else self.tensors.faults(*steps)

    def ask(self, request: Request, only_first: bool = False) -> list[Any]:
        """Read, set or call an attribute of each environment, or of the first alone."""
        is_counter = self._simulator and request.name in self._simulator.counters()
        if request.verb in ("set", "restore") and self.came_as_vector and not is_counter:
            self._lending.note(request.name)
        answers = self.vector.ask(request, only_first)
        if request.verb in ("set", "restore"):
            self.assigned.pop(request.name, None)
            if is_plain(value := request.args[0]) or is_tensor(value):
                self.assigned[request.name] = copy.deepcopy(value)
        return answers

    @property
    def is_lent(self) -> bool:
        """Whether it is inside `lent`."""
        return self.assigned is self.assigned_when_lent

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Stand in for evaluation's environments, whose attributes training has not set."""
        training, self.assigned = self.assigned, self.assigned_when_lent
        try:
            with self._lending.lent():
                yield
        finally:
            self.assigned = training

    def owner_of(self, name: str) -> Any:
        """The object in this process that holds an attribute, or None."""
        with contextlib.suppress(UnknownAttributeError):
            return None if self.workers else Attribute(self.first, name).owner
        return None

    def state_dict(self) -> dict[str, Any]:
        """The episodes in progress."""
        return {"obs": self.obs, "resetting": self.vector.resetting, "episodes": self.vector.save()}

    def restore(self, state: dict[str, Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""
        if self.env_config.is_native:
            return "ale-py's native vector cannot save its games"
        if state["obs"].keys() != self.obs.keys():
            return "the parts of the observation were saved under other names"
        if reason := self.vector.restore(state["episodes"]):
            return reason
        self.obs = {name: state["obs"][name] for name in self.obs}
        self.vector.resetting = state["resetting"]
        if self.tensors is not None:
            self.obs = self.tensors.take_back(self.obs, self._depth > 1)
        return None

    def close(self) -> None:
        """Close what was built here. An instance that the user gave stays open."""
        if not self.env_config.is_instance:
            self.vector.close()

    def _first_frames(self, seed: int) -> Leaves:
        try:
            return self.vector.reset(seed)
        except SpacesChanged:
            if self.obs or self.env_config.resets_first:
                raise
            self.close()
            self.env_config = replace(self.env_config, resets_first=True)
            self._build()
            for name, value in self.assigned.items():
                self.vector.ask(Request("set", name, (value,)), False)
            return self.vector.reset(seed)
        except ReturnsTensors:
            from lightning_rl.envs.backends.tensor_vector import TensorVector

            self.vector = self.tensors = TensorVector(self.first, self.log_info, self._resume_env)
        frames = self.tensors.reset(seed)
        self._padding = self._padding and self.tensors.moved(self._padding)
        return frames

    def _explained(self, error: MisfitError | NoLegalActionError, at: int) -> Exception:
        when = f"at step {at}" + (" of an evaluation episode" if self._evaluating else "")
        if isinstance(error, NoLegalActionError):
            return RunError(
                f"The action mask of environment {error} allows no action {when}. Leave at least "
                "one action legal, or end the episode."
            )
        who = "The VectorEnv" if error.env is None else f"Environment {error.env}"
        what = f"{who} returned {error.value} in {error.place} {when}: {error.reason}."
        if self._stepped or isinstance(error, NotFiniteError):
            return RunError(f"{what} Fix the environment, then resume from the last checkpoint.")
        return InputError(f"data.env: {what}")


def _require_room(
    config: EnvConfig, count: int, space: gym.Space[Any] | None = None, workers: int = 0
) -> None:
    """Refuse more environments or stacked frames than fit, before they are made."""
    leaves: Any = () if space is None else Layout(space).spaces.values()
    # A batched space has two arrays of bounds, and the observations are a third.
    frame = 3 * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
    own = _SIMULATOR_BYTES if config.is_mujoco or config.atari else _ENV_BYTES
    each, depth = frame + own + _WORKER_BYTES * workers // count, config.frame_stack
    stacks = (depth - 1) * frame * (2 * count + 2) // 3  # old and new, and the bounds of one
    what = f"running {count:,} environment(s) with {depth:,} frame(s) in an observation"
    setting = "data.frame_stack" if depth > count and stacks > count * each else "data.num_envs"
    require_memory([Need(setting, what, count * each + stacks)])
