"""A model with its weights, from a checkpoint and without an environment."""

from pathlib import Path
from typing import Any

import torch

from lightning_rl.config.arguments import default_arguments
from lightning_rl.config.instantiation import revived
from lightning_rl.config.trust import distrusting, vouch_for_names_in
from lightning_rl.envs.matching import require_same_inputs
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.policy.loading import load_weights, named_again
from lightning_rl.storage.checkpoint import SECTION, Checkpoint, each_policy, read_checkpoint
from lightning_rl.storage.size_guard import sized_by


def restored_model(cls: Any, path: Path, trusted: bool, overrides: dict[str, Any]) -> Any:
    """An algorithm of the class `cls`, with the checkpoint's settings but for `overrides`."""
    checkpoint = read_checkpoint(path)
    saved = checkpoint[SECTION]["settings"]["model"]
    arguments = {k: v for k, v in saved["init_args"].items() if k not in overrides}
    if arguments.keys() - default_arguments(cls).keys():
        raise InputError(f"{path} holds a {saved['class_path']}, not a {cls.__name__}.")
    given = {"model": overrides, "trust_checkpoint": trusted}
    for key in overrides.keys() & {"encoder", "actor_network", "critic_network", "memory"}:
        overrides = {**overrides, key: named_again(saved["init_args"].get(key), overrides[key])}
    with torch.random.fork_rng(devices=[]), distrusting(path, {"model": arguments}, given):
        vouch_for_names_in(cls)
        model = cls(**revived(cls, arguments), **overrides)
        restore_weights(model, checkpoint, path)
    return model


def restore_weights(model: Any, checkpoint: Checkpoint, path: Path) -> None:
    """Build an algorithm for the checkpoint's spaces, and give it the weights."""
    if checkpoint[SECTION].get("inherits"):
        model.inherit(checkpoint[SECTION]["policy"], path)
    views = each_policy(checkpoint)
    specs = [EnvSpec.rebuild(view[SECTION]["policy"]["spec"]) for view in views]
    with sized_by(path):
        model.ensure_built(specs[0])
        model.ensure_team(specs[1:])
    load_team(model, checkpoint, path)


def load_team(model: Any, checkpoint: Checkpoint, path: Path) -> None:
    """Give a built algorithm and its teammates their weights."""
    for member, view in zip(model.team, each_policy(checkpoint), strict=True):
        spec = EnvSpec.rebuild(view[SECTION]["policy"]["spec"])
        require_same_inputs(spec, member.policy.spec, "ckpt_path", critic=True)
        load_weights(member, view["state_dict"], path)
