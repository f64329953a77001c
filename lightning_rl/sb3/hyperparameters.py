"""From the hyperparameters of Stable-Baselines3 (SB3), as plain data, to a config."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from lightning_rl.config import merging
from lightning_rl.config.merging import Assignment
from lightning_rl.config.plain_values import Settings
from lightning_rl.config.unknown_names import bundled_settings, refuse_typos
from lightning_rl.errors import InputError
from lightning_rl.validation import Count, CountOrAll, NonNegative, Number, checked

_ON_POLICY = ("A2C", "PPO", "RecurrentPPO")
_GREEDY = ("DQN", "QRDQN")
ALGORITHMS = (*_ON_POLICY, *_GREEDY, "DDPG", "TD3", "SAC", "TQC", "CrossQ")

_NO_NOISE = {"kind": "gaussian", "sigma": 0.0}
_SB3_DEFAULTS: dict[str, Settings] = {
    "SAC": {"learning_starts": 100},
    "TQC": {"learning_starts": 100},
    "CrossQ": {"learning_starts": 100},
    "DDPG": {"learning_starts": 100, "net_arch": [400, 300], "action_noise": _NO_NOISE},
    "TD3": {"learning_starts": 100, "net_arch": [400, 300], "action_noise": _NO_NOISE},
    "DQN": {"learning_starts": 100, "target_update_interval": 10_000},
    "QRDQN": {"learning_starts": 100, "target_update_interval": 10_000},
}
"""Those that differ from this package's. An entry that is silent means them."""

_ROLLOUTS = {"A2C": 5, "PPO": 2048, "RecurrentPPO": 128}
_MINIBATCHES = {"PPO": 64, "RecurrentPPO": 128}
_EPSILON_DEFAULTS = {"DQN": (0.1, 0.05), "QRDQN": (0.005, 0.01)}
_WITHOUT_EFFECT = {"verbose", "device", "tensorboard_log", "optimize_memory_usage"}
_AS_HERE = {
    "use_expln": False,
    "full_std": True,
    "use_sde_at_warmup": False,
    "normalize_images": True,
    "enable_critic_lstm": True,
    "clip_mean": 2.0,
    "target_update_interval": 1,
    "clip_reward": 10,
    "handle_timeout_termination": True,
    "copy_info_dict": False,
}
"""Options that are no setting here, with the value that this package behaves like."""

_ATARI = {"clip_reward": "clip_reward", "action_repeat_probability": "repeat_action_probability"}
_ATARI |= {key: key for key in ("noop_max", "frame_skip", "screen_size", "terminal_on_life_loss")}

_STATISTICS = {"NormalizeObservation": "normalize_obs", "NormalizeReward": "normalize_reward"}
"""Gymnasium's wrappers for which a setting stands in."""

_UNBOUNDED = 1e30


def action_radius(space: spaces.Box) -> np.ndarray:
    """For each number of an action, how many of the environment's units one of the network's is."""
    low, high = (np.ravel(end).astype(float) for end in (space.low, space.high))
    is_scaled = (low > -_UNBOUNDED) & (high < _UNBOUNDED) & (low < high)
    return np.where(is_scaled, (high - low) / 2, 1.0)


class Translation:
    """The config that one set of SB3's hyperparameters stands for.

    Args:
        algorithm: One of `ALGORITHMS`.
        given: The constructor's arguments and the RL Zoo's own keys. Classes go by their names.

    Attributes:
        unmatched: Each setting that has no equal, with its value and what happens instead.
    """

    def __init__(self, algorithm: str, given: Mapping[str, Any]) -> None:
        self.algorithm, self._left = algorithm, dict(given)
        self.model: Settings = dict(_SB3_DEFAULTS.get(algorithm, {}))
        self.data: Settings = {}
        self.steps = checked("n_timesteps", self._left.pop("n_timesteps", 1_000_000), Count)
        self.unmatched: list[str] = []
        self._replaced: list[str] = []
        self._policy = dict(_mapping("policy_kwargs", self._left.pop("policy_kwargs", None)))
        self._environment()
        for name in _STATISTICS.values():  # SB3 normalizes nothing unless it is told to
            self.data.setdefault(name, False)
        if algorithm in ("SAC", "TQC", "CrossQ") and self.data.get("normalize_reward"):
            self._left.setdefault("ent_coef", "auto")
        self._networks()
        self._optimizer()
        self._exploration()
        self._held_noise()
        self._replay()
        for prefix, left in (("", self._left), ("policy_kwargs.", self._policy)):
            for key, value in left.items():
                self._carry(prefix, key, value)

    @property
    def has_noise_in_env_units(self) -> bool:
        """Whether `fit_actions` has anything to do."""
        return self.algorithm in _ON_POLICY and not self.model.get("squash")

    def fit_actions(self, space: Space[Any]) -> None:
        """SB3's on-policy noise is in the environment's units, and here the bounds are -1 and 1."""
        if not self.has_noise_in_env_units:
            return
        given = checked("policy_kwargs.log_std_init", self.model.pop("log_std_init", 0), Number)
        if isinstance(space, spaces.Box):
            each = given - np.log(action_radius(space))
            if value := round(float(np.clip(each.mean(), -20, 2)), 6):
                self.model["log_std_init"] = value
            if not np.allclose(each, value, atol=1e-5):
                instead = f"The first noise is {np.exp(value):.2g} of half of each action's range"
                self.no_equal("policy_kwargs.log_std_init", given, instead)

    def config(self, given: Sequence[Assignment] = ()) -> Settings:
        """The three groups of settings, under those that the user has given."""
        model = {"class_path": self.algorithm, "init_args": self.model}
        own = {"model": model, "data": self.data, "trainer": {"max_steps": self.steps}}
        config = merging.merge([*merging.from_mapping(own), *given])
        refuse_typos(config)
        if self.algorithm in _MINIBATCHES:  # SB3 cuts a minibatch to the rollout
            arguments = config["model"]["init_args"]
            rollout = checked("n_steps", arguments.get("n_steps", _ROLLOUTS[self.algorithm]), Count)
            rollout *= checked("n_envs", config["data"].get("num_envs", 1), Count)
            size = arguments.get("batch_size", _MINIBATCHES[self.algorithm])
            if size is None or checked("batch_size", size, Count) > rollout:
                arguments["batch_size"] = rollout
        return config

    def _carry(self, prefix: str, key: str, value: Any) -> None:
        """Most settings keep their names."""
        if key in ("learning_rate", "clip_range", "clip_range_vf"):
            value = _schedule(key, value)
        if key in bundled_settings(self.algorithm):
            self.model[key] = value
        elif key not in _WITHOUT_EFFECT and _AS_HERE.get(key, ...) != value:
            self.no_equal(prefix + key, value)

    def no_equal(self, key: str, value: Any, instead: str = "It is left out") -> None:
        """Name a setting that only training would have felt."""
        self.unmatched.append(f"{key}: {value} has no equal here. {instead}.")

    def _environment(self) -> None:
        left, data = self._left, self.data
        for theirs, ours in {"n_envs": "num_envs", "frame_stack": "", "env_kwargs": ""}.items():
            if theirs in left:
                data[ours or theirs] = left.pop(theirs)
        if normalize := left.pop("normalize", False):
            options = dict(_mapping("normalize", None if normalize is True else normalize))
            data["normalize_obs"] = options.pop("norm_obs", True)
            data["normalize_reward"] = options.pop("norm_reward", True)
            if (clip := options.pop("clip_obs", 10)) != 10:
                data["clip_obs"] = _UNBOUNDED if clip == np.inf else clip
            if (keys := options.pop("norm_obs_keys", None)) is not None:
                data |= {"norm_obs_keys": keys} if keys else {"normalize_obs": False}
            here = {**_AS_HERE, "gamma": left.get("gamma", 0.99), "epsilon": 1e-8}
            for key, value in options.items():
                if here.get(key, ...) != value:
                    instead = f"It is {here[key]}" if key in here else "It is left out"
                    self.no_equal(f"normalize.{key}", value, instead)
        wrappers = left.pop("env_wrapper", None) or []
        for entry in wrappers if isinstance(wrappers, list) else [wrappers]:
            named = {entry: None} if isinstance(entry, str) else _mapping("env_wrapper", entry)
            if len(named) != 1:
                raise InputError(f"env_wrapper: indent the arguments under the name, in {entry}.")
            ((name, arguments),) = named.items()
            self._wrapper(name, dict(_mapping(name, arguments)))
        if data.get("frame_stack", 1) != 1 and data.get("normalize_obs"):
            instead = "An episode's first stacks repeat its first frame, not the running mean"
            self.no_equal("frame_stack after normalize", data["frame_stack"], instead)
        elif data.get("frame_stack", 1) != 1:
            data["stack_padding"] = "zero"

    def _wrapper(self, name: str, arguments: Settings) -> None:
        data, short = self.data, name.rpartition(".")[2]
        for earlier in self._replaced:
            if earlier.removeprefix("Normalize") in short:
                raise InputError(
                    f"env_wrapper: {short} follows {earlier}, but here that is done last, by "
                    f"data.{_STATISTICS[earlier]}. Remove one of the two."
                )
        if short in _STATISTICS:
            self._replaced.append(short)
            data[_STATISTICS[short]] = True
            self.no_equal("env_wrapper", name, f"data.{_STATISTICS[short]} stands in, and clips")
        elif short == "AtariWrapper":
            if not arguments.get("action_repeat_probability"):  # the id's own chance remains
                arguments.pop("action_repeat_probability", None)
            data["atari"] = {
                _ATARI.get(key, key): value for key, value in arguments.items()
            } or True
        elif name == "rl_zoo3.wrappers.FrameSkip" and "wrappers" not in data:
            data["action_repeat"] = arguments.get("skip", 4)
        else:
            path = f"gymnasium.wrappers.{short}" if name.startswith("gymnasium.wrappers.") else name
            wrapper = {"class_path": path, "init_args": arguments} if arguments else path
            if (package := name.partition(".")[0]) != "gymnasium":
                self.no_equal("env_wrapper", name, f"It is kept, and needs {package} installed")
            data.setdefault("wrappers", []).append(wrapper)

    def _networks(self) -> None:
        model, policy = self.model, self._policy
        kind = str(self._left.pop("policy", "MlpPolicy"))
        if not re.fullmatch(r"(Mlp|Cnn|MultiInput)(Lstm)?Policy", kind):
            self.no_equal("policy", kind, "Use model.encoder or model.actor_network")
        if (widths := policy.pop("net_arch", None)) is not None:
            is_wrapped = isinstance(widths, list) and len(widths) == 1 and type(widths[0]) is dict
            model["net_arch"] = widths[0] if is_wrapped else widths
        if "activation_fn" in policy:
            model["activation"] = str(policy.pop("activation_fn")).rpartition(".")[2]
        if not policy.pop("ortho_init", True):
            model["weight_init"] = "pytorch"
        if policy.pop("squash_output", False):
            model["squash"] = True
        shares = policy.pop("share_features_extractor", self.algorithm in _ON_POLICY)
        if kind.startswith("Cnn"):
            extractor = dict(_mapping("policy_kwargs", policy.get("features_extractor_kwargs")))
            if "features_extractor_class" not in policy:
                policy.pop("features_extractor_kwargs", None)
            model["image_features"] = extractor.get("features_dim", 512)
            if self.algorithm in _GREEDY:
                model.setdefault("net_arch", [])
            elif not shares:
                model["share_encoder"] = False

    def _optimizer(self) -> None:
        left, policy = self._left, self._policy
        given = policy.pop("optimizer_kwargs", None)
        arguments = dict(_mapping("optimizer_kwargs", given))
        name = str(policy.pop("optimizer_class", "")).rpartition(".")[2]
        if name == "Adam" and given is None and self.algorithm in _ON_POLICY:
            arguments["eps"] = 1e-5
        if self.algorithm == "A2C":
            epsilon, is_rmsprop = left.pop("rms_prop_eps", 1e-5), left.pop("use_rms_prop", True)
            if not name and not (is_rmsprop and epsilon == 1e-5):
                name = "RMSprop" if is_rmsprop else "Adam"
                arguments = {"eps": epsilon if is_rmsprop else 1e-5, **arguments}
        if name == "RMSpropTFLike":
            self.no_equal("policy_kwargs.optimizer_class", name, "Torch's RMSprop stands in")
            name = "RMSprop"
        elif name and not hasattr(torch.optim, name):
            self.no_equal("policy_kwargs.optimizer_class", name, "Torch's Adam stands in")
            name, arguments = "Adam", {}
        own = inspect.signature(getattr(torch.optim, name or "Adam")).parameters.get("weight_decay")
        if decay := arguments.pop("weight_decay", own and own.default):
            self.model["weight_decay"] = decay
        if name or arguments:
            stock = "RMSprop" if self.algorithm == "A2C" else "Adam"
            path = f"torch.optim.{name or stock}"
            self.model["optimizer"] = {"class_path": path, "init_args": arguments}

    def _exploration(self) -> None:
        left = self._left
        if kind := left.pop("noise_type", None):
            is_correlated = "ornstein-uhlenbeck" in str(kind)
            if not is_correlated and "normal" not in str(kind):
                raise InputError(f"noise_type: expected normal or ornstein-uhlenbeck, got {kind}.")
            sigma = checked("noise_std", left.pop("noise_std", None), NonNegative)
            # SB3 integrates its process in steps of 0.01, and this package in steps of 1.
            correlated = {"kind": "ou", "sigma": round(sigma * 0.1, 12), "theta": 0.0015}
            gaussian = {"kind": "gaussian", "sigma": sigma}
            self.model["action_noise"] = correlated if is_correlated else gaussian
        if self.algorithm in _GREEDY:
            fraction, end = _EPSILON_DEFAULTS[self.algorithm]
            fraction = checked(
                "exploration_fraction", left.pop("exploration_fraction", fraction), Number
            )
            self.model["exploration"] = {
                "kind": "linear",
                "start": left.pop("exploration_initial_eps", 1.0),
                "end": left.pop("exploration_final_eps", end),
                "steps": max(1, round(fraction * self.steps)),
            }

    def _held_noise(self) -> None:
        """SB3 draws gSDE's noise anew for each rollout, however short that is."""
        left = self._left
        period = left.pop("sde_sample_freq", -1)
        if not left.get("use_sde"):
            return
        rollout = left.get("train_freq", 1)
        if self.algorithm in _ON_POLICY:
            rollout = left.get("n_steps", _ROLLOUTS[self.algorithm])
        elif isinstance(rollout, list | tuple):
            rollout = rollout[0] if "step" in rollout[1:] else None
        period = checked("sde_sample_freq", period, CountOrAll) or -1
        if rollout is not None and period > checked("train_freq or n_steps", rollout, Count):
            period = -1
        left["sde_sample_freq"] = 1 if rollout == 1 else period

    def _replay(self) -> None:
        left, model = self._left, self.model
        if self.algorithm in _ON_POLICY:
            return
        if "n_steps" in left:
            model["return_steps"] = left.pop("n_steps")
        if isinstance(frequency := left.get("train_freq"), list | tuple):
            if len(frequency) != 2 or frequency[1] not in ("step", "episode"):
                raise InputError(
                    f"train_freq: expected [1, step] or [1, episode], got {frequency}."
                )
            left["train_freq"] = frequency[0]
            if frequency[1] == "episode":
                self.no_equal("train_freq", list(frequency), "One update follows each step")
                left |= {"train_freq": 1, "gradient_steps": -1}
        given = dict(_mapping("replay_buffer_kwargs", left.pop("replay_buffer_kwargs", None)))
        if str(left.get("replay_buffer_class")).endswith("HerReplayBuffer"):
            del left["replay_buffer_class"]
            strategy = str(given.pop("goal_selection_strategy", "future")).rpartition(".")[2]
            model["hindsight"] = {
                "strategy": strategy.lower(),
                "goals": given.pop("n_sampled_goal", 4),
            }
        for key, value in given.items():
            if _AS_HERE.get(key, ...) != value:
                self.no_equal(f"replay_buffer_kwargs.{key}", value)


def _schedule(key: str, value: Any) -> Any:
    """`lin_3e-4` falls to 0 over the run. A negative `clip_range_vf` is none."""
    if isinstance(value, str):
        try:
            number = float(value.removeprefix("lin_"))
        except ValueError:
            raise InputError(f"{key}: expected a number or lin_NUMBER, got {value!r}.") from None
        return {"kind": "linear", "start": number, "end": 0} if "lin_" in value else number
    return None if isinstance(value, int | float) and value < 0 else value


def _mapping(key: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise InputError(f"{key}: expected a mapping, such as dict(name=value), got {value!r}.")
    return value or {}
