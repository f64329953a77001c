"""Bringing in the models of Stable-Baselines3 and the settings of its RL Zoo."""
