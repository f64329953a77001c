"""Command-line words to options and settings, without importing torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_rl import checks
from lightning_rl.errors import InputError
from lightning_rl.settings import layers
from lightning_rl.settings.config_file import parse_yaml
from lightning_rl.settings.presets import find_config

_TEXT = {
    *("config", "run_dir", "ckpt_path", "init_from", "output", "ray", "group_by", "metric", "x"),
    *("data.env", "data.eval_env", "trainer.default_root_dir"),
}


@dataclass
class Flags:
    """What was typed after a command.

    Attributes:
        options: The command's own flags, with their defaults.
        configs: Each `--config`.
        overrides: Each setting given as a flag, in order.
        paths: The words that are not flags.
    """

    options: dict[str, Any]
    configs: list[str] = field(default_factory=list)
    overrides: list[layers.Assignment] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)

    def assignments(self) -> list[layers.Assignment]:
        """The settings of the config files, then those of the flags, whatever their order was."""
        files = [one for name in self.configs for one in layers.from_file(find_config(name))]
        return [*files, *self.overrides]

    def required(self, name: str) -> Any:
        """An option that has no default."""
        if self.options[name] is None:
            raise InputError(f"--{name}: is required. See --help.")
        return self.options[name]


def parse_flags(
    words: Sequence[str],
    defaults: Mapping[str, Any],
    settings: Sequence[str] = (),
    paths: bool = False,
) -> Flags:
    """Parse `--name value` and `--name=value`. `settings` lists the allowed config keys."""
    flags = Flags(dict(defaults))
    switches = {"trust_checkpoint", *(name for name, value in defaults.items() if value is False)}
    queue = list(words)
    while queue:
        word = queue.pop(0)
        if not word.startswith("--") and word != "-c":
            if not paths:
                raise InputError(f"Unexpected {word!r}. Options go as --name value. See --help.")
            flags.paths.append(word)
            continue
        name, has_value, text = ("--config" if word == "-c" else word)[2:].partition("=")
        head, dot, rest = name.partition(".")
        name = head.replace("-", "_") + dot + rest
        known = [*defaults, *settings]
        if name not in defaults and name.partition(".")[0] not in settings:
            raise InputError(f"--{name}: unknown option.{_advice(name, known)}")
        if not has_value:
            if name in switches and not (queue and queue[0].lower() in ("true", "false")):
                text = "true"
            elif queue and not queue[0].startswith("--"):
                text = queue.pop(0)
            else:
                raise InputError(f"--{name}: needs a value.")
        value = text if name in _TEXT else parse_yaml(text, f"--{name}")
        if name in switches:
            checks.flag(f"--{name}", value)
        if name in defaults:
            flags.options[name] = value
        elif name == "config":
            flags.configs.append(text)
        else:
            flags.overrides += layers.from_mapping({name: value}, folder=Path.cwd())
    return flags


def _advice(name: str, known: list[str]) -> str:
    if name == "seed" and "seed_everything" in known:
        return " Did you mean --seed_everything?"
    grouped = " Settings go under --model., --data. or --trainer., as in --trainer.max_steps."
    nearest = checks.suggestion(f"--{name.partition('.')[0]}", [f"--{option}" for option in known])
    return nearest or (grouped if "trainer" in known else " See --help.")
