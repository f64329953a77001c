"""Bringing a checkpoint of an earlier format up to date, in memory. The file stays as it is."""

import copy
import itertools
import re
from typing import Any

_CRITIC_LAYER = re.compile(r"((?:target_critics\.copy|critics)\.network\.(\d+))\.(.+)")


def migrate(checkpoint: dict[str, Any], version: int) -> None:
    """Rewrite `checkpoint`, which has the format `version`."""
    if version < 2:
        _separate_critic_activations(checkpoint)


def _separate_critic_activations(checkpoint: dict[str, Any]) -> None:
    """In format 1, all critics shared an activation's parameters, such as PReLU's slope.

    Now each has its own, which starts as a copy, with its optimizer's moments.
    """
    weights = checkpoint["state_dict"]
    sources: dict[str, str] = {}  # each new key's old one, in the order of the new parameters
    for layer, group in itertools.groupby(weights, _activation_of):
        keys = list(group)
        if layer is None:
            sources |= {key: key for key in keys}
            continue
        for member in range(len(weights["critics.network.0.weight"])):
            sources |= {key.replace(layer, f"{layer}.members.{member}", 1): key for key in keys}
    if list(sources) == list(weights):
        return
    checkpoint["state_dict"] = {key: weights[old].clone() for key, old in sources.items()}
    critics = [key for key in weights if key.startswith("critics.")]
    optimizers = checkpoint.get("optimizer_states", [])
    for optimizer in [one for one in optimizers if one["param_groups"][0].get("name") == "critic"][
        :1
    ]:
        (group,) = optimizer["param_groups"]
        order = [critics.index(old) for old in sources.values() if old in critics]
        order += group["params"][len(critics) :]  # the encoder's
        state = optimizer["state"]
        optimizer["state"] = {i: copy.deepcopy(state[k]) for i, k in enumerate(order) if k in state}
        group["params"] = list(range(len(order)))


def _activation_of(key: str) -> str | None:
    """A critic's layers alternate, so those at odd places are the activations."""
    found = _CRITIC_LAYER.fullmatch(key)
    return found[1] if found and int(found[2]) % 2 else None
