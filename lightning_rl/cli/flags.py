"""Command-line words to options and settings, without importing torch."""

import argparse
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_rl.config import merging
from lightning_rl.config.config_file import names_path, parse_yaml
from lightning_rl.config.presets import find_config
from lightning_rl.errors import InputError
from lightning_rl.validation import checked, suggestion

_TEXT_OPTIONS = (
    *("config", "output", "ray", "policy", "env", "vecnormalize"),
    *("group_by", "metric", "x", "baseline", "rename", "normalize"),
)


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
    overrides: list[merging.Assignment] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)

    def assignments(self) -> list[merging.Assignment]:
        """The settings of the config files, then those of the flags, whatever their order was."""
        files = [one for name in self.configs for one in merging.from_file(find_config(name))]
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
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    # Settings nest without limit, so the parser learns the options that were typed.
    for option in {word.partition("=")[0] for word in words if re.match(r"--\w|-c$", word)}:
        head, dot, rest = ("--config" if option == "-c" else option)[2:].partition(".")
        name = head.replace("-", "_") + dot + rest
        if name not in defaults and name.partition(".")[0] not in settings:
            raise InputError(f"--{name}: unknown option.{_advice(name, [*defaults, *settings])}")
        tag = functools.partial(_pair, name)
        parser.add_argument(option, dest="found", action="append", nargs="?", const=tag(), type=tag)
    parser._negative_number_matcher = re.compile(r"-[^-]")  # so that -1e3 is a value, as -1 is
    parsed, flags.paths = parser.parse_known_args(words, argparse.Namespace(found=[]))
    for name, text in parsed.found:
        if name == "trust_checkpoint" or defaults.get(name) is False:
            if paths and text and text.lower() not in ("true", "false"):
                flags.paths.append(text)
                text = None
            value = text is None or checked(f"--{name}", _value(name, text), bool)
        elif text is None:
            raise InputError(f"--{name}: needs a value.")
        else:
            value = _value(name, text)
        if isinstance(defaults.get(name), tuple):  # it may be given several times
            flags.options[name] += (value,)
        elif name in defaults:
            flags.options[name] = value
        elif name == "config":
            flags.configs.append(text)
        else:
            flags.overrides += merging.from_mapping({name: value}, folder=Path.cwd())
    if flags.paths and not paths:
        raise InputError(f"Unexpected {flags.paths[0]!r}. Options go as --name value. See --help.")
    return flags


def _pair(name: str, text: str | None = None) -> tuple[str, str | None]:
    return name, text


def _value(name: str, text: str) -> Any:
    """A flag's value is YAML, except that text stays whole: the shell has done the quoting."""
    is_quoted = re.fullmatch(r"(['\"]).*\1", text)  # as Lightning needs for '{epoch}-{step}'
    if name in _TEXT_OPTIONS or (names_path(name, text) and text != "null" and not is_quoted):
        return text
    value = parse_yaml(text, f"--{name}")
    return text if isinstance(value, str) and "#" in text and text[0] not in "'\"" else value


def _advice(name: str, known: list[str]) -> str:
    if name == "seed" and "seed_everything" in known:
        return " Did you mean --seed_everything?"
    grouped = " Settings go under --model., --data. or --trainer., as in --trainer.max_steps."
    nearest = suggestion(f"--{name.partition('.')[0]}", [f"--{option}" for option in known])
    return nearest or (grouped if "trainer" in known else " See --help.")
