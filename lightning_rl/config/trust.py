"""What a checkpoint may do without the user's word.

A checkpoint is data, and may come from a stranger. While its settings are built, `imports` asks
here before it imports any name, and a name passes only if it is listed below or the user gave it.
"""

import contextlib
import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lightning_rl.errors import InputError
from lightning_rl.validation import checked

_LIGHTNING = "lightning.pytorch"
_NETWORKS = {"lightning_rl": "MLP|Residual|FlashNetwork|RenormMLP", "torch.nn": "Linear"}
STOCK = {
    "model": {"lightning_rl": r"[A-Z]\w+"},
    "model.activation": {"torch.nn": r"\w+"},
    "model.encoder": {"torch.nn": r"\w+"},
    "model.actor_network": _NETWORKS,
    "model.critic_network": _NETWORKS,
    "model.memory": {"lightning_rl": "GRU|LSTM|Transformer|Window"},
    "model.optimizer": {"torch.optim": r"\w+"},
    "data.env": {
        "lightning_rl": "Arm|Quadrotor|Tank",
        "lightning_rl.envs.examples.kuhn_poker": "KuhnPoker",
    },
    "data.wrappers": {
        "gymnasium.wrappers": r"(?!RecordVideo)\w+",  # it writes where its argument says
        "gymnasium.wrappers.vector": r"(?!RecordVideo)\w+",
        "lightning_rl": "SelectObservation",
        "lightning_rl.sb3.unmasked": "Unmasked",
    },
    "trainer.callbacks": {f"{_LIGHTNING}.callbacks": r"\w+", "lightning_rl": "EvaluationVideo"},
    "trainer.logger": {f"{_LIGHTNING}.loggers": "(CSV|TensorBoard)Logger"},  # no tracker
    "trainer.plugins": {
        f"{_LIGHTNING}.plugins.environments": r"\w+",
        f"{_LIGHTNING}.plugins": "(Mixed)?Precision",
    },
    "trainer.profiler": {
        f"{_LIGHTNING}.profilers": "(Simple|Advanced|PassThrough|PyTorch)Profiler"
    },
    "trainer.strategy": {f"{_LIGHTNING}.strategies": "(DDP|SingleDevice)Strategy"},
}
"""The classes that a checkpoint may name for each setting. A bare name is in the first module."""

_GAME = re.compile(r"(pettingzoo\.(classic|butterfly|sisl)|mpe2)\.\w+_v\d+:(parallel_|raw_)?env")
_FOLDERS = ("dirpath", "save_dir")
# A name that stays inside the folder that it is joined to, whatever fills its `{metric:.2f}`.
_RELATIVE_NAME = re.compile(
    r"(?!/|.*\.\.)([^\\:$~{}\0]|(?<=\d):|\{\w[\w/ -]*(:0?\d{0,2}(\.\d)?[defg]?)?\})*", re.DOTALL
)
_CLASS_PATH = re.compile(r".+[.:][^\W\d]\w*|[^:]+:.+-v\d+")


class _Suspicion:
    """The checkpoint that is being built, and the texts that the user has vouched for."""

    def __init__(self, path: Path, settings: Any, given: Any) -> None:
        self.path, self.settings = path, settings
        self.given = {(key.rpartition(".")[2], text) for key, text in _texts(given, "")}
        self.names = {text for _, text in self.given}

    def refusal(self, claim: str, found: Mapping[str, str]) -> InputError:
        listing = "".join(f"\n  {key}: {text}" for text, key in found.items())
        return InputError(
            f"{self.path} {claim}:{listing}\n"
            "If you trust the file, pass --trust_checkpoint (trust_checkpoint=True in Python). "
            "Or name that yourself, for example with --config and the run's config.yaml."
        )


_current: ContextVar[_Suspicion | None] = ContextVar("suspicion", default=None)


@contextlib.contextmanager
def distrusting(path: Path | None, settings: Any, given: Mapping[str, Any]) -> Iterator[None]:
    """Build `settings`, of which the user gave only `given` and the rest is from `path`, if any."""
    trusted = checked("trust_checkpoint", given.get("trust_checkpoint") or False, bool)
    token = _current.set(None if trusted or path is None else _Suspicion(path, settings, given))
    try:
        yield
    finally:
        _current.reset(token)


def permit_import(setting: str, name: str) -> None:
    """Refuse a name that is neither stock nor the user's own. The message lists the others too."""
    suspicion = _current.get()
    if suspicion is None or name in suspicion.names or is_stock(setting, name):
        return
    found = foreign_names(suspicion.settings)
    others = {text: key for text, key in found.items() if text not in suspicion.names}
    raise suspicion.refusal("names code that loading it would import", {name: setting, **others})


def foreign_names(settings: Any) -> dict[str, str]:
    """Texts that look like names of code that is not stock, with their settings. For messages."""
    return {
        text: key
        for key, text in _texts(settings, "")
        if _CLASS_PATH.fullmatch(text)
        and not key.endswith((*_FOLDERS, "default_root_dir", "init_from", "data.dataset"))
        and not text.endswith(".ckpt")
        and (".dataset." not in f".{key}" or (key.endswith("reward") and ":" in text))
        and not any(is_stock(known, text) for known in STOCK)
    }


def vouch_for_names_in(cls: type) -> None:
    """A class that the user has named may name more code in its own constructor."""
    suspicion = _current.get()
    for init in (vars(base).get("__init__") for base in cls.__mro__):
        if suspicion is not None and inspect.isfunction(init):
            written = [init.__code__.co_consts, init.__defaults__, init.__kwdefaults__]
            suspicion.names |= {text for _, text in _texts(written, "")}


def is_users(name: str, value: Any) -> bool:
    """Whether the user gave this text for a setting of this name, or trusts the checkpoint."""
    suspicion = _current.get()
    return suspicion is None or (name, str(value)) in suspicion.given


def chose_folder(setting: str, arguments: Mapping[str, Any]) -> bool:
    """Whether the checkpoint chose the folder of a callback, logger or profiler.

    Such a part has to write inside the run's folder. Its other text from the checkpoint may become
    a file's name, so it is refused unless it is a relative one.
    """
    suspicion, chosen = _current.get(), False
    for key, text in _texts(arguments, setting):
        name = key.rpartition(".")[2]
        if suspicion is None or is_users(name, text):
            continue
        chosen |= name in _FOLDERS
        if name not in _FOLDERS and not _RELATIVE_NAME.fullmatch(text):
            raise suspicion.refusal("names a place outside the run's folder", {text: key})
    return chosen


def is_stock(setting: str, name: str) -> bool:
    """Whether a checkpoint may name this class for this setting."""
    if setting == "data.env" and _GAME.fullmatch(name):
        return True
    homes = STOCK.get(setting, {})
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    module = module or next(iter(homes), "")
    if module not in homes or not re.fullmatch(homes[module], attribute, re.IGNORECASE):
        return False
    if attribute == name:  # a bare name is only ever looked up among the module's classes
        return True
    target = getattr(importlib.import_module(module), attribute, None)
    return inspect.isclass(target) and target.__module__.split(".")[0] == module.split(".")[0]


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str):
        yield key, value
