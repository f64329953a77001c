"""No setting is ignored: a name that nothing takes is refused, and an unused one is named."""

import ast
import functools
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from lightning_rl.config.comparison import learning_settings, with_horizon
from lightning_rl.config.merging import Assignment, merge, over_saved
from lightning_rl.config.plain_values import ALGORITHMS, Settings
from lightning_rl.errors import InputError, notice
from lightning_rl.validation import choice, suggestion

REFUSED = {
    "gradient_clip_val": "Use model.max_grad_norm or model.max_grad_value.",
    "gradient_clip_algorithm": "Use model.max_grad_norm or model.max_grad_value.",
    "accumulate_grad_batches": "Raise model.batch_size or model.n_steps.",
    "check_val_every_n_epoch": "Use trainer.val_check_interval, in steps.",
    "limit_train_batches": "Use trainer.max_steps.",
    "fast_dev_run": "Use a small trainer.max_steps.",
    "overfit_batches": "Use a small model.buffer_size.",
    "limit_val_batches": "Use data.eval_episodes.",
    "limit_test_batches": "Use validate, with data.eval_episodes.",
    "limit_predict_batches": "Use load_policy() and its predict().",
    "num_sanity_val_steps": "The environments are checked before training in any case.",
    "reload_dataloaders_every_n_epochs": "Every batch is newly collected.",
    "use_distributed_sampler": "Each rank collects its own experience.",
    "sync_batchnorm": "Use LayerNorm in the encoder.",
    "inference_mode": "Evaluation always runs without gradients.",
    "enable_autolog_hparams": "The run's config.yaml holds the settings.",
    "barebones": "Use logger, enable_checkpointing and enable_progress_bar.",
    "model_registry": "Upload the run's best.ckpt from a callback.",
}
"""Lightning's trainer options that cannot apply to an agent, with what to use instead."""

_PART_OF_POLICY = re.compile(
    r"model(\.(?!encoder$|activation$|actor_network$|memory$).*)?|data\.(norm.*|clip_obs|.*_only)"
)
_ONLY_FOR_FIT = re.compile(
    r"trainer\.((max|min)_.*|.*_interval|log_every_n_steps|monitor|stop_reward|compile|enable_checkpointing)"
    r"|data\.(resume_env|curriculum.*)"
)
_SOURCES = ("algorithms/*.py", "data/data_module.py", "training/trainer.py")


def bundled_algorithm(name: object) -> str | None:
    """The algorithm that a bare name means, in any letter case. None for a class path."""
    if isinstance(name, str) and name.startswith("lightning_rl.") and name[13:] in ALGORITHMS:
        return name[13:]
    if isinstance(name, str) and {".", ":"} & set(name):
        return None
    bare = "".join(filter(str.isalnum, name)) if isinstance(name, str) else name
    return choice("model", bare, ALGORITHMS)


def refuse_typos(settings: Settings) -> None:
    """Check the names for the bundled classes, without the seconds that importing torch takes."""
    model = settings["model"]
    if model["class_path"] is not None and (name := bundled_algorithm(model["class_path"])):
        refuse_unknown("model", model["init_args"], bundled_settings(name), name)
    if {"seed", "run_dir"} & settings["trainer"].keys():
        raise InputError("trainer: give the seed as seed_everything and the folder as run_dir.")
    refuse_unknown("data", settings["data"], bundled_settings("EnvDataModule"))
    refuse_unknown("trainer", settings["trainer"], bundled_settings("Trainer"))


def refuse_unknown(
    group: str, given: Iterable[str], known: Collection[str], algorithm: str | None = None
) -> None:
    """Refuse the first name that is not known, with the nearest one or with where it belongs."""
    for name in (name for name in given if name not in known):
        if group == "trainer" and name in REFUSED:
            raise InputError(f"trainer.{name}: does not apply here. {REFUSED[name]}")
        owners = [one for one in ALGORITHMS if algorithm and name in bundled_settings(one)]
        advice = f" It belongs to {', '.join(owners)}." if owners else suggestion(name, known)
        raise InputError(
            f"{group}.{name}: unknown setting{f' for {algorithm}' if algorithm else ''}."
            + (advice or f" `fit --model {algorithm or 'SAC'} --help` lists the settings.")
        )


def say_unused(section: Settings, assignments: Sequence[Assignment]) -> None:
    """Name the settings that cannot apply to a trained policy, unless they repeat its own."""
    saved, horizon = section["settings"], section.get("horizon", 1)
    wanted = with_horizon(merge(over_saved(saved, assignments)), horizon)
    before, after = learning_settings(saved), learning_settings(wanted)
    unused = [
        key
        for key, value in after.items()
        if _PART_OF_POLICY.fullmatch(key) and (key not in before or before[key] != value)
    ]
    unused += [
        one.key for one in assignments if not one.source and _ONLY_FOR_FIT.fullmatch(one.key)
    ]
    if unused:
        notice(f"Not used, since the checkpoint's policy is already trained: {', '.join(unused)}.")


@functools.cache
def bundled_settings(name: str) -> tuple[str, ...]:
    """The arguments of one of the package's classes and of its bases, read from the source."""
    if (cls := _classes().get(name)) is None:
        return ()
    inherited = [key for base in cls.bases for key in bundled_settings(ast.unparse(base))]
    for node in cls.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            own = [argument.arg for argument in (*node.args.args[1:], *node.args.kwonlyargs)]
            passes_on = node.args.kwarg is not None and node.args.kwarg.arg == "kwargs"
            return tuple(dict.fromkeys(own + inherited if passes_on else own))
    return tuple(inherited)


@functools.cache
def _classes() -> dict[str, ast.ClassDef]:
    paths = [path for pattern in _SOURCES for path in Path(__file__).parents[1].glob(pattern)]
    nodes = [node for path in paths for node in ast.parse(path.read_bytes()).body]
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
