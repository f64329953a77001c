"""The forms in which environments come, each behind the `Vector` interface."""
