"""Running a function of tensors eagerly, as one compiled graph, or as a CUDA graph."""

import contextlib
import copy
import functools
import types
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.errors import first_line, notice
from lightning_rl.optim.compiler_output import quiet_compiler
from lightning_rl.optim.cuda_graph import CudaGraphs
from lightning_rl.optim.direct_calls import DirectCalls
from lightning_rl.optim.products import Route, graph_pass
from lightning_rl.quick_start import collector_paused

Loop = Callable[[Callable[..., Any]], Callable[..., Any]]

_GRAPHS_PER_SHAPE = 2


class _KeepsChangingError(Exception):
    pass


class FastPath:
    """Decides how the functions of one learner run, and falls back to eager when it must.

    Attributes:
        compiled: Whether functions are compiled. It turns false, with a notice, at the first one
            that cannot be.
        mutable: The tensors that the functions change, which a CUDA graph's warm-up puts back.
        route: That of large products on a CPU.
        direct: Spares calls the compiler's checks, or is None if every call needs them.
        say: Tells the user that the compiler has started.
        while_compiling: Makes the context in which the compiler runs.
    """

    def __init__(
        self,
        compiled: bool = False,
        graphed: bool = False,
        all_agree: Callable[[bool], bool] = bool,
    ) -> None:
        self._all_agree = all_agree
        self.compiled, self.graphed = compiled, graphed
        self.mutable: Sequence[Tensor] = ()
        self.route: Route = "default"
        self.direct: DirectCalls | None = None
        self.while_compiling: Callable[[], Any] = contextlib.nullcontext
        self.say: Callable[[str], None] = lambda message: None
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}

    def give_up(self, reason: str) -> None:
        """Run eagerly from now on, and say why."""
        if self.compiled:
            notice(f"The update runs eagerly, which is slower: {reason}.")
        self.compiled = False
        self._functions.clear()

    def run(self, method: Any, *inputs: Any, loop: Loop | None = None) -> Any:
        """Call a bound method on tensors, in tuples and dicts.

        `loop` makes a function that calls it several times. It is compiled once, and a CUDA graph
        holds all the calls.
        """
        eager = functools.partial(loop(method.__func__), method.__self__) if loop else method
        if not self.compiled:
            return eager(*inputs)
        try:
            function = self._functions.get(method.__func__)
            if function is not None:
                return function(method.__self__, *inputs)
            self.say("Compiling the update: up to a minute, or a few seconds from the cache.")
            with self.while_compiling(), quiet_compiler(), collector_paused():
                function = self._compile(method.__func__)
                if self.direct is not None:
                    function = functools.partial(self.direct.call, function)
                function = loop(function) if loop else function
                function = CudaGraphs(function, self.mutable) if self.graphed else function
                self._functions[method.__func__] = function
                return function(method.__self__, *inputs)
        except _compiler_errors() as error:
            # Nothing has run: a graph is whole before its first operation.
            reason = _explain(error)
        result = eager(*inputs)  # a plain bug raises here, with its ordinary traceback
        self.give_up(reason)
        return result

    def _compile(self, function: Any) -> Callable[..., Any]:
        from torch._dynamo import config

        config.trace_autograd_ops = True
        graphs: Counter[Any] = Counter()
        path = weakref.proxy(self)  # the compiler never lets go of a backend, or of what it holds

        def backend(graph: Any, examples: list[Any]) -> Any:
            shapes = tuple(tuple(x.shape) for x in examples if isinstance(x, Tensor))
            graphs[shapes] += 1
            if graphs[shapes] > _GRAPHS_PER_SHAPE:
                raise _KeepsChangingError
            failure = None
            try:
                with path.while_compiling():  # a new shape compiles in a later call
                    storable = bool(path.direct and path.direct.stored)
                    compiled = _compile_graph(graph, examples, path.route, storable)
            except Exception as error:
                failure = error
            # Ranks that computed differently would drift apart.
            if not path._all_agree(failure is None):
                raise failure or RuntimeError("another rank cannot compile it")
            return compiled if path.direct is None else path.direct.watching(compiled)

        # The compiler keeps eight graphs for each code object. A copy gives every model its own.
        own = types.FunctionType(
            function.__code__.replace(),
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        return torch.compile(own, fullgraph=True, dynamic=False, backend=backend)


def _compiler_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    return TorchDynamoException, FailOnRecompileLimitHit


def _compile_graph(graph: Any, examples: list[Any], route: Route, storable: bool) -> Any:
    from torch._inductor import compile as compile_graph
    from torch._inductor import standalone_compile
    from torch._inductor.exc import InductorError

    on_cpu = all(x.device.type == "cpu" for x in examples if isinstance(x, Tensor))
    # With the first, eager and compiled updates draw the same noise from the global generator.
    options: dict[str, Any] = {
        "fallback_random": True,
        "cpp_wrapper": on_cpu,
        "size_asserts": False,
    }
    if torch.__version__ < "2.13":  # these passes could swap two draws, such as SAC's
        options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    if route != "default":
        options["post_grad_custom_post_pass"] = graph_pass(route)
    compile_it: Any = functools.partial(compile_graph, options=options)
    if storable:
        shapes: Any = "from_example_inputs"
        patches = {"config_patches": options}
        compile_it = functools.partial(standalone_compile, dynamic_shapes=shapes, options=patches)
    with quiet_compiler():
        # Ctrl-C reaches the C++ compiler too, and must not change how the run computes.
        with contextlib.suppress(InductorError):
            return compile_it(copy.deepcopy(graph), examples)
        return compile_it(graph, examples)


def _explain(error: BaseException) -> str:
    from torch._dynamo.exc import FailOnRecompileLimitHit

    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, _KeepsChangingError | FailOnRecompileLimitHit):
        return "it reads a Python value that keeps changing. Hold that value in a tensor"
    if "InvalidCxxCompiler" in f"{type(cause).__name__} {error}":
        return "there is no C++ compiler. Install g++, or set trainer.compile: false"
    stack = getattr(error, "real_stack", None) or ()
    frames = [frame for frame in stack if "/torch/" not in frame.filename]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"it cannot be compiled{place} ({first_line(cause)[:160].rstrip('.')})"
