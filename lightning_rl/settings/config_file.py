"""Reading YAML and JSON as people save and type them, within fixed limits."""

import codecs
import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from lightning_rl.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 50

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DIGITS = r"\d+(?:_\d+)*"
# YAML 1.2's scalars, with the words of 1.1 for booleans. Under 1.1, 1e6 is text, 010 is 8 and
# 12:00:00 is 43200.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "int": rf"[-+]?{_DIGITS}|0x[\da-fA-F]+",
    "float": rf"[-+]?(?:(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?\d+)?"
    r"|(?i:\.inf|\.?nan))",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        return int(node.value, 16 if node.value.startswith("0x") else 10)

    def construct_yaml_float(self, node: yaml.ScalarNode) -> float:
        text = node.value.lower()
        value = float(re.sub(r"\.(?=inf|nan)", "", text))
        # Whoever writes 1e6 may well mean a count.
        return int(value) if "e" in text and value.is_integer() and abs(value) < 2**53 else value


for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$", re.ASCII), None
    )
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_yaml_float)


def read_config(path: Path) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: a config may hold at most 1 MB.")
    text = _decode(data, path)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        pass
    else:
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and has none in strings
    config = parse_yaml(text, str(path))
    if config is None:
        raise InputError(f"{path}: the file holds no settings.")
    if not isinstance(config, dict):
        raise InputError(f"{path}: expected `key: value` settings, got {str(config)[:60]!r}.")
    return config


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML text. `source` names it in errors."""
    try:
        _check_limits(text, source)
        loader = _Loader(text)
        documents = []
        while loader.check_node():
            node = loader.get_node()
            assert node is not None
            _check_keys(node, (), source)
            documents.append(loader.construct_document(node))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        shown = [*text.splitlines(), ""][line].rstrip()[:80]
        problem = "YAML does not allow a tab here. Use spaces" if "\t" in shown else error.problem
        if odd := re.search(r"(?m)^[^#\n]*?([\u00a0\u200b\u202f\u3000])", text):
            number = text.count("\n", 0, odd.end()) + 1
            problem = f"line {number} has an unusual space (U+{ord(odd[1]):04X}). Retype it"
        if "nesting depth" in str(problem):  # the parser's own limit, met while looking ahead
            problem = f"a config may be at most {MAX_DEPTH} levels deep"
        raise InputError(f"{source}, line {line + 1}: {problem}: {shown.strip()!r}") from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: not YAML or JSON: {' '.join(str(error).split())}") from error
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise InputError(f"{source}: holds {len(documents)} YAML documents. Remove the --- line.")
    _check_numbers(documents, (), source)
    return documents[0] if documents else None


def _decode(data: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # A legacy code page can only be guessed, which is harmless in comments alone.
        text = data.decode(encoding, errors="replace")
        for number, line in enumerate(text.splitlines(), 1):
            if "\ufffd" in re.split(r"(?:^|\s)#", line)[0]:
                raise InputError(
                    f"{path}, line {number}: the text is not UTF-8 or UTF-16. Save it as UTF-8."
                ) from error
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return re.sub(r"(?m)[ \t]+$", "", text) if len(text) < 100_000 else text


def _check_limits(text: str, source: str) -> None:
    """Measure size and depth with aliases expanded, from events, before anything is built."""
    anchors: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[list[Any]] = []  # each one's anchor, the size at its start, its height
    size = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (MAX_BYTES + 1, 0)  # a node that holds itself has no end
            open_nodes.append([event.anchor, size, 0])
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start, inner = open_nodes.pop()
            height = inner + 1
            anchors[anchor] = (size - start, height)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (len(event.value) + 1, 0)
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            length, height = anchors.get(event.anchor, (0, 0))
            size += length
        if open_nodes:
            open_nodes[-1][2] = max(open_nodes[-1][2], height)
        if size > MAX_BYTES:
            raise InputError(f"{source}: a config may hold at most 1 MB, with aliases expanded.")
        if len(open_nodes) + height > MAX_DEPTH:
            raise InputError(f"{source}: a config may be at most {MAX_DEPTH} levels deep.")


def _check_keys(node: yaml.Node, keys: tuple[str, ...], source: str) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, keys, source)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, item in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                raise InputError(
                    f"{source}: {'.'.join((*keys, name))} is set twice, on lines {lines[name]} "
                    f"and {line}. Keep one."
                )
            lines[name] = line
            _check_keys(item, (*keys, name), source)


def _check_numbers(value: Any, keys: tuple[str, ...], source: str) -> None:
    if isinstance(value, dict):
        for key, item in value.items():
            _check_numbers(item, (*keys, str(key)), source)
    elif isinstance(value, list):
        for item in value:
            _check_numbers(item, keys, source)
    elif isinstance(value, float) and math.isnan(value):
        where = ": ".join(filter(None, (source, ".".join(keys))))
        raise InputError(f"{where}: NaN is not a usable value. Give a number.")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # YAML 1.1 leaves text such as 1e6 unquoted, which the config reader takes as a number.
        style = "'" if re.fullmatch(r"[-+.]?\d[\w.+-]*|(?i:nan)", data) else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(settings: Any) -> str:
    """Settings as YAML that reads back to the same values."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
