"""Building, wrapping, vectorizing and restoring environments. Nothing here imports torch."""
