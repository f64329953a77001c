"""The LightningModule under every algorithm: evaluation, checkpoints and its place in a run."""
