"""One entry of an RL Zoo settings file (github.com/DLR-RM/rl-baselines3-zoo), as a config."""

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_rl.config.config_file import read_config
from lightning_rl.config.merging import Assignment
from lightning_rl.config.sb3_inputs import is_zoo_entry
from lightning_rl.envs.atari import looks_like_atari
from lightning_rl.envs.config import EnvConfig
from lightning_rl.errors import InputError, first_line
from lightning_rl.sb3.games import WRAPPER_SKIP, frames_per_step
from lightning_rl.sb3.hyperparameters import ALGORITHMS, Translation
from lightning_rl.validation import choice, suggestion

_PYTHON_TEXT = ("policy_kwargs", "normalize", "replay_buffer_kwargs")
"""The keys whose text the Zoo evaluates."""


def translate_entry(
    path: Path, model: str | None, env: str | None, settings: Sequence[Assignment]
) -> tuple[str, Translation]:
    """The name of the entry that serves `env`, and its settings. The file may name the model."""
    stem = {"ppo_lstm": "RecurrentPPO"}.get(path.stem, path.stem)
    if model is None and stem.lower() not in map(str.lower, ALGORITHMS):
        raise InputError(
            f"--model: is required, since {path.stem} is none of the algorithms that convert: "
            f"{', '.join(ALGORITHMS)}."
        )
    algorithm = choice("--model", model or stem, ALGORITHMS)
    name, entry = _entry(path, env)
    try:
        given = {
            key: _literal(key, value) if key in _PYTHON_TEXT and isinstance(value, str) else value
            for key, value in entry.items()
        }
        translation = Translation(algorithm, given)
        translation.data = {"env": env or name, **translation.data}
        _fit_environment(translation, settings, is_users=env is not None)
    except InputError as error:
        raise InputError(f"{path}: {name}: {error}") from error
    return name, translation


def _fit_environment(found: Translation, settings: Sequence[Assignment], is_users: bool) -> None:
    """Settle what depends on the environment, without importing code that the file names."""
    data = found.config(settings)["data"]
    env, kwargs, game = data["env"], data.get("env_kwargs"), found.data.get("atari")
    if not (game or found.has_noise_in_env_units):
        return
    try:
        if not (is_users or re.fullmatch(r"[\w/-]+-v\d+", env)):
            raise InputError(f"{env} is code. Name it with --env.")
        if game:
            options = {} if game is True else game
            found.data.setdefault("frame_stack", 1)
            skip = options.get("frame_skip", WRAPPER_SKIP)
            config = EnvConfig.from_settings(env, kwargs, atari=game)
            if (frames := frames_per_step(config, skip)) != skip:
                found.data["atari"] = {**options, "frame_skip": frames}
        else:
            wrappers = [one for one in data.get("wrappers") or () if _is_gymnasiums(one)]
            with contextlib.closing(EnvConfig.from_settings(env, kwargs, wrappers).build()) as made:
                found.fit_actions(getattr(made, "single_action_space", made.action_space))
    except InputError as error:
        found.unmatched.append(
            f"{'frame_skip' if game else 'log_std_init'}: SB3's meaning depends on the "
            f"environment, and is not carried over: {first_line(error)}"
        )


def _is_gymnasiums(wrapper: Any) -> bool:
    name = wrapper.get("class_path") if isinstance(wrapper, Mapping) else wrapper
    return bool(re.fullmatch(r"gymnasium\.wrappers\.\w+", str(name)))


def _entry(path: Path, env: str | None) -> tuple[str, Mapping[str, Any]]:
    """As in the Zoo: the environment's own, or else `atari` or `default`. Any version serves."""
    entries = {str(key): value for key, value in read_config(path).items() if is_zoo_entry(value)}
    if not entries:
        raise InputError(
            f"{path} is no settings file of the RL Zoo, whose entries are ids with `n_timesteps` "
            "and `policy` under them."
        )
    if env is None:
        if len(entries) > 1 or entries.keys() & {"atari", "default"}:
            raise InputError(f"--env: is required, to choose among {', '.join(entries)}.")
        return next(iter(entries.items()))
    versions = [name for name in entries if _unversioned(name) == _unversioned(env)]
    for name in (env, *versions, *["atari"] * looks_like_atari(env), "default"):
        if name in entries:
            return name, entries[name]
    advice = suggestion(env, entries) or f" It has {', '.join(entries)}."
    raise InputError(f"--env: {path} has no entry for {env}.{advice}")


def _unversioned(env: str) -> str:
    return re.sub(r"-v\d+$", "", env)


def _literal(key: str, text: str) -> Any:
    """What Python text stands for, without running it. A name, such as `nn.ReLU`, stays text."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(ast.Name("dict"), [], keywords) if all(one.arg for one in keywords):
                return {one.arg: value(one.value) for one in keywords}
            case ast.Dict(keys, values) if all(keys):
                return {value(k): value(v) for k, v in zip(keys, values, strict=True) if k}
            case ast.List(items) | ast.Tuple(items):
                return [value(item) for item in items]
            case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", name := ast.unparse(node)):
                return name
        try:
            return ast.literal_eval(node)
        except ValueError:
            raise InputError(
                f"{key}: `{ast.unparse(node)[:80]}` is code, which is never run. Write its value."
            ) from None

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"{key}: cannot be read as dict(name=value, ...): {error}.") from error
