"""One replay for every off-policy algorithm: a storage, a sampler and transforms."""

from lightning_rl.data.replay.buffer import Replay
from lightning_rl.data.replay.columns import Field
from lightning_rl.data.replay.files import ReplayFiles
from lightning_rl.data.replay.records import Sample, StoredSteps, Window
from lightning_rl.data.replay.samplers import (
    MixedSampler,
    PrioritizedSampler,
    Sampler,
    UniformSampler,
)
from lightning_rl.data.replay.storage import Storage
from lightning_rl.data.replay.transforms import Transform

__all__ = [
    "Field",
    "MixedSampler",
    "PrioritizedSampler",
    "Replay",
    "ReplayFiles",
    "Sample",
    "Sampler",
    "Storage",
    "StoredSteps",
    "Transform",
    "UniformSampler",
    "Window",
]
