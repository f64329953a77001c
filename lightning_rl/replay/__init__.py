"""One replay for every off-policy algorithm: a storage, a sampler and transforms."""

from lightning_rl.replay.buffer import Replay
from lightning_rl.replay.columns import Field
from lightning_rl.replay.files import ReplayFiles
from lightning_rl.replay.records import Sample, StoredSteps, Window
from lightning_rl.replay.samplers import (
    MixedSampler,
    PrioritizedSampler,
    Sampler,
    UniformSampler,
)
from lightning_rl.replay.sequences import SequenceShape
from lightning_rl.replay.storage import Storage
from lightning_rl.replay.transforms import Transform

__all__ = [
    "Field",
    "MixedSampler",
    "PrioritizedSampler",
    "Replay",
    "ReplayFiles",
    "Sample",
    "Sampler",
    "SequenceShape",
    "Storage",
    "StoredSteps",
    "Transform",
    "UniformSampler",
    "Window",
]
