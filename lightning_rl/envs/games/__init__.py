"""PettingZoo's games, each as one Gymnasium environment. PettingZoo itself is never imported."""
