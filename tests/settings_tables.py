"""The manual's tables of settings, from the signatures: `python -m tests.settings_tables`."""

import inspect
import re

import lightning_rl
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.cloning import HeldNearData
from lightning_rl.algorithms.critics import CriticSettings
from lightning_rl.config.arguments import meanings
from lightning_rl.config.plain_values import ALGORITHMS
from tests.runs import ROOT

PAGE = ROOT / "docs/settings.md"
START = "## `trainer`\n"
TITLES = {
    "Trainer": "## `trainer`",
    "EnvDataModule": "## `data`",
    Algorithm: "## `model`",
    CriticSettings: "### With a critic",
    "OffPolicyAlgorithm": "### Off-policy",
    HeldNearData: "### The SAC and TD3 families",
    **{name: f"### {name}" for name in ("SAC", "TQC", "CrossQ", "FlashSAC", "DDPG", "TD3")},
    **{name: f"### {name}" for name in ("DQN", "QRDQN", "PQN")},
    "OnPolicyAlgorithm": "### On-policy",
    **{name: f"### {name}" for name in ("A2C", "PPO", "RecurrentPPO")},
    "OfflineAlgorithm": "### Offline",
    **{name: f"### {name}" for name in ("BC", "ReBRAC")},
}


def arguments(cls):
    found = inspect.signature(vars(cls).get("__init__", len)).parameters.values()
    return {one.name: one.default for one in found if one.default is not one.empty}


def shown(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    if type(value) is int:
        return f"{value:_}" if value > 9999 else str(value)
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


def section(cls, title):
    """A row for each setting that the class introduces or explains anew, then its new defaults."""
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("lightning_rl.")]
    own = {k: v for k, v in arguments(cls).items() if k not in ("seed", "run_dir")}
    before = {k: v for base in reversed(bases) for k, v in meanings(base).items()}
    rows = [
        f"| `{name}` | {shown(default)} | {meanings(cls)[name]} |"
        for name, default in own.items()
        if meanings(cls)[name] != before.get(name)
    ]
    changed = [f"`{k}: {shown(v)}`" for k, v in own.items() if meanings(cls)[k] == before.get(k)]
    heirs = [n for n in ALGORITHMS if cls in getattr(lightning_rl, n).__mro__[1:]]
    said = [f"For {', '.join(heirs)}{' too' * (cls.__name__ in ALGORITHMS)}."]
    said = said if heirs and cls is not Algorithm else []
    said += [f"Its own defaults: {', '.join(changed)}."] if changed else []
    table = ["| Setting | Default | Meaning |", "|---|---|---|", *rows] if rows else []
    return "\n\n".join(filter(None, [title, " ".join(said), "\n".join(table)]))


def tables():
    classes = [getattr(lightning_rl, key) if isinstance(key, str) else key for key in TITLES]
    return "\n\n".join(map(section, classes, TITLES.values())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(re.split(f"(?m)^{START}", PAGE.read_text("utf-8"))[0] + tables(), "utf-8")
