"""Keeping a traced update on disk, beside the compiler's own cache, so that a start skips tracing.

Only updates whose code is all the package's own are kept. A file's name is a hash of all that the
trace has read: that code, the model's plain attributes, and the forms of its tensors and inputs.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rl.storage.atomic import write_text

_TRACED = ("algorithms", "experience", "functional", "networks", "optim", "policy", "transfers")


class Plan(NamedTuple):
    """How a graph's flat arguments and outputs relate to those of the function that it came from.

    Attributes:
        kept: The graph's arguments. Those that come from the function's inputs are None.
        filled: For each of those, its place there and among the inputs' tensors.
        results: Each result as the place of an output, or else None and a constant.
    """

    graph: Any
    kept: list[Any]
    filled: Sequence[Sequence[int]]
    results: Sequence[Sequence[Any]]


class StoredPlans:
    """The files of one model.

    Args:
        parts: Its modules, and the other objects whose attributes an update reads.
        tensors: All that an update reads besides its inputs, in an order that `parts` decide.
        facts: Anything else that decides the graph, as plain data.
    """

    def __init__(self, parts: Sequence[object], tensors: Sequence[Tensor], facts: object) -> None:
        self._parts, self._tensors, self._facts = parts, tensors, facts

    def load(self, call: object) -> Plan | None:
        """The plan for a kind of call. A file that cannot be used is as good as none."""
        with contextlib.suppress(Exception):
            if (path := self._path(call)) is not None and path.exists():
                kept, filled, results = json.loads(path.read_text("utf-8"))
                graph = torch._inductor.CompiledArtifact.load(path=f"{path}.graph")
                results = [(at, tuple(x) if isinstance(x, list) else x) for at, x in results]
                return Plan(
                    graph, [i if i is None else self._tensors[i] for i in kept], filled, results
                )
        return None

    def save(self, call: object, plan: Plan) -> None:
        """Keep a plan, unless it reads other tensors or the disk refuses."""
        places = {id(x): place for place, x in enumerate(self._tensors)}
        with contextlib.suppress(Exception):
            kept = [x if x is None else places[id(x)] for x in plan.kept]
            if (path := self._path(call)) is not None:
                path.parent.mkdir(exist_ok=True)
                plan.graph.save(path=f"{path}.graph")
                write_text(path, json.dumps([kept, plan.filled, plan.results]))

    def _path(self, call: object) -> Path | None:
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        if self._model is None:
            return None
        onednn: Any = torch.backends.mkldnn
        modes = [torch.get_num_threads(), torch.is_autocast_enabled("cpu")]
        modes += [
            torch.are_deterministic_algorithms_enabled(),
            onednn.matmul.fp32_precision,
        ]
        machine = (torch.__version__, torch.backends.cpu.get_cpu_capability(), modes)
        name = hashlib.sha256(repr((self._model, machine, call)).encode()).hexdigest()
        return Path(cache_dir(), "lightning_rl", name)

    @functools.cached_property
    def _model(self) -> list[object] | None:
        """None if code from elsewhere has been put into the package or onto a part."""
        modules = [
            module
            for name, module in sorted(sys.modules.items())
            if name.startswith(tuple(f"lightning_rl.{folder}" for folder in _TRACED))
        ]
        used = {base.__module__ for part in self._parts for base in type(part).__mro__}
        modules = [m for m in modules if m.__name__ in used or ".algorithms." not in m.__name__]
        classes = [x for m in modules for x in vars(m).values() if _is_class_of(x, m.__name__)]
        owners = [*modules, *classes, *self._parts]
        if any(map(_is_foreign, _functions_in(owners))) or any(map(_is_hooked, self._parts)):
            return None
        sources = sorted(Path(__file__).parents[1].rglob("*.py"))
        return [
            [(x.st_size, x.st_mtime_ns) for x in map(os.stat, sources)],
            [(type(one).__qualname__, _plain_attributes(one)) for one in owners],
            [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in self._tensors],
            self._facts,
        ]


def _plain_attributes(owner: object) -> list[tuple[str, object]]:
    def is_plain(value: object) -> bool:
        if type(value) in (list, tuple):
            return all(map(is_plain, value))  # type: ignore[call-overload]
        return type(value) in (bool, int, float, str, NoneType)

    unread = getattr(owner, "unread_by_updates", ())
    found = (item for item in vars(owner).items() if is_plain(item[1]) and item[0] not in unread)
    return sorted(item for item in found if not item[0].startswith("__"))


def _functions_in(owners: Iterable[object]) -> Iterator[FunctionType]:
    for value in (value for owner in owners for value in vars(owner).values()):
        for attribute in ("fget", "func", "__func__"):  # a property, a partial or a method
            value = getattr(value, attribute) if hasattr(type(value), attribute) else value
        if isinstance(value, FunctionType):
            yield value


def _is_foreign(function: FunctionType) -> bool:
    is_ours = function.__globals__["__name__"].startswith(("lightning_rl.", "namedtuple_"))
    installed = (sys.prefix, sys.base_prefix, os.path.dirname(torch.__path__[0]), "<frozen")
    return not (is_ours or function.__code__.co_filename.startswith(installed))


def _is_class_of(value: object, module: str) -> bool:
    return isinstance(value, type) and value.__module__ == module


def _is_hooked(part: object) -> bool:
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(vars(part).get(table) for table in tables)
