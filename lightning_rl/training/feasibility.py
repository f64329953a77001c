"""Refusing a run that does not suit its environments, its dataset or this machine's memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.footprint import require_room
from lightning_rl.data.data_module import Earlier, EnvDataModule
from lightning_rl.datasets import DatasetSource
from lightning_rl.datasets.dataset import stored_spec
from lightning_rl.envs.spaces import Layout, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.limits import Need
from lightning_rl.replay import Replay


class OpenedData(NamedTuple):
    """What a model is checked against. It takes no memory, so a study can keep thousands.

    Attributes:
        obs: Zeros in the shapes and item sizes of an observation of each training environment.
        further: In a game, the spaces of the policies after the first.
    """

    spec: EnvSpec
    obs: Leaves
    from_tensors: bool
    source: DatasetSource | None
    further: Sequence[EnvSpec] = ()

    @property
    def envs(self) -> int:
        """How many rows `obs` has. Without training environments that is 1."""
        return len(next(iter(self.obs.values())))


def open_data(
    model: Algorithm,
    data: EnvDataModule,
    seed: int,
    rank: int = 0,
    processes: int = 1,
    earlier: Earlier | None = None,
) -> OpenedData:
    """Open the environments and the dataset, as far as the model uses them."""
    if data.dataset is None:
        model.feed.check_dataset(None)
    if model.constraints is not None and not model.feed.collects:
        raise InputError(
            f"model.constraints: {type(model).__name__} collects nothing, so it cannot measure a "
            "cost. Put a penalty into the dataset's reward, and set the limit when you go online."
        )
    if model.constraints is not None and data.env_config.action_repeat > 1:
        raise InputError(
            "model.constraints: data.action_repeat passes on only its last step's info, so costs "
            "would be missed. Repeat actions inside the environment, and sum the costs there."
        )
    spec = data.open(seed, rank, processes, model.feed.collects, earlier, _cost_keys(model))
    if model.constraints is not None and spec.seats is not None:
        raise InputError("model.constraints: cannot be used in a game.")
    if data.envs is None:
        sizes = {x.name: ((1, *x.shape), x.dtype) for x in Layout(spec.observation_space).leaves}
    else:
        sizes = {name: (x.shape, x.dtype) for name, x in data.envs.obs.items()}
    obs = {
        name: np.broadcast_to(np.zeros((), f"u{dtype.itemsize}"), shape)
        for name, (shape, dtype) in sizes.items()
    }
    return OpenedData(spec, obs, data.tensors is not None, data.source, data.further_specs)


def _cost_keys(model: Algorithm) -> list[str]:
    return [*model.constraints.limits] if model.constraints else []


def check_feasible(model: Algorithm, data: OpenedData, processes: int) -> None:
    """`processes` share this machine."""
    require_room(
        [need for member in model.team for need in _needs(member, data, processes)], processes
    )


def require_one_rank(ranks: int) -> None:
    """A game gives each rank another number of moves, and so of updates."""
    if ranks > 1:
        raise InputError(
            "trainer.devices: a game runs on one. Use data.num_workers for more cores."
        )


def _needs(model: Algorithm, data: OpenedData, processes: int) -> list[Need]:
    """Also refuses what does not suit the data."""
    obs, spec = data.obs, model.policy.spec
    if spec.seats is not None:
        rows, leaves = data.envs * len(spec.seats["agents"]), Layout(spec.observation_space).leaves
        obs = {x.name: np.broadcast_to(np.zeros((), x.dtype), (rows, *x.shape)) for x in leaves}
    model.feed.check_dataset(data.source)
    model.check_feasible(obs, processes)
    model.feed.check_batches(obs)
    footprint = model.blueprint.footprint
    needs = footprint.networks(1 + model.optimizer_factory.moments)  # the weights exist already
    if (source := data.source) is not None:
        size = source.steps * Replay.bytes_per_step(stored_spec(source, spec))
        size += source.reading_bytes
        what = f"holding the {source.steps:,} steps of {source.path}"
        needs.append(Need("data.dataset", what, size, advice="Use fewer steps."))
    return needs + model.feed.memory_needs(footprint, obs, data.from_tensors)
