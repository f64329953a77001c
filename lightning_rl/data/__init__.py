"""The data module, and the streams of batches that it gives to Lightning."""

from lightning_rl.quick_start import import_torchmetrics

import_torchmetrics()
