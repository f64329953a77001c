"""One file per algorithm, over an on-policy and an off-policy base."""

from lightning_rl.quick_start import import_torchmetrics

import_torchmetrics()
