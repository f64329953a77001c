"""One entry of an RL Zoo settings file (github.com/DLR-RM/rl-baselines3-zoo), as a config."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_rl import checks
from lightning_rl.conversion.hyperparameters import ALGORITHMS, Translation
from lightning_rl.envs.atari import looks_like_atari
from lightning_rl.errors import InputError
from lightning_rl.settings.config_file import read_config
from lightning_rl.settings.foreign import is_zoo_entry

_PYTHON_TEXT = ("policy_kwargs", "normalize", "replay_buffer_kwargs")
"""The keys whose text the Zoo evaluates."""


def translate_entry(path: Path, model: str | None, env: str | None) -> tuple[str, Translation]:
    """The name of the entry that serves `env`, and its settings. The file may name the model."""
    stem = {"ppo_lstm": "RecurrentPPO"}.get(path.stem, path.stem)
    if model is None and stem.lower() not in map(str.lower, ALGORITHMS):
        raise InputError(
            f"--model: is required, since {path.stem} is none of the algorithms that convert: "
            f"{', '.join(ALGORITHMS)}."
        )
    algorithm = checks.choice("--model", model or stem, ALGORITHMS)
    name, entry = _entry(path, env)
    try:
        given = {
            key: _literal(key, value) if key in _PYTHON_TEXT and isinstance(value, str) else value
            for key, value in entry.items()
        }
        translation = Translation(algorithm, given)
    except InputError as error:
        raise InputError(f"{path}: {name}: {error}") from error
    translation.data = {"env": env or name, **translation.data}
    return name, translation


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
    advice = checks.suggestion(env, entries) or f" It has {', '.join(entries)}."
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
