"""From the `data` settings to one wrapped environment."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from lightning_rl.config.imports import check_arguments, component, resolve
from lightning_rl.config.placeholders import PLACEHOLDER
from lightning_rl.copies import own_copy
from lightning_rl.envs import atari, chain
from lightning_rl.envs.backends import api_check, simulators
from lightning_rl.envs.games.game_env import as_environment
from lightning_rl.envs.games.turns import is_game
from lightning_rl.envs.registry import find_registered, is_id
from lightning_rl.envs.rendering import MujocoView, prepare_rendering
from lightning_rl.envs.spec import PREPROCESSING
from lightning_rl.envs.stacking import checked_padding
from lightning_rl.envs.wrappers import ActionRepeat, PixelOptions, Pixels
from lightning_rl.errors import InputError, summary
from lightning_rl.limits import Need, require_memory
from lightning_rl.validation import record_from


@dataclass(frozen=True)
class EnvConfig:
    """All that is needed to build the environment, here or in a worker.

    Frame stacking is recorded here, and applied to a whole vector of environments.

    Attributes:
        resets_first: Reset the environment before it is wrapped, since its spaces change then.
        is_strict: As in `EnvSpec`.
        with_state: In a game, also observe what a central critic reads.
    """

    source: Any
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Any, ...] = ()
    max_episode_steps: int | None = None
    action_repeat: int = 1
    frame_stack: int = 1
    pixels: dict[str, Any] | None = None
    atari: dict[str, Any] | None = None
    stack_padding: Any = "reset"
    resets_first: bool = False
    is_strict: bool = True
    with_state: bool = False

    @classmethod
    def from_settings(
        cls,
        env: Any,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] | None = None,
        max_episode_steps: int | None = None,
        action_repeat: int = 1,
        frame_stack: int | None = None,
        pixels: Any = False,
        atari: Any = None,
        stack_padding: Any = "reset",
    ) -> "EnvConfig":
        """Check the settings and complete them. No environment is built."""
        if not isinstance(env_kwargs or {}, Mapping):
            raise InputError(f"data.env_kwargs: expected a mapping, got {env_kwargs!r}.")
        if not isinstance(wrappers or [], list | tuple):
            raise InputError(f"data.wrappers: expected a list, got {wrappers!r}.")
        frames = (
            None
            if pixels is None or pixels is False
            else record_from("data.pixels", pixels, PixelOptions)._asdict()
        )
        if frames:
            prepare_rendering()  # before the user's module imports a renderer
        for wrapper in wrappers or ():
            _wrapper(wrapper)
        source = _source(env)
        game = _game_options(source, atari, env_kwargs or {})
        if game and frames:
            raise InputError("data.pixels: an Atari game already gives frames. Use data.atari.")
        if game:
            _require_room_for_frame("data.atari.screen_size", game["screen_size"])
        if frames:
            _require_room_for_frame("data.pixels.size", frames["size"])
        return cls(
            source,
            own_copy(dict(env_kwargs or {})),
            tuple(wrappers or ()),
            max_episode_steps,
            action_repeat,
            frame_stack or (4 if game or frames else 1),
            frames,
            game,
            checked_padding(stack_padding),
        )

    @property
    def is_instance(self) -> bool:
        """Whether the user gave one live environment, which is never copied."""
        return isinstance(self.source, gym.Env | VectorEnv) or is_game(self.source)

    @property
    def is_simulator(self) -> bool:
        """Whether this is one of Gymnasium's or ale-py's own, which are cheap to multiply."""
        entry = self.source.entry_point if isinstance(self.source, EnvSpec) else None
        return str(entry).startswith(("gymnasium.envs.", "ale_py."))

    @property
    def is_stock(self) -> bool:
        """Whether no code of the user's runs in it, so that copies can safely share a process."""
        wrappers = (_wrapper(entry)[0] for entry in self.wrappers)
        stock = ("gymnasium.wrappers.", "lightning_rl.")
        return self.is_simulator and all(
            inspect.isclass(one) and one.__module__.startswith(stock) for one in wrappers
        )

    @property
    def is_mujoco(self) -> bool:
        """Whether this is one of Gymnasium's MuJoCo tasks."""
        return self.is_simulator and "mujoco" in self.source.entry_point

    @property
    def is_native(self) -> bool:
        """Whether training steps ale-py's own vector."""
        return bool(self.atari and self.atari.get("native"))

    @property
    def needs_count(self) -> bool:
        """Whether it is built by a function or class whose `num_envs` has no default."""
        if self.is_instance or isinstance(self.source, EnvSpec):
            return False
        count = _parameters(self._creator()).get("num_envs")
        return count is not None and count.default is count.empty

    def preprocessing(self) -> dict[str, Any]:
        """The settings that a policy needs in order to see what it was trained on."""
        return {name: getattr(self, name) for name in PREPROCESSING}

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "EnvConfig":
        """This config with some of the environment's arguments replaced."""
        return replace(self, kwargs={**self.kwargs, **kwargs})

    def build(
        self, render_mode: str | None = None, count: int = 1
    ) -> gym.Env[Any, Any] | VectorEnv:
        """Make one environment and wrap it, or a vector of `count` if the source makes vectors."""
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        if self.pixels or render_mode:
            render_mode = "rgb_array" if self.pixels else render_mode
            prepare_rendering()
        env = simulators.adapted(self._construct(render_mode, count))
        if is_game(env):
            return self._wrap_game(env, render_mode)
        wrapped = (
            self._wrap_vector(env) if isinstance(env, VectorEnv) else self._wrap(env, render_mode)
        )
        if self.is_strict:
            chain.refuse_learned_statistics(wrapped)
        return wrapped

    def _wrap(self, env: Any, render_mode: str | None) -> gym.Env[Any, Any]:
        api_check.check_class(env)
        if self.resets_first:
            _attempt("data.env", env.reset, seed=0)
        repeats = 1 if chain.has_layer(env, ActionRepeat) else self.action_repeat
        if self.max_episode_steps and self.is_strict:
            chain.lift_time_limits(env, self.max_episode_steps * repeats, self.is_instance)
        wrapped: gym.Env[Any, Any] = env if self.is_simulator else api_check.FirstCalls(env)
        if render_mode == "rgb_array" and hasattr(env.unwrapped, "mujoco_renderer"):
            wrapped = MujocoView(wrapped, follow=not any("camera" in key for key in self.kwargs))
        registered = self.source.max_episode_steps if isinstance(self.source, EnvSpec) else None
        if self.atari:
            wrapped = atari.wrap_atari(wrapped, self.atari)
        if registered and not self.max_episode_steps:
            wrapped = gym.wrappers.TimeLimit(wrapped, registered)
        if repeats > 1:
            wrapped = ActionRepeat(wrapped, repeats)
            chain.note_arguments(wrapped, {"times": repeats})
        if self.max_episode_steps:
            wrapped = gym.wrappers.TimeLimit(wrapped, self.max_episode_steps)
        if self.pixels:
            wrapped = Pixels(wrapped, **self.pixels)
            chain.note_arguments(wrapped, self.pixels)
        for wrapper in self.wrappers:
            wrap, arguments = _wrapper(wrapper)
            wrapped = _attempt("data.wrappers", wrap, wrapped, **arguments)
            api_check.check_class(wrapped)
            chain.note_arguments(wrapped, arguments)
        return wrapped

    def _wrap_game(self, game: Any, render_mode: str | None) -> gym.Env[Any, Any]:
        for name in ("pixels", "action_repeat", "frame_stack"):
            if getattr(self, name) != getattr(EnvConfig, name):
                raise InputError(
                    f"data.{name}: cannot be applied to a game. Use one of SuperSuit's wrappers in "
                    "data.wrappers, or for a stack of frames model.memory: Window."
                )
        if (
            render_mode
            and getattr(game.unwrapped, "render_mode", None) != render_mode
            and not self.is_instance
        ):
            game.close()  # PettingZoo's functions take `**kwargs`, so they were not told
            game = self.with_kwargs({"render_mode": render_mode})._construct(None, 1)
        for wrap, arguments in map(_wrapper, self.wrappers):
            if not is_game(game := _attempt("data.wrappers", wrap, game, **arguments)):
                raise InputError("data.wrappers: around a game, each must return a game.")
        env: gym.Env[Any, Any] = _attempt(
            "data.env", as_environment, game, self.max_episode_steps, self.with_state
        )
        return env

    def build_native(self, count: int) -> VectorEnv:
        """`count` Atari games in ale-py's own vector."""
        assert self.atari is not None
        extra = self.kwargs.keys() - {"full_action_space"}
        if extra or self.wrappers or self.max_episode_steps or self.action_repeat > 1:
            raise InputError(
                "data.atari.native: takes no wrappers, env_kwargs, max_episode_steps or "
                "action_repeat. Remove them, or turn it off."
            )
        return atari.NativeGames({**self.source.kwargs, **self.kwargs}, count, self.atari)

    def _wrap_vector(self, env: VectorEnv) -> VectorEnv:
        wrappers = [_wrapper(entry) for entry in self.wrappers]
        fit = all(inspect.isclass(one) and issubclass(one, VectorWrapper) for one, _ in wrappers)
        served = {"wrappers": fit, "action_repeat": chain.has_layer(env, ActionRepeat)}
        for name in ("max_episode_steps", "pixels", "atari", "action_repeat", "wrappers"):
            if getattr(self, name) != getattr(EnvConfig, name) and not served.get(name):
                raise InputError(
                    f"data.{name}: cannot be applied to a VectorEnv. Do that inside "
                    "the vector, or give a function that returns one environment."
                    + " A VectorWrapper can be."
                    * (name == "wrappers")
                )
        for wrap, arguments in wrappers:
            env = _attempt("data.wrappers", wrap, env, **arguments)
            chain.note_arguments(env, arguments)
        return env

    def _creator(self) -> Any:
        return resolve("data.env", self.source) if isinstance(self.source, str) else self.source

    def _construct(self, render_mode: str | None, count: int) -> Any:
        kwargs = own_copy(self.kwargs)
        if self.is_instance:
            if kwargs:
                raise InputError("data.env_kwargs: cannot apply to an environment that is built.")
            return self.source
        if self.atari:
            atari.register_games()
            kwargs = {**atari.emulator_arguments(self.atari), **kwargs}
        if isinstance(self.source, EnvSpec):
            entry = self.source.entry_point
            create = _attempt("data.env", load_env_creator, entry) if type(entry) is str else entry
            check_arguments("data.env_kwargs", create, kwargs)
            if render_mode:
                kwargs["render_mode"] = render_mode
            makes_many = simulators.is_maniskill(create) and not self.wrappers
            if count > 1 and (makes_many or "num_envs" in _parameters(create)):
                return _attempt("data.env", gym.make, self.source, **{"num_envs": count, **kwargs})
            # The checks and the time limit are added by `build`, in its own order.
            bare = replace(self.source, order_enforce=False, max_episode_steps=None)
            with _without_advice(self.is_mujoco and "xml_file" not in kwargs):
                return _attempt("data.env", gym.make, bare, disable_env_checker=True, **kwargs)
        create = self._creator()
        check_arguments("data.env_kwargs", create, kwargs)
        if render_mode and "render_mode" in _parameters(create):
            kwargs["render_mode"] = render_mode
        # A `num_envs` that has a default keeps it, unless `data.num_envs` asks for more than one.
        if self.needs_count or (count > 1 and "num_envs" in _parameters(create)):
            kwargs.setdefault("num_envs", count)
        return _attempt("data.env", create, **kwargs) if callable(create) else create


def _source(env: Any) -> Any:
    if isinstance(env, str):
        if not PLACEHOLDER.fullmatch(env) and is_id(env):
            find = simulators.MjlabTask.find if env.startswith("mjlab:") else find_registered
            return find(env.strip())
        found = resolve("data.env", env)
        # A name travels to a worker better than a file's class, but no worker runs the script.
        return env if callable(found) and not env.startswith("__main__") else found
    env = simulators.adapted(env)
    if not callable(env) and not isinstance(env, VectorEnv | EnvSpec) and not is_game(env):
        if env is None or isinstance(env, int | float | list | dict):
            raise InputError(f"data.env: expected an id such as Pendulum-v1, got {env!r}.")
        api_check.check_class(env)
    return env


def _wrapper(entry: Any) -> tuple[Any, dict[str, Any]]:
    wrap, arguments = component("data.wrappers", entry, "gymnasium.wrappers")
    return wrap, own_copy(arguments)


def _game_options(source: Any, value: Any, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    is_game = isinstance(source, EnvSpec) and str(source.entry_point).startswith("ale_py.")
    if value is False or (value is None and (not is_game or kwargs.get("obs_type") == "ram")):
        return None
    if not is_game:
        raise InputError("data.atari: applies only when data.env is the id of an Atari game.")
    if kwargs.get("frameskip", 1) != 1:
        raise InputError("data.env_kwargs.frameskip: would skip twice. Use data.atari.frame_skip.")
    return atari.atari_options(value, {**source.kwargs, **kwargs})


def _require_room_for_frame(setting: str, size: int) -> None:
    arrays = 8  # the bounds and flags of its space, and the frame in color and resized
    require_memory([Need(setting, f"a frame of {size:,} by {size:,} pixels", arrays * size**2)])


def _parameters(create: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(create.__init__ if inspect.isclass(create) else create).parameters
    except (TypeError, ValueError):  # as for a class from C++
        return {}


def _attempt(setting: str, create: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return create(*args, **kwargs)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        name = args[0].id if create is gym.make else getattr(create, "__name__", create)
        name = args[0] if create in (load_env_creator, as_environment) else name
        raise InputError(f"{setting}: building {name} failed: {summary(error)}") from error


@contextlib.contextmanager
def _without_advice(stock_mujoco: bool) -> Iterator[None]:
    """The id's version is the user's choice, and Gymnasium's model files are not theirs to mend."""
    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        warnings.filterwarnings("ignore", message=".*is out of date")
        if stock_mujoco:
            import mujoco

            restore.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(lambda message: None)
        yield
