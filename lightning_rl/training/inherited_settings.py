"""What the caller did not set comes from the run that is resumed, or from the policy."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import MixedPrecision

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.cloning import HeldNearData
from lightning_rl.config.comparison import code_name, with_horizon
from lightning_rl.config.instantiation import Builder
from lightning_rl.config.plain_values import Settings
from lightning_rl.config.trust import distrusting, is_stock, vouch_for_names_in
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.storage.checkpoint import SECTION, locate, read_checkpoint
from lightning_rl.training.logs.best_metric import Monitor
from lightning_rl.training.options import checked_precision
from lightning_rl.training.trainer_base import TrainerBase
from lightning_rl.validation import Count, checked

_OF_THE_RUN = (
    *("max_steps", "min_steps", "max_epochs", "min_epochs", "max_episodes", "stop_reward"),
    *("val_check_interval", "checkpoint_interval", "log_every_n_steps", "monitor", "precision"),
)
"""The trainer's other options are objects, or belong to one launch on one machine."""

_OF_CRITICS = (
    "critic_network",
    "activation",
    "gamma",
    "n_critics",
    "share_encoder",
    "share_memory",
)


def take_run_settings(
    trainer: TrainerBase, model: Algorithm, section: Settings, path: Path, trusted: bool
) -> None:
    """Complete the model, the data module and the trainer from a checkpoint's section."""
    saved, data = section["settings"], trainer.datamodule
    take_model_settings(model, section, path, trusted)
    own = with_horizon({"model": model.settings(), "data": data.arguments()}, section["horizon"])
    _complete("data", data, own["data"], saved["data"], path, trusted)
    model.trainer = trainer  # a constructor forgets it
    vars(data)["trainer"] = trainer
    if not trainer.has_seed:
        trainer.seed = saved["seed_everything"]
    own = trainer.run_settings(model, data, None)["trainer"]
    for name, value in trainer.unset(saved["trainer"]).items():
        if name in _OF_THE_RUN and name not in trainer.assigned and value != own[name]:
            _set_option(trainer, name, value)


def take_model_settings(model: Algorithm, section: Settings, path: Path, trusted: bool) -> None:
    """Complete a model, if the checkpoint is one of its class."""
    saved = section["settings"]["model"]
    own = with_horizon({"model": model.settings()}, section["horizon"])["model"]
    if code_name(saved["class_path"]) == code_name(own["class_path"]):
        _complete("model", model, own["init_args"], saved["init_args"], path, trusted)


def take_preprocessing(data: EnvDataModule, preprocessing: Settings) -> None:
    """The settings that change what a policy's step means, though no space shows them."""
    names = ("action_repeat", "stack_padding", "atari")
    saved = {name: preprocessing[name] for name in names if name in preprocessing}
    if isinstance(game := saved.get("atari"), dict):  # only how it is stepped is not the policy's
        saved["atari"] = {key: value for key, value in game.items() if key != "native"}
    if data.has_env:
        own = data.env_config.preprocessing()
        own["atari"] = {k: v for k, v in (own["atari"] or {}).items() if k != "native"}
        trainer = data.trainer
        _complete("data", data, own, saved, None, False)
        data.trainer = trainer


def take_fine_tuning(model: Algorithm, data: EnvDataModule, source: Any, steps: int) -> None:
    """The settings with which a policy from BC or ReBRAC goes on online without a fall."""
    if not isinstance(model, HeldNearData) or hasattr(model, "policy"):
        return
    section = read_checkpoint(path := locate(source))[SECTION]
    saved, own = section["settings"]["model"]["init_args"], model.arguments()
    if (name := code_name(section["settings"]["model"]["class_path"])) not in ("BC", "ReBRAC"):
        return
    usual = {key: saved[key] for key in ("sequence_length", "burn_in") if key in saved}
    if name == "ReBRAC" and model.critic_outputs == 1 and own["critic_network"] is None:
        usual |= {key: saved[key] for key in _OF_CRITICS if key in saved}
        if not is_stock("model.critic_network", _class_path(usual["critic_network"] or "MLP")):
            del usual["critic_network"]  # a user's own has to be named again
        usual["net_arch"] = saved["net_arch"] or section["policy"]["design"]["widths"]
    if data.dataset is not None and model.dataset_fraction != 0:
        start = saved.get("actor_bc_coef", 1.0)
        usual["bc_coef"] = {"start": start, "end": start / 10}
        usual["critic_warmup"] = model.learning_starts + steps // 10
    _complete("model", model, own, usual, path, False)


def _complete(
    group: str, owner: Any, own: Settings, saved: Settings, path: Path | None, trusted: bool
) -> None:
    if taken := {key: value for key, value in owner.unset(saved).items() if value != own[key]}:
        given = {
            group: {k: v for k, v in own.items() if k not in taken},
            "trust_checkpoint": trusted,
        }
        with distrusting(path, {group: taken}, given):
            vouch_for_names_in(type(owner))
            owner.rebuild_with(Builder().build(group, type(owner), taken, dict))


def _set_option(trainer: TrainerBase, name: str, value: Any) -> None:
    if name == "monitor":
        trainer.monitor = Monitor.from_setting(value)
    elif name == "precision":
        mixed: Any = checked_precision(value)
        trainer.picks_precision = mixed == "auto"
        if (
            mixed.endswith("mixed")
            and trainer.precision == "32-true"
            and not trainer.arguments()["plugins"]
        ):
            device = trainer.strategy.root_device.type
            trainer.strategy.precision_plugin = MixedPrecision(mixed, device)
    else:
        setattr(
            trainer, name, checked(name, value, Count) if name == "log_every_n_steps" else value
        )
    trainer.assigned[name] = value


def _class_path(component: Any) -> str:
    return str(component["class_path"] if isinstance(component, dict) else component)
