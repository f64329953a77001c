"""From layers of settings to a model, a data module and a trainer, through LightningCLI."""

import contextlib
import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentError, set_parsing_settings
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_rl
from lightning_rl import checks
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.evaluator import Evaluator
from lightning_rl.data.module import EnvDataModule
from lightning_rl.errors import InputError, first_line
from lightning_rl.policy.loading import restore_policy
from lightning_rl.runs.checkpoint import SECTION, locate, read_checkpoint
from lightning_rl.settings import layers
from lightning_rl.settings.arguments import default_arguments
from lightning_rl.settings.imports import resolve
from lightning_rl.settings.layers import Assignment
from lightning_rl.settings.learning import code_name
from lightning_rl.settings.trust import refuse_foreign_code
from lightning_rl.settings.values import ALGORITHMS, Settings
from lightning_rl.training import options
from lightning_rl.training.origin import Origin
from lightning_rl.training.quiet import quiet_lightning
from lightning_rl.training.trainer import Trainer

_HOMES = {
    "callbacks": "lightning.pytorch.callbacks",
    "logger": "lightning.pytorch.loggers",
    "plugins": "lightning.pytorch.plugins.environments",
    "profiler": "lightning.pytorch.profilers",
    "strategy": "lightning.pytorch.strategies",
}


class CommandLine(LightningCLI):
    """Checks the types of merged settings, and instantiates them."""

    model: Any
    datamodule: EnvDataModule
    trainer: Trainer

    def __init__(self, model_class: type[Evaluator], settings: Settings | list[str]) -> None:
        # Encoders, optimizers and wrappers are built later, with arguments that only exist then.
        set_parsing_settings(instantiate_subclass_spec_in_any=False)
        super().__init__(
            model_class,
            EnvDataModule,
            trainer_class=Trainer,
            args=settings,
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={
                "exit_on_error": False,
                "prog": "lightning-rl fit",
                "usage": "%(prog)s [options]",
            },
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        shared: dict[str, Any] = {"fail_untyped": False}
        parser.add_class_arguments(self._model_class, "model", skip={"policy"}, **shared)
        parser.add_class_arguments(EnvDataModule, "data", **shared)
        parser.add_class_arguments(Trainer, "trainer", instantiate=False, skip={"seed", "run_dir"})

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return super().instantiate_trainer(seed=self.config["seed_everything"], **kwargs)


class Job:
    """A run as its settings describe it. Creating one checks them, and writes nothing.

    Args:
        assignments: From config files and flags, in rising precedence.
        name: Of the folder under which a new run goes.
    """

    def __init__(self, assignments: Sequence[Assignment], name: str | None = None) -> None:
        self.assignments = assignments
        with blamed_on(assignments):
            given = layers.merge(assignments)
            paths = [given.get(key) for key in ("ckpt_path", "init_from", "run_dir")]
            self.ckpt_path, self.init_from, run_dir = (p if p is None else str(p) for p in paths)
            source = Origin.find(self.ckpt_path, run_dir).checkpoint
            settings = given
            if source is not None:
                saved = read_checkpoint(source)[SECTION]["settings"]
                settings = _over(saved, assignments, source)
                _refuse_other_algorithm(saved, settings, source)
            cli = _instantiate(model_class(settings["model"]["class_path"]), settings)
        self.model: Algorithm = cli.model
        self.data, self.trainer = cli.datamodule, cli.trainer
        self.trainer.run_dir = run_dir and Path(run_dir)
        self.trainer.run_name = name

    def settings(self) -> Settings:
        """Every setting, defaults included."""
        return self.trainer.run_settings(self.model, self.data, self.init_from)

    def rehearse(self, processes: int) -> None:
        """Build the environments and the networks, for the checks that need them."""
        with blamed_on(self.assignments), contextlib.closing(self.data):
            self.model.ensure_built(self.data.open(self.trainer.seed))
            assert self.data.envs is not None
            self.model.check_feasible(self.data.envs.obs, processes * self.trainer.num_devices)

    def fit(self) -> None:
        """Train."""
        with blamed_on(self.assignments):
            self.trainer.fit(self.model, self.data, self.ckpt_path, self.init_from)


def load_for_evaluation(assignments: Sequence[Assignment]) -> CommandLine:
    """A checkpoint's policy, with its environment. Its learner and callbacks are not imported."""
    with blamed_on(assignments):
        given = layers.merge(assignments)
        if given.get("ckpt_path") is None:
            raise InputError("--ckpt_path: is required. Give a checkpoint or a run folder.")
        path = locate(str(given["ckpt_path"]))
        checkpoint = read_checkpoint(path)
        saved = checkpoint[SECTION]["settings"]
        data = {**saved["data"], "eval_episodes": saved["data"].get("eval_episodes") or 10}
        data["env_kwargs"] = {**(data["env_kwargs"] or {}), **(data.pop("eval_env_kwargs") or {})}
        if "env" in given["data"]:
            data["eval_env"] = None
        elif data.get("eval_env") is not None:
            data["env"] = data["eval_env"]
        settings = _over(
            {"seed_everything": saved["seed_everything"], "data": data}, assignments, path
        )
        trusted = bool(given.get("trust_checkpoint"))
        policy = restore_policy(checkpoint, path, trusted, given["model"]["init_args"])
        cli = _instantiate(Evaluator, {**settings, "model": {"init_args": {}}})
        cli.model.policy = policy
        return cli


def model_class(name: Any) -> type[Algorithm]:
    """A built-in algorithm by its name in any letter case, or a user's by its class path."""
    if name is None:
        raise InputError(
            f"model: is required. Give --config, or --model with one of {', '.join(ALGORITHMS)}."
        )
    if not isinstance(name, str) or not re.search(r"[.:]", name):
        bare = re.sub(r"[-_ ]", "", name) if isinstance(name, str) else name
        found = getattr(lightning_rl, checks.choice("model", bare, ALGORITHMS))
    else:
        found = resolve("model", name)
    if not inspect.isclass(found) or not issubclass(found, Algorithm):
        raise InputError(f"model: {name} is not a subclass of an algorithm of lightning_rl.")
    return found


@contextlib.contextmanager
def blamed_on(assignments: Sequence[Assignment]) -> Iterator[None]:
    """Name the file that a refused setting came from."""
    try:
        yield
    except InputError as error:
        raise layers.with_source(error, assignments) from error.__cause__


def _over(saved: Settings, assignments: Sequence[Assignment], path: Path) -> Settings:
    """The user's settings over a checkpoint's, which may name no code of their own."""
    own = {key: value for key, value in saved.items() if key in (*layers.GROUPS, "seed_everything")}
    given = layers.merge(assignments)
    for group, _, key in (one.key[:-1].partition(".") for one in assignments if one.key[-1] == "+"):
        # The same command again must not append what its first launch has appended.
        if group != "model" and isinstance(own.get(group, {}).get(key), list):
            added = {_class_name(item) for item in given[group][key]}
            kept = [item for item in own[group][key] if _class_name(item) not in added]
            own[group] = {**own[group], key: kept}
    settings = layers.merge([*layers.from_mapping(own), *assignments])
    if not given.get("trust_checkpoint"):
        refuse_foreign_code(path, settings, given)
    return settings


def _class_name(value: Any) -> str:
    return code_name(str(value.get("class_path") if isinstance(value, dict) else value))


def _refuse_other_algorithm(saved: Settings, settings: Settings, path: Path) -> None:
    old, new = _class_name(saved["model"]), model_class(settings["model"]["class_path"]).__name__
    if old != new and {old, new} <= set(ALGORITHMS):
        raise InputError(f"model: is {new}, but {path} holds a run of {old}. Start a new run.")


def _instantiate(cls: type[Evaluator], settings: Settings) -> CommandLine:
    model, data, trainer = settings["model"]["init_args"], settings["data"], settings["trainer"]
    if cls is not Evaluator:
        _refuse_unknown_arguments(cls, model)
        if isinstance(given := model.get("optimizer"), dict) and "class_path" not in given:
            stock = default_arguments(cls)["optimizer"]  # only its arguments were set
            stock = stock if isinstance(stock, dict) else {"class_path": stock, "init_args": {}}
            arguments = {**stock["init_args"], **given.get("init_args", {})}
            model["optimizer"] = {**stock, **given, "init_args": arguments}
    checks.options("data", data, default_arguments(EnvDataModule))
    known = {k: v for k, v in default_arguments(Trainer).items() if k not in ("seed", "run_dir")}
    if "seed" in trainer or "run_dir" in trainer:
        raise InputError("trainer: give the seed as seed_everything and the folder as run_dir.")
    options.refuse_unknown(trainer, known)
    if data.get("env") is None:
        raise InputError("data.env: is required. Give an id such as Pendulum-v1, or file.py:Name.")
    seed = settings.get("seed_everything", 0)
    if seed is not True and checks.count("seed_everything", seed, 0) >= 2**32:
        raise InputError(f"seed_everything: must be below 2**32, got {seed}.")
    groups = {
        "model": _whole_numbers(model),
        "data": _whole_numbers(data),
        "trainer": {
            k: _importable(k, v) if k in _HOMES else v for k, v in _whole_numbers(trainer).items()
        },
    }
    try:
        with quiet_lightning():
            cli = CommandLine(
                cls, {"seed_everything": seed if seed is True else int(seed), **groups}
            )
    except InputError:
        raise
    except (ArgumentError, TypeError, ValueError, MisconfigurationException) as error:
        # The constructors' own checks explain a wrong value better than its type does.
        EnvDataModule(**data)
        with contextlib.suppress(TypeError, AttributeError):
            cls(**model)
            Trainer(**{key: value for key, value in trainer.items() if key not in _HOMES})
        raise InputError(_condensed(error)) from error
    cli.trainer.as_written = {key: value for key, value in trainer.items() if key in _HOMES}
    return cli


def _refuse_unknown_arguments(cls: type, arguments: Settings) -> None:
    known = default_arguments(cls)
    for key in arguments.keys() - known.keys():
        owners = [
            name for name in ALGORITHMS if key in default_arguments(getattr(lightning_rl, name))
        ]
        advice = f" It belongs to {', '.join(owners)}." if owners else checks.suggestion(key, known)
        raise InputError(f"model.{key}: unknown setting for {cls.__name__}.{advice}")


def _whole_numbers(group: Settings) -> Settings:
    """`1000000.0` serves as a count. The parser turns a whole number back where a float is due."""

    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return [whole(item) for item in value]
        return (
            int(value) if isinstance(value, float) and value.is_integer() and value > 1 else value
        )

    return {key: whole(value) for key, value in group.items()}


def _importable(key: str, value: Any) -> Any:
    """Rewrite Lightning components with the dotted class paths that the parser takes."""
    if isinstance(value, list):
        return [_importable(key, item) for item in value]
    is_name = isinstance(value, str) and (
        key not in ("profiler", "strategy") or value != value.lower()
    )
    if not is_name and not isinstance(value, dict):
        return value
    blank = dict.fromkeys(("class_path", "init_args", "dict_kwargs"))
    fields = checks.options(f"trainer.{key}", {"class_path": value} if is_name else value, blank)
    cls = resolve(f"trainer.{key}", str(fields["class_path"]), _HOMES[key])
    if not inspect.isclass(cls):
        raise InputError(f"trainer.{key}: {fields['class_path']} is not a class.")
    arguments = _whole_numbers(fields["init_args"] or {})
    checks.options(f"trainer.{key}.init_args", arguments, default_arguments(cls))
    for name, parameter in inspect.signature(cls).parameters.items():
        named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if named and parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"trainer.{key}: {cls.__name__} needs `{name}` in its init_args.")
    path = f"{cls.__module__}.{cls.__qualname__}"
    return {"class_path": path, "init_args": arguments, "dict_kwargs": fields["dict_kwargs"] or {}}


def _condensed(error: Exception) -> str:
    """The parser explains every member of a union. Keep the key and the innermost reasons."""
    text = str(error)
    keys = re.findall(r'Parser key "([^"]+)"', text)
    reasons = dict.fromkeys(re.findall(r"Expected an? .*|.*is required.*|.*does not corr.*", text))
    useful = [reason.strip(" -") for reason in reasons if "NoneType" not in reason]
    key = ".".join(dict.fromkeys(keys)) or "settings"
    return f"{key}: {'; '.join(useful[:2]) or first_line(error)}"
