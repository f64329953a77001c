"""Keeping advice that the user cannot act on off the terminal."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

_CHATTY = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
    "lightning.fabric.utilities.seed",
    "lightning.pytorch.accelerators.cuda",
    "lightning.pytorch.trainer.connectors.checkpoint_connector",
)
_NOT_APPLICABLE = (
    r"Your `IterableDataset` has `__len__`",
    r"The number of training batches",
    r"Using ModelCheckpoint with manual optimization",
    r"Checkpoint directory .* exists and is not empty",
    r"It is recommended to use `self.log\('eval/",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"LightningCLI's args parameter",
    r"\s*(By default only one Jsonargparse|``instantiate_classes`` was deprecated)",
    r"The `srun` command is available",
    r"Found \d+ module\(s\) in eval mode",  # target networks are, by design
    r"GPU available but not used",
    r"Be aware that when using `ckpt_path`, callbacks used to create the checkpoint",
)


@contextlib.contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop Lightning's banners and its warnings about supervised training. Others stay."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _CHATTY)}
    for logger in levels:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for message in _NOT_APPLICABLE:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
