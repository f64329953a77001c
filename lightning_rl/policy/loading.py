"""A policy from a checkpoint, without its learner or its environment."""

import os
from pathlib import Path
from typing import Any

import torch

from lightning_rl.config.imports import resolve
from lightning_rl.config.trust import distrusting
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError, summary
from lightning_rl.networks.description import rebuild_layers
from lightning_rl.policy.design import PolicyDesign
from lightning_rl.policy.policy import Policy
from lightning_rl.storage.checkpoint import (
    SECTION,
    Checkpoint,
    each_policy,
    locate,
    read_checkpoint,
)
from lightning_rl.storage.size_guard import sized_by

_CODE = ("encoder", "activation", "actor_network", "memory")


def load_policy(
    path: str | os.PathLike[str],
    device: str | torch.device = "cpu",
    trust_checkpoint: bool = False,
    encoder: Any = None,
    activation: Any = None,
    actor_network: Any = None,
    memory: Any = None,
    agent: str | None = None,
) -> Policy:
    """Load a trained policy.

    Args:
        path: A checkpoint, or a run folder for its `best.ckpt`.
        device: Where the networks run.
        trust_checkpoint: Import a custom encoder, activation or network that the checkpoint names.
        encoder: The custom encoder, named again. The saved `init_args` still apply.
        activation: The custom activation, named again.
        actor_network: The custom network, named again. The saved `init_args` still apply.
        memory: The custom memory, likewise.
        agent: In a game, whose policy. It then takes that agent's own observation.
    """
    file = locate(path)
    named = dict(zip(_CODE, (encoder, activation, actor_network, memory), strict=True))
    return agents_policy(read_checkpoint(file), file, trust_checkpoint, named, agent).to(device)


def agents_policy(
    checkpoint: Checkpoint, path: Path, trusted: bool, named: dict[str, Any], agent: Any
) -> Policy:
    """A checkpoint's ordinary policy. Of a game, it is that of an agent, or of a policy's name."""
    views, agent = each_policy(checkpoint), None if agent is None else str(agent)
    seats = [view[SECTION]["policy"]["spec"].get("seats") for view in views]
    if agent is not None and not seats[0]:
        raise InputError(f"agent: {path} holds no game's policy, so leave it out.")
    if agent is not None or len(views) > 1:
        names = [[*one["agents"], one["policy"]] for one in seats]
        if not (views := [view for view, own in zip(views, names, strict=True) if agent in own]):
            known = ", ".join(dict.fromkeys(name for own in names for name in own))
            raise InputError(f"agent: {path} holds the policies of {known}. Name one, not {agent}.")
    return restore_policy(views[0], path, trusted, named).seated(agent)


def restore_team(
    checkpoint: Checkpoint, path: Path, trusted: bool, named: dict[str, Any]
) -> list[Policy]:
    """Every policy of a checkpoint, as it was trained."""
    return [restore_policy(view, path, trusted, named) for view in each_policy(checkpoint)]


def restore_policy(
    checkpoint: Checkpoint, path: Path, trusted: bool, named: dict[str, Any]
) -> Policy:
    """Build the policy of a loaded checkpoint. `named` holds the code that the user named again."""
    description = checkpoint[SECTION]["policy"]
    design = dict(description["design"])
    again = {key: named[key] for key in _CODE if named.get(key) is not None}
    for key, value in again.items():
        design[key] = named_again(design.get(key), value)
    given = {"model": named, "trust_checkpoint": trusted}
    with torch.random.fork_rng(devices=[]), distrusting(path, {"model": design}, given):
        if description.get("needs_learner") and not again.keys() & {"actor_network"}:
            saved = checkpoint[SECTION]["settings"]["model"]["class_path"]
            learner = resolve("model", named.get("class_path") or saved)
            team = learner.load_from_checkpoint(path, "cpu", trusted, **again).team
            whole: Policy = team[checkpoint[SECTION].get("place", 0)].policy
            return whole.eval()
        try:
            with sized_by(path):
                policy = Policy(EnvSpec.rebuild(description["spec"]), PolicyDesign(**design))
                if "layers" in description and "actor_network" not in again:
                    policy.actor.network = rebuild_layers(description["layers"])
        except InputError:
            raise
        except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
            raise InputError(f"{path} describes no policy: {summary(error)}") from error
    weights = checkpoint["state_dict"]
    own = {k.removeprefix("policy."): v for k, v in weights.items() if k.startswith("policy.")}
    load_weights(policy, own, path)
    return policy.eval()


def named_again(saved: Any, given: Any) -> Any:
    """A class that the user names again, with its saved `init_args` unless it has its own."""
    keeps_arguments = isinstance(saved, dict) and given is not None and not isinstance(given, dict)
    return {**saved, "class_path": given} if keeps_arguments else given


def load_weights(module: torch.nn.Module, weights: dict[str, torch.Tensor], path: Path) -> None:
    """Load all of a module's weights, or name the first that does not fit."""
    own = module.state_dict()
    for name in sorted(own.keys() | weights.keys()):
        here, saved = (tuple(x[name].shape) if name in x else "absent" for x in (own, weights))
        if here != saved:
            raise InputError(
                f"{path} does not fit these networks: {name} is {saved} there and {here} here. "
                "Use the algorithm, networks and normalization that it was trained with."
            )
    module.load_state_dict(weights)
