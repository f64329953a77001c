"""One trained policy: export and video."""
