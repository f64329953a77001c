"""Calling a compiled graph without the compiler's checks, while nothing can have changed.

Before each call the compiler verifies some thousand facts about the model, and gathers the weights
anew. For a small network that costs more than the arithmetic.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_rl.optim.compiler_output import quiet_compiler
from lightning_rl.optim.stored_plans import Plan, StoredPlans
from lightning_rl.quick_start import collector_paused

Graph = Callable[..., Sequence[Any]]


class DirectCalls:
    """Stands before the compiled functions of a model whose code is all the package's own.

    A call goes straight to its graph once two checked calls with like inputs have run that graph
    on the same weights, and have had no effect but their results.

    Args:
        is_alone: Whether no other code, such as a callback's, runs between two batches.
        stored: Where earlier runs may have left their plans. Only a model that is alone can do
            without the compiler's checks altogether.
    """

    def __init__(self, is_alone: bool, stored: StoredPlans | None = None) -> None:
        self._is_alone, self.stored = is_alone, stored
        self._plans: dict[Any, Plan | None] = {}
        self._checked: dict[Any, Plan] = {}
        self._latest: tuple[Graph, Sequence[Any], Sequence[Any]] | None = None

    def watching(self, graph: Graph) -> Graph:
        """What the compiler calls in place of `graph`. It keeps that for good, but not a model."""
        watcher = weakref.proxy(self)

        def run(*arguments: Any) -> Sequence[Any]:
            watcher._latest = (graph, arguments, outputs := graph(*arguments))
            return outputs

        return run

    def begin_batch(self) -> None:
        """Have the next call of each kind checked, if other code may have changed the model."""
        if not self._is_alone:
            self._checked.clear()

    def call(self, function: Callable[..., Any], owner: Any, *inputs: Any) -> Any:
        """`function(owner, *inputs)`, which returns a tuple of tensors and constants."""
        tensors: list[Tensor] = []
        key = (function, _form(inputs, tensors))
        if (plan := self._checked.get(key) or self._load(key)) is not None:
            arguments = plan.kept.copy()
            for place, source in plan.filled:
                arguments[place] = tensors[source]
            outputs = plan.graph(*arguments)
            return tuple(value if at is None else outputs[at] for at, value in plan.results)
        results = function(owner, *inputs)
        before, latest, self._latest = self._plans.get(key), self._latest, None
        plan = self._plans[key] = latest and _planned(*latest, tensors, results)
        if plan and before and _is_same(plan, before):
            self._checked[key] = plan
            if self.stored is not None:
                self.stored.save((function.__qualname__, key[1]), plan)
        return results

    def _load(self, key: Any) -> Plan | None:
        if self.stored is None or key in self._plans:
            return None
        with quiet_compiler(), collector_paused():
            plan = self.stored.load((key[0].__qualname__, key[1]))
        self._checked |= {key: plan} if plan else {}
        return plan


def _is_same(one: Plan, other: Plan) -> bool:
    return one.graph is other.graph and [*map(id, one.kept)] == [*map(id, other.kept)]


def _form(value: Any, tensors: list[Tensor]) -> Any:
    """All of nested inputs that a graph is specialized for. Their tensors go into `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return *value, *[_form(item, tensors) for item in value.values()]
    return tuple([_form(item, tensors) for item in value]) if isinstance(value, tuple) else value


def _planned(
    graph: Graph,
    arguments: Sequence[Any],
    outputs: Sequence[Any],
    tensors: list[Tensor],
    results: Sequence[Any],
) -> Plan | None:
    sources, places = ({id(x): i for i, x in enumerate(some)} for some in (tensors, outputs))
    returned = {id(x) for x in results if isinstance(x, Tensor)}
    if len(sources) < len(tensors) or returned != places.keys():
        return None
    return Plan(
        graph,
        [None if id(x) in sources else x for x in arguments],
        [(place, sources[id(x)]) for place, x in enumerate(arguments) if id(x) in sources],
        [(places[id(x)], None) if isinstance(x, Tensor) else (None, x) for x in results],
    )
