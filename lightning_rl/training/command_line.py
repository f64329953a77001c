"""From layers of settings to a model, a data module and a trainer, through LightningCLI."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lightning_rl
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.evaluator import Evaluator
from lightning_rl.config import merging, trust, unknown_names
from lightning_rl.config.arguments import default_arguments, meanings
from lightning_rl.config.comparison import code_name
from lightning_rl.config.config_file import parse_yaml
from lightning_rl.config.imports import resolve
from lightning_rl.config.instantiation import Builder
from lightning_rl.config.merging import Assignment, blamed_on
from lightning_rl.config.plain_values import ALGORITHMS, Settings
from lightning_rl.config.sb3_inputs import refuse_sb3_file, refuse_sb3_object
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError, notice
from lightning_rl.experience.rule_policy import Rule
from lightning_rl.paths import user_path
from lightning_rl.policy.loading import restore_team
from lightning_rl.process_state import left_as_found
from lightning_rl.storage.checkpoint import SECTION, locate, read_checkpoint
from lightning_rl.training.options import Seed
from lightning_rl.training.resuming import ResumeSource
from lightning_rl.training.silenced_advice import quiet_lightning
from lightning_rl.training.suggesting import suggestion_for
from lightning_rl.training.trainer import Trainer
from lightning_rl.validation import Count, checked

_USAGE = "%(prog)s [--config FILE] [--SETTING VALUE ...]"
_DESCRIPTION = "Every setting of this algorithm, its data and the trainer. See also `fit --help`."


class CommandLine(LightningCLI):
    """Seeds the run and instantiates its classes, or with `["--help"]` describes their settings.

    Settings arrive as values. Lightning's parser would read each string in them as YAML again,
    and import the names that it finds there, so they do not pass through it.
    """

    model: Evaluator
    datamodule: EnvDataModule
    trainer: Trainer
    config: Any

    def __init__(
        self,
        model_class: type[Evaluator],
        settings: Settings | list[str],
        trainer: Trainer | None = None,
    ) -> None:
        self._describes, self._ready = isinstance(settings, list), trainer
        self._algorithm: Any = model_class
        with quiet_lightning(), left_as_found():  # the trainer is given the seed, and seeds its run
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
                    "prog": "lightning-rl fit",
                    "usage": _USAGE,
                    "description": _DESCRIPTION,
                },
            )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--seed_everything", type=int, default=0, help="The run's seed.")

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if self._describes:
            parser.add_class_arguments(self._algorithm, "model", fail_untyped=False)
            parser.add_class_arguments(EnvDataModule, "data", fail_untyped=False)
            parser.add_class_arguments(Trainer, "trainer", skip={"seed", "run_dir"})
            for action in parser._actions:  # argparse has no public list of them
                group, _, name = action.dest.partition(".")
                if group == "model" and not action.help:  # a subclass that changes only a default
                    action.help = meanings(self._algorithm).get(name)
                # The parser's own options mean otherwise here.
                if {*action.option_strings} & {"--model", "--data", "--trainer", "--print_config"}:
                    action.help = argparse.SUPPRESS

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args) if self._describes else {**args}
        seed = self.config.setdefault("seed_everything", 0)
        seed = parse_yaml(seed, "seed_everything") if isinstance(seed, str) else seed
        self.config["seed_everything"] = seed is True or checked("seed_everything", seed, Seed)

    def instantiate_classes(self) -> None:
        data, builder = self.config["data"], Builder()
        self.datamodule = builder.build("data", EnvDataModule, data)
        self.model = builder.build("model", self._algorithm, self.config["model"]["init_args"])
        self.trainer = self._ready or self._build_trainer(self.config["trainer"])

    def _build_trainer(self, given: Settings) -> Trainer:
        options, builder = dict(given), Builder()
        for key in ("profiler", "strategy"):  # in lower case, these are Lightning's keywords
            if isinstance(given.get(key), str) and given[key] != given[key].lower():
                options[key] = {"class_path": given[key]}
        if not trust.is_users("default_root_dir", given.get("default_root_dir")):
            options.pop("default_root_dir", None)
        trainer: Trainer = builder.build("trainer", Trainer, options, self._make_trainer)
        trainer.confined = builder.confined
        trainer.as_written = {
            key: value
            for key, value in given.items()
            if f"trainer.{key}" in trust.STOCK or key not in options
        }
        return trainer

    def _make_trainer(self, **options: Any) -> Any:
        self.config_init: Any = {"trainer": {"callbacks": None, **options}}
        return self.instantiate_trainer(seed=self.config["seed_everything"])


class Job:
    """A run as its settings describe it. Creating one checks them, and writes nothing.

    Args:
        assignments: From config files and flags, in rising precedence.
        name: Of the folder under which a new run goes.
        trainer: One built from the same `trainer` settings, for a job that is only checked.
    """

    def __init__(
        self,
        assignments: Sequence[Assignment],
        name: str | None = None,
        trainer: Trainer | None = None,
    ) -> None:
        self.assignments = assignments
        with blamed_on(assignments):
            settings = given = merging.merge(assignments)
            paths = [given.get(key) for key in ("ckpt_path", "init_from", "run_dir")]
            self.ckpt_path, self.init_from, run_dir = (p if p is None else str(p) for p in paths)
            self._trusted = given.get("trust_checkpoint") is True
            origin = ResumeSource.find(self.ckpt_path, run_dir)
            base = origin.checkpoint
            if base is None and self.init_from and given["model"]["class_path"] is None:
                base = locate(self.init_from)  # with no algorithm named, its settings serve too
            if base is not None:
                saved = read_checkpoint(base)[SECTION]["settings"]
                settings = merging.merge(merging.over_saved(saved, assignments))
                _refuse_other_algorithm(saved, settings, base)
            unknown_names.refuse_typos(settings)
            if settings["model"]["class_path"] is None and settings["data"].get("env"):
                settings = merging.merge([*_suggested(settings), *assignments])
            with trust.distrusting(base, settings, given):
                cls = model_class(settings["model"]["class_path"])
                trust.vouch_for_names_in(cls)
                arguments = settings["model"]["init_args"]
                unknown_names.refuse_unknown(
                    "model", arguments, default_arguments(cls), cls.__name__
                )
                _complete_optimizer(cls, arguments)
                cli = CommandLine(cls, settings, trainer)
        assert isinstance(cli.model, Algorithm)
        self.model = cli.model
        self.data, self.trainer = cli.datamodule, cli.trainer
        self.trainer.run_dir = run_dir and user_path(run_dir)
        self.trainer.run_name = name
        root = self.trainer.as_written.get("default_root_dir", "checkpoints")
        if origin.folder is None and root != "checkpoints":
            notice(
                f"The fork goes under checkpoints, since only the checkpoint names {root}. "
                "Give --run_dir or --trainer.default_root_dir to choose the place."
            )

    def settings(self) -> Settings:
        """Every setting, defaults included."""
        return self.trainer.run_settings(self.model, self.data, self.init_from)

    def fit(self) -> None:
        """Train."""
        with blamed_on(self.assignments):
            self.trainer.fit(self.model, self.data, self.ckpt_path, self.init_from, self._trusted)


def load_for_evaluation(assignments: Sequence[Assignment]) -> CommandLine:
    """A checkpoint's policy, with its environment. Its learner and callbacks are not imported."""
    with blamed_on(assignments):
        given = merging.merge(assignments)
        if given.get("ckpt_path") is None:
            raise InputError("--ckpt_path: is required. Give a checkpoint or a run folder.")
        path = locate(str(given["ckpt_path"]))
        checkpoint = read_checkpoint(path)
        saved = checkpoint[SECTION]["settings"]
        data = {**saved["data"], "eval_episodes": saved["data"].get("eval_episodes") or 10}
        if data.get("env") is None:  # it learned from a dataset, which says how that was recorded
            recorded = EnvSpec.rebuild(checkpoint[SECTION]["policy"]["spec"]).preprocessing
            data |= {key: value for key, value in recorded.items() if value is not None}
        if isinstance(data.get("dataset"), dict):  # evaluation need not import a table's reward
            data["dataset"] = {**data["dataset"], "reward": None}
        kept = {"seed_everything": saved.get("seed_everything", 0), "data": data}
        settings = merging.as_evaluated(merging.over_saved(kept, assignments))
        settings["model"] = {"class_path": None, "init_args": {}}
        unknown_names.refuse_typos(settings)
        design = {"model": checkpoint[SECTION]["policy"]["design"]}
        with trust.distrusting(path, [settings, design], given):
            cli = CommandLine(Evaluator, settings)
        trusted, model = given.get("trust_checkpoint", False), given["model"]
        named = {"class_path": model["class_path"], **model["init_args"]}
        cli.model.policy, *others = restore_team(checkpoint, path, trusted, named)
        cli.datamodule.game.trust(trusted)
        cli.model.teammates = [Evaluator(policy) for policy in others]
        unknown_names.say_unused(checkpoint[SECTION], assignments)
        return cli


def load_baseline(name: str, assignments: Sequence[Assignment]) -> CommandLine:
    """A rule, with the environment and the seed that the settings give."""
    with blamed_on(assignments):
        given = merging.merge(assignments)
        if given.get("ckpt_path") is not None:
            raise InputError("--policy: takes the place of --ckpt_path. Give one of the two.")
        settings = {**merging.as_evaluated(assignments), "trainer": {}}
        settings["model"] = {"class_path": None, "init_args": {}}
        settings["data"]["eval_episodes"] = settings["data"].get("eval_episodes") or 10
        unknown_names.refuse_typos(settings)
        cli = CommandLine(Evaluator, settings)
        refuse_sb3_file(Path(name))
        cli.model.baseline = Rule(resolve("--policy", name))
        return cli


def model_class(name: Any) -> type[Algorithm]:
    """A built-in algorithm by its name in any letter case, or a user's by its class path."""
    if name is None:
        raise InputError(
            f"model: is required. Give --config, or --model with one of {', '.join(ALGORITHMS)}."
        )
    bundled = unknown_names.bundled_algorithm(name)
    found = getattr(lightning_rl, bundled) if bundled else resolve("model", name)
    refuse_sb3_object(found)
    if not inspect.isclass(found) or not issubclass(found, Algorithm):
        raise InputError(f"model: {name} is not a subclass of an algorithm of lightning_rl.")
    return found


def _suggested(given: Settings) -> list[Assignment]:
    data = Builder().build("data", EnvDataModule, given["data"])
    steps = checked("trainer.max_steps", given["trainer"].get("max_steps"), Count | None)
    settings, reason = suggestion_for(data, steps)
    notice(reason)
    return merging.from_mapping(settings, "the chosen model")


def _refuse_other_algorithm(saved: Settings, settings: Settings, path: Path) -> None:
    old = code_name(str(saved["model"].get("class_path")))
    new = unknown_names.bundled_algorithm(settings["model"]["class_path"])
    if new and old != new and old in ALGORITHMS:
        raise InputError(f"model: is {new}, but {path} holds a run of {old}. Start a new run.")


def _complete_optimizer(cls: type, arguments: Settings) -> None:
    """Where only the optimizer's arguments were set, they go over those of the default one."""
    if isinstance(given := arguments.get("optimizer"), dict) and "class_path" not in given:
        stock = default_arguments(cls).get("optimizer")
        stock = stock if isinstance(stock, dict) else {"class_path": stock, "init_args": {}}
        merged = {**stock["init_args"], **given.get("init_args", {})}
        arguments["optimizer"] = {**stock, **given, "init_args": merged}
