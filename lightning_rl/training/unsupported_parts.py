"""Which of Lightning's parts cannot train an agent, and why. `docs/lightning.md` lists them all."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, callbacks, plugins, profilers
from lightning.pytorch.plugins.environments import XLAEnvironment

from lightning_rl.errors import InputError

_NO_TPU = "is for TPUs, which are not supported. Remove it."
_FLOAT32 = "changes the type of the weights, which must stay float32. Use trainer.precision."
REFUSED: dict[type, str] = {
    callbacks.BatchSizeFinder: "needs a data loader with a batch size. Set model.batch_size.",
    callbacks.GradientAccumulationScheduler: (
        "needs automatic optimization. Raise model.batch_size or model.n_steps."
    ),
    callbacks.LearningRateFinder: (
        "follows the loss, which says little about an agent's return. "
        "Search for model.learning_rate with `tune`."
    ),
    callbacks.ModelPruning: (
        "replaces weights that the policy acts with, so best.ckpt would not load. "
        "Prune the policy after training."
    ),
    callbacks.SpikeDetection: (
        "needs one loss for each batch, and a rollout has many updates. Set model.max_grad_norm."
    ),
    profilers.XLAProfiler: _NO_TPU,
    XLAEnvironment: _NO_TPU,
    plugins.XLAPrecision: _NO_TPU,
    plugins.CheckpointIO: "is a CheckpointIO, which cannot keep saves atomic. Remove it.",
    plugins.BitsandbytesPrecision: _FLOAT32,
    plugins.DoublePrecision: _FLOAT32,
    plugins.HalfPrecision: _FLOAT32,
    plugins.TransformerEnginePrecision: _FLOAT32,
    plugins.DeepSpeedPrecision: "needs the DeepSpeed strategy. Use trainer.precision.",
    plugins.FSDPPrecision: "needs the FSDP strategy. Use trainer.precision.",
}
_PARTLY_IGNORED: dict[type, str] = {
    callbacks.BaseFinetuning: "can freeze weights, but those that it unfreezes are not trained.",
    callbacks.BasePredictionWriter: "is never called, since there is no prediction loop.",
    callbacks.StochasticWeightAveraging: (
        "leaves the learning rate alone, and its average reaches no evaluation or checkpoint. "
        "Use WeightAveraging."
    ),
}
# A method tells the kind, since the `pytorch_lightning` package has base classes of its own.
_METHODS = {"callbacks": "on_fit_start", "logger": "log_metrics", "profiler": "describe"}


def check_class(setting: str, cls: type) -> None:
    """Refuse a class that cannot serve as `callbacks`, `logger`, `profiler` or `plugins`."""
    name = f"trainer.{setting}: {cls.__name__}"
    for refused, reason in REFUSED.items():
        if issubclass(cls, refused):
            raise InputError(f"{name} {reason}")
    if any(base.__module__.startswith("stable_baselines3") for base in cls.__mro__):
        raise InputError(
            f"{name} is written for Stable-Baselines3. Use one of Lightning's in its place: "
            "`_on_step` becomes `on_train_batch_end`, and evaluation and saving are built in."
        )
    if setting in _METHODS and not hasattr(cls, _METHODS[setting]):
        raise InputError(f"{name} is not a Lightning {setting.removesuffix('s')}.")


def checked(setting: str, given: Any) -> list[Any]:
    """None, one part or several, as a list."""
    several = isinstance(given, Iterable) and not isinstance(given, str | dict)
    parts = list(given) if several else [given] if given else []
    for part in parts:
        if isinstance(part, type):
            name = part.__name__
            raise InputError(f"trainer.{setting}: {name} is a class. Pass an object: {name}().")
        check_class(setting, type(part))
    return parts


def check_callbacks(given: list[Any], model: LightningModule) -> list[str]:
    """Refuse callbacks that do not suit a built model. Returns notices about the others."""
    for callback in checked("callbacks", given):
        if isinstance(callback, callbacks.BackboneFinetuning) and not hasattr(model, "backbone"):
            raise InputError(
                f"trainer.callbacks: BackboneFinetuning needs a `backbone`, and "
                f"{type(model).__name__} has none. Fine-tune with --init_from."
            )
    return [
        f"trainer.callbacks: {type(callback).__name__} {reason}"
        for callback in given
        for kind, reason in _PARTLY_IGNORED.items()
        if isinstance(callback, kind)
    ]
