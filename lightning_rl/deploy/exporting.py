"""A policy as one file that runs without this package: ONNX, or a `torch.export` program."""

import contextlib
import copy
import io
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn

from lightning_rl import __version__
from lightning_rl.envs.spaces import MASK, Layout, action_choices
from lightning_rl.errors import InputError, RunError, first_line, require
from lightning_rl.optim.fast_path import quiet_compiler
from lightning_rl.policy.loading import load_policy
from lightning_rl.policy.policy import Policy
from lightning_rl.runs.atomic import atomic_write
from lightning_rl.runs.run_folder import local_folder
from lightning_rl.settings.foreign import refuse_sb3_object

METADATA = "lightning_rl"
TOLERANCE = 1e-4
_MASK, _STATE = "action_mask", ("state_h", "state_c")
_NEXT_STATE = ("next_state_h", "next_state_c")
_FAR = 1e4
_CHECKED_STEPS = 8

Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class Deployed(nn.Module):
    """The deterministic policy, from raw observations to the environment's actions."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.leaves = policy.inputs
        recurrent = policy.memory is not None
        extras = [*([_MASK] if _takes_mask(policy) else []), *(_STATE if recurrent else ())]
        self.parts = Layout(policy.action_space).leaves
        actions = [f"action.{part.name}" if part.path else "action" for part in self.parts]
        self.outputs = [*actions, *(_NEXT_STATE if recurrent else ())]
        taken = {*extras, *self.outputs}
        self.inputs = [*(f"obs.{name}" if name in taken else name for name in self.leaves), *extras]

    def forward(self, *inputs: Tensor) -> Any:
        policy, rest = self.policy, list(inputs[len(self.leaves) :])
        obs = dict(zip(self.leaves, inputs, strict=False))
        if _takes_mask(policy):
            obs[MASK] = rest.pop(0)
        elif (observed := policy.observed_mask) is not None:
            obs[MASK] = observed.read(obs)
        unscaled, state = policy.act(obs, tuple(rest) or None)
        action = policy.actions.to_env(unscaled)
        outputs = (*(part.find(action) for part in self.parts), *(state or ()))
        return outputs if len(outputs) > 1 else outputs[0]


def export(
    policy: Policy | str | os.PathLike[str],
    output: str | os.PathLike[str],
    trust_checkpoint: bool = False,
) -> float:
    """Write a policy as `.onnx` or `.pt2`, with a free batch size.

    The file is run and compared with `predict` before it is put in place.

    Args:
        policy: A policy, a checkpoint, or a run folder for its `best.ckpt`.
        output: The file to write.
        trust_checkpoint: Import a custom encoder that the checkpoint names.

    Returns:
        The largest difference from `predict` that the comparison saw.
    """
    path = local_folder("--output", output)
    if path.suffix not in (".onnx", ".pt2"):
        raise InputError(f"--output: name a .onnx or a .pt2 file, not {path}.")
    for package in ("onnx", "onnxscript", "onnxruntime") if path.suffix == ".onnx" else ():
        require(package, "Export to ONNX", "export")
    refuse_sb3_object(policy)
    if not isinstance(policy, Policy):
        policy = load_policy(policy, trust_checkpoint=trust_checkpoint)
    module = Deployed(copy.deepcopy(policy).cpu()).eval()
    rng = np.random.default_rng(0)
    example = tuple(map(torch.from_numpy, _draw(module.policy, 3, None, rng)[1]))
    batch = torch.export.Dim("batch")
    axes = tuple({1 if name in _STATE else 0: batch} for name in module.inputs)
    metadata = json.dumps(_describe(module, example))
    try:
        with quiet_compiler(), contextlib.redirect_stderr(io.StringIO()):
            write = _as_onnx if path.suffix == ".onnx" else _as_program
            contents, run = write(module, example, (axes,), metadata)
    except Exception as error:
        raise RunError(
            f"The policy cannot be exported: {first_line(error.__cause__ or error)[:300]}. A "
            "custom encoder must not branch on its input, or fix the batch size."
        ) from error
    difference = max(_compare(module.policy, run, count, rng) for count in (1, 5))
    if not difference <= TOLERANCE:
        raise RunError(
            f"The export differs from predict by {difference:.2g}, so {path} was not written."
        )
    with atomic_write(path) as file:
        file.write(contents)
    return difference


def _takes_mask(policy: Policy) -> bool:
    """Whether the mask is an input of its own, beside the observation."""
    return policy.spec.masked and policy.observed_mask is None


def _as_program(module: Deployed, example: Any, axes: Any, metadata: str) -> tuple[bytes, Runner]:
    file = io.BytesIO()
    program = torch.export.export(module.requires_grad_(False), example, dynamic_shapes=axes)
    torch.export.save(program, file, extra_files={f"{METADATA}.json": metadata})
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = loaded(*map(torch.from_numpy, inputs))
        return [x.numpy(force=True) for x in ([outputs] if torch.is_tensor(outputs) else outputs)]

    return file.getvalue(), run


def _as_onnx(module: Deployed, example: Any, axes: Any, metadata: str) -> tuple[bytes, Runner]:
    import onnxruntime

    program = torch.onnx.export(module, example, dynamic_shapes=axes, dynamo=True, verbose=False)
    assert program is not None
    graph, names = program.model.graph, [*module.inputs, *module.outputs]
    # A key such as `linear` may also be the name of a value inside the graph.
    inner = (*graph.initializers.values(), *(x for node in graph.all_nodes() for x in node.outputs))
    for value in (*graph.inputs, *inner):
        if value.name in names:
            value.name = f"{value.name}:{METADATA}"
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    model.metadata_props.add(key=METADATA, value=metadata)
    contents = model.SerializeToString()
    session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    return contents, lambda inputs: session.run(None, dict(zip(module.inputs, inputs, strict=True)))


def _describe(module: Deployed, example: Sequence[Tensor]) -> dict[str, Any]:
    inputs = {
        name: {
            "dtype": str(x.numpy().dtype),
            "shape": ["batch" if axis == (name in _STATE) else n for axis, n in enumerate(x.shape)],
        }
        for name, x in zip(module.inputs, example, strict=True)
    }
    described = {"version": __version__, "inputs": inputs, "outputs": module.outputs}
    # JSON has no infinity, so an unbounded space gives it as text.
    spec = json.loads(json.dumps(module.policy.spec.describe()), parse_constant=str)
    return {**described, **spec}


def _draw(
    policy: Policy, count: int, state: Any, rng: np.random.Generator
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Random arguments for `predict`, and the same as inputs of the exported file."""
    space = batch_space(policy.observation_space, count)
    _drop_far_bounds(space)
    space.seed(int(rng.integers(2**31)))
    arguments = {"observation": space.sample(), "state": state}
    inputs = list(Layout(policy.spec.actor_space).split(arguments["observation"]).values())
    if _takes_mask(policy):
        parts = [rng.random((count, size)) for size in action_choices(policy.action_space)]
        inputs.append(np.concatenate([part >= np.median(part, 1)[:, None] for part in parts], 1))
        arguments["action_masks"] = inputs[-1]
    if policy.memory is not None:
        inputs += state or policy.memory.blank(count)
    return arguments, inputs


def _drop_far_bounds(space: spaces.Space[Any]) -> None:
    """Such bounds stand for none. A uniform draw between them would overflow the network."""
    if isinstance(space, spaces.Box):
        space.bounded_below &= space.low > -_FAR
        space.bounded_above &= space.high < _FAR
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            _drop_far_bounds(part)


def _compare(policy: Policy, run: Runner, count: int, rng: np.random.Generator) -> float:
    """The largest difference over several steps: absolute up to 1, and relative above."""
    differences, state = [], None
    for _ in range(_CHECKED_STEPS):
        arguments, inputs = _draw(policy, count, state, rng)
        action, state = policy.predict(**arguments)
        parts = [part.find(action) for part in Layout(policy.action_space).leaves]
        for got, expected in zip(run(inputs), (*parts, *(state or ())), strict=True):
            gap = np.abs(np.subtract(got, expected, dtype=float)) / np.maximum(1, np.abs(expected))
            differences.append(gap.max() if got.shape == expected.shape else np.inf)
    return float(np.max(differences))
