"""A policy as one file that runs without this package: ONNX, or a `torch.export` program."""

import contextlib
import copy
import io
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl import __version__
from lightning_rl.config.sb3_inputs import refuse_sb3_object
from lightning_rl.deploy.deployed import Deployed
from lightning_rl.deploy.export_check import Runner, compare, episodes, simulator_of
from lightning_rl.envs import chain
from lightning_rl.errors import InputError, RunError, first_line, notice, require
from lightning_rl.optim.compiler_output import quiet_compiler
from lightning_rl.policy.loading import agents_policy
from lightning_rl.policy.policy import Policy
from lightning_rl.process_state import left_as_found
from lightning_rl.storage.atomic import atomic_write
from lightning_rl.storage.checkpoint import SECTION, locate, read_checkpoint
from lightning_rl.storage.run_folder import local_folder

METADATA = "lightning_rl"
TOLERANCE = 1e-4


def export(
    policy: Policy | str | os.PathLike[str],
    output: str | os.PathLike[str],
    trust_checkpoint: bool = False,
    agent: str | None = None,
) -> float:
    """Write a policy as `.onnx` or `.pt2`, with a free batch size.

    The file takes one step of the environment's own observation, and gives the environment's own
    action. It is run and compared with `predict` before it is put in place.

    Args:
        policy: A policy, a checkpoint, or a run folder for its `best.ckpt`.
        output: The file to write.
        trust_checkpoint: Import a custom encoder that the checkpoint names.
        agent: In a game, whose policy.

    Returns:
        The largest difference from `predict` that the comparison saw.
    """
    refuse_sb3_object(policy)
    if isinstance(policy, Policy):
        return export_saved(policy.seated(agent), output, {}, None)
    checkpoint = read_checkpoint(source := locate(policy))
    loaded = agents_policy(checkpoint, source, trust_checkpoint, {}, agent)
    return export_saved(loaded, output, checkpoint[SECTION]["settings"]["data"], source)


@left_as_found()
def export_saved(
    policy: Policy, output: str | os.PathLike[str], data: Mapping[str, Any], source: Path | None
) -> float:
    """`export`, for a policy that was saved at `source` with these `data` settings."""
    path = local_folder("--output", output)
    if path.suffix not in (".onnx", ".pt2"):
        raise InputError(f"--output: name a .onnx or a .pt2 file, not {path}.")
    for package in ("onnx", "onnxscript", "onnxruntime") if path.suffix == ".onnx" else ():
        require(package, "Export to ONNX", "export")
    policy = copy.deepcopy(policy).cpu()
    with simulator_of(data, source, policy.spec) as simulator:
        if simulator and policy.spec.wrappers is None:
            policy.spec = replace(policy.spec, wrappers=chain.describe(simulator.first))
        module = Deployed(policy).eval()
        played = episodes(module, simulator)
    example = tuple(torch.from_numpy(x.repeat(3, 0)) for x in played[0][0].inputs)
    example += tuple(module.blank_state(3).values())
    batch = torch.export.Dim("batch")
    axes = tuple({module.batch_axis(name): batch} for name in module.inputs)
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
    if not (difference := compare(module, run, played)) <= TOLERANCE:
        raise RunError(
            f"The export differs from predict by {difference:.2g}, so {path} was not written."
        )
    with atomic_write(path) as file:
        file.write(contents)
    _say_what_is_outside(module, path, data)
    return difference


def _say_what_is_outside(module: Deployed, path: Path, data: Mapping[str, Any]) -> None:
    if module.outside is None:
        named = ("atari", "action_repeat", "pixels", "wrappers")
        steps = {**data, **module.policy.spec.preprocessing}
        known = [f"{key}: {steps[key]}" for key in named if steps.get(key) not in (None, 1, [])]
        notice(
            f"This policy has no record of its environment's wrappers, so none is inside {path}. "
            f"Apply those of training yourself{': ' * bool(known)}{'; '.join(known)}."
        )
    elif module.outside:
        steps = {
            f"{place}. {one['name']}": ", ".join(f"{k}={v!r}" for k, v in one["arguments"].items())
            for place, one in enumerate(module.outside, 1)
        }
        listed = "".join(f"\n  {name}({arguments})" for name, arguments in steps.items())
        notice(f"These cannot be inside {path}. Apply them yourself, innermost first:{listed}")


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
    inputs = {}
    for name, x in zip(module.inputs, example, strict=True):
        shape: list[int | str] = list(x.shape)
        shape[module.batch_axis(name)] = "batch"
        inputs[name] = {"dtype": str(x.numpy().dtype), "shape": shape}
    described = {"version": __version__, "inputs": inputs, "outputs": module.outputs}
    described |= module.policy.spec.describe() | module.describe()
    # JSON has no infinity, so an unbounded space gives it as text.
    found: dict[str, Any] = json.loads(json.dumps(described), parse_constant=str)
    return found
