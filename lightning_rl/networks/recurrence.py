"""A recurrent layer's loop over time on a CPU, as one operator with its own gradient.

Written out in a graph, the loop takes minutes to compile. Torch's own layers cannot clear a state
in mid-sequence, and on a CPU its GRU takes several times as long. So the loop is in C++, which
builds in about a second. Without a compiler, or on a GPU, a memory takes its steps one by one.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_FLAGS = ("-std=c++17", "-O3", "-fno-trapping-math", "-fopenmp-simd", "-shared", "-fPIC")
_INSTRUCTIONS = {
    "AVX2": ("-mavx2", "-mfma"),
    "AVX512": ("-mavx512f", "-mfma", "-mprefer-vector-width=512"),
}


@functools.cache
def _library() -> ctypes.CDLL | None:
    flags = (*_FLAGS, *_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ()))
    with tempfile.TemporaryDirectory() as folder:
        built, source = str(Path(folder, "recurrence.so")), Path(__file__).with_suffix(".cpp")
        command = [os.environ.get("CXX", "g++"), *flags, str(source), "-o", built]
        try:
            # In a session of its own, since Ctrl-C must not change how the run computes.
            subprocess.run(command, check=True, capture_output=True, start_new_session=True)
            return ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_available() -> bool:
    """Whether the loop could be built."""
    return _library() is not None


def _call(name: str, is_lstm: bool, sizes: Any, *arrays: Tensor) -> None:
    arrays = tuple(x.contiguous() for x in arrays)
    numbers = (ctypes.c_long(number) for number in (is_lstm, *sizes))
    getattr(_library(), name)(*numbers, *(ctypes.c_void_p(x.data_ptr()) for x in arrays))


@torch.library.custom_op("lightning_rl::recur", mutates_args=())
def recur(
    inputs: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, first: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The hidden states and an LSTM's cells, `[1 + time, batch, size]`, and the gates.

    Only the hidden states pass a gradient on, and none reaches `first`.

    Args:
        inputs: `[time, batch, gates * size]`, the inputs' share of each gate, in torch's order.
        weight: With `bias`, those of the hidden state.
        keep: `[time, batch]`, 0 where the state is cleared before the step, and else 1.
        first: `[1, batch, size]` for a GRU. An LSTM also has its cell there.
    """
    hidden, cells, gates = _results(inputs, weight, bias, keep, first)
    hidden[0], cells[0] = first[0], first[-1]
    arrays = (inputs, weight.T, bias, keep, hidden, cells, gates)
    _call("forward", len(first) == 2, hidden[1:].shape, *arrays)
    return hidden, cells, gates


@recur.register_fake
def _results(inputs: Tensor, weight: Tensor, bias: Tensor, keep: Tensor, first: Tensor) -> Any:
    time, (parts, batch, size) = len(inputs), first.shape
    shapes = [
        (1 + time, batch, size),
        (1 + time * (parts - 1), batch, size),
        (time, batch, 4 * size),
    ]
    return tuple(inputs.new_empty(shape) for shape in shapes)


@torch.library.custom_op("lightning_rl::recur_backward", mutates_args=())
def _backward(
    outer: Tensor, weight: Tensor, keep: Tensor, hidden: Tensor, cells: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the inputs' and of the hidden state's share of the gates."""
    inputs, sums = _backward_results(outer, weight)
    _call(
        "backward",
        len(cells) > 1,
        outer.shape,
        outer,
        weight,
        keep,
        hidden,
        cells,
        gates,
        inputs,
        sums,
    )
    return inputs, sums


@_backward.register_fake
def _backward_results(outer: Tensor, weight: Tensor, *_: Tensor) -> Any:
    return tuple(outer.new_empty(*outer.shape[:2], len(weight)) for _ in range(2))


def _gradients(context: Any, outer: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    weight, keep, hidden, cells, gates = context.saved_tensors
    inputs, sums = _backward(outer[1:], weight, keep, hidden, cells, gates)
    before = (hidden[:-1] * keep[..., None]).flatten(0, 1)
    return inputs, sums.flatten(0, 1).T @ before, sums.sum((0, 1)), None, None


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[1], inputs[3], *output)


recur.register_autograd(_gradients, setup_context=_save)
