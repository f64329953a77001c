"""Small environments that serve as examples and benchmarks."""
