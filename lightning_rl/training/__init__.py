"""The trainer: loops, callbacks, resume, signals, distribution and settings."""

from lightning_rl.quick_start import import_torchmetrics

import_torchmetrics()
