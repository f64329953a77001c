"""A wrapper for policies that never knew of action masks."""

from typing import Any

import gymnasium as gym


class Unmasked(gym.Wrapper[Any, Any, Any, Any]):
    """Hides the legal actions that an environment reports, which Stable-Baselines3 ignores."""

    def action_masks(self) -> None:
        """This comes before the environment's own method, and before its `info`."""
