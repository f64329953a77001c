"""Recorded steps: their files, their checks, and the memory that they are read into."""

from lightning_rl.datasets.dataset import Dataset, LoggedSteps
from lightning_rl.datasets.opening import open_dataset
from lightning_rl.datasets.source import DatasetSource

__all__ = ["Dataset", "DatasetSource", "LoggedSteps", "open_dataset"]
