"""Experience: collection, evaluation and replay."""
