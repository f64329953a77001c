"""The trainer: loops, callbacks, resume, signals, distribution and settings."""
