"""Where a run stands."""

from dataclasses import dataclass


@dataclass
class Clock:
    """The trainer's count of steps. What makes a batch advances it, and the rest only read it.

    Attributes:
        steps: So far, over all environments and ranks.
    """

    steps: int = 0
