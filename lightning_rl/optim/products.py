"""The route that a compiled update's large matrix products and convolutions take on a CPU.

Torch's own route for float32 products is MKL, which leaves AVX-512 unused on AMD's processors.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

Route = Literal["default", "onednn", "bfloat16"]

LARGE = 2**23
"""Multiplications from which a product wins back a call into oneDNN, or its casts."""

aten = torch.ops.aten
_MATRIX = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)

_library = torch.library.Library("lightning_rl", "FRAGMENT")
_library.define("product(Tensor a, Tensor b) -> Tensor", tags=[torch.Tag.flexible_layout])


def _in_onednn(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 3:  # an ensemble
        return torch.stack([_in_onednn(*pair) for pair in zip(a, b, strict=True)])
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


_library.impl("product", _in_onednn, "CPU")
_library.impl("product", lambda a, b: a.new_empty(*a.shape[:-1], b.shape[-1]), "Meta")


@functools.cache
def _processor() -> set[str]:
    """The words in which Linux describes the first core. Elsewhere nothing is known."""
    path = Path("/proc/cpuinfo")
    return set(path.read_text().partition("\n\n")[0].split()) if path.exists() else set()


def usable_routes() -> list[Route]:
    """Those that this processor has instructions for, with the fastest last."""
    words, has_onednn = _processor(), torch.backends.mkldnn.is_available()
    routes: list[Route] = ["default"]
    routes += ["onednn"] if has_onednn and {"AuthenticAMD", "avx512f"} <= words else []
    routes += ["bfloat16"] if has_onednn and {"avx512_bf16", "amx_bf16"} & words else []
    return routes


def rerouted(route: Route, operation: Any, arguments: Any) -> Callable[..., Any] | None:
    """What computes an operation of float32 tensors by `route`, or None if it stays as it is."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if route == "default" or not all(x.dtype == torch.float32 and x.is_cpu for x in tensors):
        return None
    if operation in _MATRIX and _is_large(*tensors[-2:]):
        return functools.partial(_product, route)
    if operation in _CONVOLUTIONS and route == "bfloat16":  # in float32 they are oneDNN's already
        return functools.partial(_in_bfloat16, operation)
    return None


def _is_large(a: Tensor, b: Tensor) -> bool:
    sizes = (*a.shape[-2:], b.shape[-1])
    return math.prod(sizes) >= LARGE and min(sizes) >= 32


def _product(route: Route, *tensors: Tensor) -> Tensor:
    """Any bias is added in float32."""
    *bias, a, b = tensors
    if route == "onednn":
        product: Tensor = torch.ops.lightning_rl.product(a, b)
    else:
        product = _in_bfloat16(aten.bmm.default if a.ndim == 3 else aten.mm.default, a, b)
    return product + bias[0] if bias else product


def _in_bfloat16(operation: Any, *arguments: Any) -> Any:
    def cast(x: Any, dtype: torch.dtype) -> Any:
        return torch.ops.prims.convert_element_type(x, dtype) if isinstance(x, Tensor) else x

    result = operation(*(cast(x, torch.bfloat16) for x in arguments))
    if isinstance(result, tuple):
        return tuple(cast(x, torch.float32) for x in result)
    return cast(result, torch.float32)


def graph_pass(route: Route) -> Any:
    """What the compiler runs over a graph, after its own passes, to reroute it."""
    from torch._inductor import pattern_matcher as patterns
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    def replacement(match: Any) -> Callable[..., Any] | None:
        node = match.output_node()
        values = torch.fx.map_arg(node.args, lambda one: one.meta["val"])
        return None if node.kwargs else rerouted(route, node.target, values)

    def replace(match: Any, *_: Any, **__: Any) -> None:
        match.replace_by_example(replacement(match), match.output_node().args)

    rules = patterns.PatternMatcherPass()
    for operation in (*_MATRIX, *_CONVOLUTIONS):
        patterns.register_graph_pattern(
            patterns.CallFunctionVarArgs(operation),
            extra_check=lambda match: replacement(match) is not None,
            pass_dict=rules,
        )(replace)

    class Rerouting(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            rules.apply(graph)

        def uuid(self) -> Any:
            return get_hash_for_files((__file__,), route + str(LARGE))

    return Rerouting()
