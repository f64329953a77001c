"""Bringing what an earlier format stored up to date, in memory. The files stay as they are."""

import copy
import itertools
import re
from typing import Any

import numpy as np

_STICKY = "repeat_action_probability"
_FORMER_DEFAULTS = {
    ("model", "init_args", "sde_sample_freq"): -1,
    ("model", "init_args", "ent_coef"): "auto",
    ("model", "init_args", "critic_bc_coef"): 0.01,
    ("data", "normalize_obs"): False,
    ("data", "normalize_reward"): False,
    ("data", "atari", _STICKY): 0,
}
_GAME = re.compile(r"ALE/|(NoFrameskip|Deterministic)-v\d")
_LSTM_KEYS = {
    "policy.encoder.": "policy.encoder.encoder.",
    "policy.memory.lstm.": "policy.encoder.memory.cells.",
    "own_critic_encoder.": "own_critic_encoder.encoder.",
    "critic_memory.lstm.": "own_critic_encoder.memory.cells.",
}
_CRITIC_ORDER = {"own_critic_encoder": 0, "critic_memory": 1}
_CRITIC_LAYER = re.compile(r"((?:target_critics\.copy|critics)\.network\.(\d+))\.(.+)")


def migrate(checkpoint: dict[str, Any], version: int) -> None:
    """Rewrite `checkpoint`, which has the format `version`."""
    if version < 2:
        _separate_critic_activations(checkpoint)
    section = checkpoint["lightning_rl"]
    _move_lstms_into_encoders(checkpoint)
    for weights in (
        checkpoint["state_dict"],
        *(x["weights"] for x in section.get("teammates", ())),
    ):
        _state_epsilons(weights)
    if version < 3:
        data, spec = section["settings"]["data"], section["policy"]["spec"]
        spec["is_strict"] = False  # or a run under NormalizeReward could not go on
        section.get("progress", {})["route"] = "default"
        for rank in section.get("progress", {}).get("ranks", ()):
            rank["learner"]["updater"].setdefault("rates", [])
            _flatten_states(rank["collector"] or {}, rank["learner"]["carried"])
        if spec["preprocessing"].get("atari") and data.get("env"):
            data["atari"] = data.get("atari") or True  # whatever the game's id looks like
    migrate_settings(section["settings"], version)


def migrate_settings(settings: dict[str, Any], version: int) -> None:
    """Rewrite a run's settings, so that they mean what they meant in the format `version`."""
    if version < 2 and str(settings["model"]["class_path"]).rpartition(".")[2] == "SAC":
        settings["model"]["init_args"].setdefault("sde_sample_freq", -1)
    if version < 3:
        _state_former_defaults(settings["data"])


def with_former_defaults(
    wanted: dict[str, Any], stated: dict[str, Any], saved: dict[str, Any]
) -> dict[str, Any]:
    """A study's `wanted` settings, where its `saved` run may have a default that has changed."""
    wanted = copy.deepcopy(wanted)
    for (*path, name), former in _FORMER_DEFAULTS.items():
        own, given, stored = (_section(one, path) for one in (wanted, stated, saved))
        if name not in given and stored.get(name) == former:
            own[name] = former
    return wanted


def _section(settings: Any, path: list[str]) -> dict[str, Any]:
    for key in path:
        settings = found if isinstance(found := settings.get(key), dict) else {}
    return settings


def _state_former_defaults(data: dict[str, Any]) -> None:
    """Until format 3, no game was sticky by default, and no dataset's environment was compared."""
    for name, value in {"clip_obs": 10.0, "norm_obs_keys": None, "stack_padding": "reset"}.items():
        data.setdefault(name, value)
    game, names = data.get("atari"), f"{data.get('env')} {data.get('eval_env')}"
    is_ram = (data.get("env_kwargs") or {}).get("obs_type") == "ram"
    if game or (game is None and _GAME.search(names) and not is_ram):
        sticky = (data.get("env_kwargs") or {}).get(_STICKY, 0.0)
        data["atari"] = {_STICKY: sticky, **(game if isinstance(game, dict) else {})}
    if data.get("dataset"):
        data.setdefault("check_dataset_env", False)


def _flatten_states(collector: dict[str, Any], carried: dict[str, Any]) -> None:
    """Until format 3, an LSTM's state was a pair, and only tensor environments said `anew`."""
    if collector:
        pair = collector.pop("lstm")
        state = pair and np.stack([np.asarray(x) for x in pair]).transpose(2, 0, 1, 3)
        collector["state"] = None if state is None else state.reshape(len(state), -1)
        collector.setdefault("chosen", None)
        collector.setdefault("anew", False)
    if (state := carried.get(".critic_state")) is not None:
        carried[".critic_state"] = state.reshape(len(state), -1)


def _state_epsilons(weights: dict[str, Any]) -> None:
    """A normalizer that does not say what it adds to a variance adds 1e-8."""
    for key in [key for key in weights if key.endswith("normalizer.count")]:
        weights.setdefault(f"{key.removesuffix('count')}epsilon", weights[key].new_tensor(1e-8))


def _move_lstms_into_encoders(checkpoint: dict[str, Any]) -> None:
    """Where a design has `lstm_size`, an LSTM stood beside its encoder, or after the critic."""
    design, old = checkpoint["lightning_rl"]["policy"]["design"], checkpoint["state_dict"]
    sizes = {"size": design.pop("lstm_size", 0), "layers": design.pop("lstm_layers", 1)}
    if not sizes["size"]:
        return
    design["memory"] = {"class_path": "LSTM", "init_args": sizes}
    design["previous_action"] = design["memory_bypass"] = False
    names = {key: _renamed(key) for key in old}
    checkpoint["state_dict"] = new = {names[key]: x for key, x in old.items()}
    if not any(key.startswith("critic_memory.") for key in old):
        return
    if not any(key.startswith("own_critic_encoder.") for key in old):
        shared = [key for key in new if key.startswith("policy.encoder.encoder.")]
        new |= {key.replace("policy.encoder", "own_critic_encoder", 1): new[key] for key in shared}
    for optimizer in checkpoint.get("optimizer_states", [])[:1]:
        state, places = optimizer["state"], optimizer["param_groups"][-1]["params"]
        moments: list[Any] = [
            max(state.get(i, {}).values(), key=lambda x: x.ndim, default=None) for i in places
        ]
        if any(x is None for x in moments):
            continue
        keys = (key for key in old if not key.startswith("policy."))  # buffers have no moments
        owners = [next(key for key in keys if old[key].shape == x.shape) for x in moments]
        ranks = [_CRITIC_ORDER.get(key.partition(".")[0], 2) for key in owners]
        order = [place for _, place in sorted(zip(ranks, places, strict=True))]
        optimizer["state"] = state | {i: state[k] for i, k in zip(places, order, strict=True)}


def _renamed(key: str) -> str:
    found = (key.replace(old, new, 1) for old, new in _LSTM_KEYS.items() if key.startswith(old))
    return next(found, key)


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
