"""Measurements of speed and memory. Run them on an otherwise idle machine."""
