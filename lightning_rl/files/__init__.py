"""What is on disk: configs, checkpoints, run folders and the code that they name."""
