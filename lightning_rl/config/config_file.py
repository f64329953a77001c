"""YAML and JSON, from text to values and back, within fixed limits."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from lightning_rl.config.sb3_inputs import refuse_sb3_file
from lightning_rl.errors import InputError, notice
from lightning_rl.text import open_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 50

PATH_KEY = re.compile(
    r"(.*\.)?(trainer\.(.*\.)?(default_root_dir|dirpath|save_dir|filename)|data\.(env|eval_env|dataset))"
    r"|(fit\.|set\.)?(run_dir|ckpt_path|init_from)"
)
"""The settings that name a file or an environment. They are text even if they look like 010."""

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"\d+(?:_\d+)*"
# YAML 1.2's scalars, with the words of 1.1 for booleans. Under 1.1, 1e6 is text, 010 is 8 and
# 12:00:00 is 43200.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?(?:{_DIGITS}|0x[\da-fA-F]+|0b[01]+)",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?\d+)?"
    r"|(?i:\.inf|\.?nan))",
    "merge": r"<<",
}


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml's parser, under Python's composer, whose recursion cannot overflow the C stack."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._size = 0

    def construct_document(self, node: yaml.Node) -> Any:
        self._check(node, "", ())
        return super().construct_document(node)

    def _check(self, node: yaml.Node, key: str, parents: tuple[yaml.Node, ...]) -> None:
        """Walk the document with its aliases expanded, before any of it is built."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._size += 1 + (len(node.value) if is_scalar else 0)
        if self._size > MAX_BYTES or node in parents:
            raise ValueError("a config may hold at most 1 MB, with aliases expanded.")
        if is_scalar:
            is_environments = "env_kwargs" in key and node.value == ".nan"  # as a run saves it
            if node.tag == f"{_TAG}float" and "nan" in node.value.lower() and not is_environments:
                raise ValueError(f"{key and f'{key}: '}NaN is not a usable value. Give a number.")
        elif len(parents) >= MAX_DEPTH:
            raise RecursionError
        elif isinstance(node, yaml.SequenceNode):
            node.value = [_text_if_path(key, item) for item in node.value]
            for item in node.value:
                self._check(item, key, (*parents, node))
        else:
            lines: dict[str, int] = {}
            for index, (name, item) in enumerate(node.value):
                self._check(name, "", (*parents, node))
                if name.tag == f"{_TAG}bool" and name.value.lower() not in ("true", "false"):
                    name.tag = f"{_TAG}str"  # a key such as `on` is a name
                inner, line = f"{key}.{name.value}".lstrip("."), name.start_mark.line + 1
                if inner in lines:
                    raise ValueError(
                        f"{inner} is set twice, on lines {lines[inner]} and {line}. Keep one."
                    )
                lines[inner] = line
                node.value[index] = (name, item := _text_if_path(inner, item))
                self._check(item, inner, (*parents, node))


def names_path(key: str, text: str) -> bool:
    """Whether a setting's unquoted value is text, whatever else it looks like."""
    is_switch = text in ("true", "false") and key.endswith(("dirpath", "save_dir", "filename"))
    return not is_switch and bool(PATH_KEY.fullmatch(key))  # a user's callback may take one


def _text_if_path(key: str, node: yaml.Node) -> yaml.Node:
    """A new node, since an alias may share the old one."""
    is_value = isinstance(node, yaml.ScalarNode) and node.tag != f"{_TAG}null"
    is_path = is_value and names_path(key, node.value)
    return (
        yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark, node.end_mark)
        if is_path
        else node
    )


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either this loader or one for YAML 1.1 would take for another type."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(node.value, 0 if {"x", "b"} & set(node.value) else 10)


def _number(loader: _Loader, node: yaml.ScalarNode) -> float:
    text = node.value.lower()
    value = float(text.replace(".inf", "inf").replace(".nan", "nan"))
    # Whoever writes 1e6 may well mean a count.
    return int(value) if "e" in text and value.is_integer() and abs(value) < 2**53 else value


for _name, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(_TAG + _name, re.compile(f"^(?:{_pattern})$", re.ASCII), None)
_Loader.add_constructor(f"{_TAG}int", _integer)
_Loader.add_constructor(f"{_TAG}float", _number)


def read_config(path: Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    refuse_sb3_file(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: a config may hold at most 1 MB.")
    stream = open_text(data)
    text = "\n".join(line.rstrip(" \t\n\x1a") for line in stream)
    config = parse_yaml(text.lstrip("\t") + "\n", str(path))
    if config is None:
        raise InputError(f"{path}: the file holds no settings.")
    if not isinstance(config, dict):
        raise InputError(f"{path}: expected `key: value` settings, got {str(config)[:60]!r}.")
    if "utf" not in stream.encoding.lower() and not str(config).isascii():
        notice(f"{path} is read as Windows-1252. If its accents come out wrong, save it as UTF-8.")
    return config


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML text. `source` names it in errors."""
    try:
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except RecursionError as error:
        raise InputError(f"{source}: a config may be at most {MAX_DEPTH} levels deep.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = [*text.split("\n"), ""][line].rstrip()[:80]
        problem = "YAML does not allow a tab here. Use spaces" if "\t" in shown else error.problem
        if odd := re.search(r"(?m)^[^#\n]*?([\u00a0\u200b\u202f\u3000])", text):
            number = text.count("\n", 0, odd.end()) + 1
            problem = f"line {number} has an unusual space (U+{ord(odd[1]):04X}). Retype it"
        if "nesting depth" in str(problem):  # the parser's own limit, met while looking ahead
            problem = f"a config may be at most {MAX_DEPTH} levels deep"
        raise InputError(f"{source}, line {line + 1}: {problem}: {shown.strip()!r}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: {' '.join(str(error).split())}") from error
    except (KeyError, AttributeError, TypeError) as error:
        raise InputError(f"{source}: a value does not fit its !! tag. Remove the tag.") from error
    if len(documents) > 1:
        raise InputError(f"{source}: holds {len(documents)} YAML documents. Remove the --- line.")
    return documents[0] if documents else None


def dump_yaml(settings: Any) -> str:
    """Settings as YAML that reads back to the same values."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
