"""Replaying a function as a CUDA graph, which launches all its kernels at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lightning_rl.errors import first_line, notice

_WARM_UP_CALLS = 3


class CudaGraphs:
    """Captures one graph for each combination of input shapes and flags.

    `mutable` lists what the function changes. Warming up leaves those tensors and the random
    streams as they were, so a capture in mid-run or after a resume changes no result. The function
    returns a flat tuple. `name` says what it is, should it turn out not to be capturable.
    """

    def __init__(
        self, function: Callable[..., Any], mutable: Sequence[Tensor] = (), name: str = "The update"
    ) -> None:
        self._function, self._mutable, self._name = function, mutable, name
        self._capturable = True
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Any], Any]] = {}
        self._loaded: dict[Any, list[tuple[Any, int]]] = {}

    def __call__(self, owner: Any, *inputs: Any) -> Any:
        if not self._capturable:
            return self._function(owner, *inputs)
        leaves, structure = pytree.tree_flatten(inputs)
        key = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves)
        versions = [(x, x._version if isinstance(x, Tensor) else 0) for x in leaves]
        if key not in self._graphs:
            static = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
            arguments = (owner, *pytree.tree_unflatten(static, structure))
            try:
                graph, outputs = self._capture(arguments)
            except RuntimeError as error:
                self._capturable = False
                result = self._function(owner, *inputs)  # what cannot compile or run raises here
                notice(f"{self._name} runs without a CUDA graph: {first_line(error)[:160]}")
                return result
            self._graphs[key], self._loaded[key] = (graph, static, outputs), versions
        graph, static, outputs = self._graphs[key]
        for slot, new, old in zip(static, versions, self._loaded[key], strict=True):
            # A rollout serves many minibatches, and is copied in once.
            if isinstance(slot, Tensor) and (new[0] is not old[0] or new[1] != old[1]):
                slot.copy_(new[0])
        self._loaded[key] = versions
        graph.replay()
        return tuple(x.clone() if isinstance(x, Tensor) else x for x in outputs)

    def _capture(self, arguments: tuple[Any, ...]) -> tuple[torch.cuda.CUDAGraph, Any]:
        saved = [tensor.detach().clone() for tensor in self._mutable]
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            try:
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    for _ in range(_WARM_UP_CALLS):
                        self._function(*arguments)
                torch.cuda.current_stream().wait_stream(side)
                # The outer block restores the stream, which a failed capture would leave current.
                with torch.cuda.stream(side), torch.cuda.graph(graph, stream=side):
                    outputs = self._function(*arguments)
            finally:
                torch.cuda.synchronize()
                with torch.no_grad():
                    for tensor, value in zip(self._mutable, saved, strict=True):
                        tensor.copy_(value)
        return graph, outputs
