"""The record of one vector step, and what every kind of vector environment offers."""

from typing import Any, NamedTuple, Protocol

from gymnasium import Space

from lightning_rl.envs.attributes import Request
from lightning_rl.envs.spaces import Leaves
from lightning_rl.errors import InputError

SUCCESS = "is_success"
"""The `info` key that says whether an episode reached its goal."""

SUCCESS_KEYS = (SUCCESS, "success")
"""With the name that ManiSkill, Meta-World and Gymnasium-Robotics' mazes give it."""

LIFE_LOST = "<life lost>"
"""The `info` key that marks an end for learning, in a game that goes on."""

FINAL_LOST = "<final observation lost>"
"""The `info` key that marks a time limit whose final observation a simulator did not give."""


NO_ACTION = "The policy's action is not finite"
"""One of the faults that a tensor environment flags."""


class SpacesChanged(InputError):
    """An environment has other spaces after a reset than it had when it was built."""


class Step(NamedTuple):
    """One step of every environment. Each array is `[env, ...]`, and is never written again.

    A tensor environment's step holds tensors in place of the arrays.

    Attributes:
        obs: What the next action is chosen from. After an episode ends, the next one's first.
        reward: Raw, in float64.
        info: The value of each key in `data.log_info`, or NaN where there was none.
        final_obs: The last observation of each episode that ended. Other rows mean nothing.
        any_ended: False promises that no episode and no life ended, and that all rows are valid.
        terminated: True where the episode ended and no value follows.
        truncated: True where the episode was cut short.
        done: Either of those.
        life_lost: True where no value follows, although the game may go on.
        valid: False where a next-step autoreset spent the step on resetting. Such a step is a
            terminated episode of its own.
        success: `info["is_success"]` where the episode ended, or NaN where there was none.
    """

    obs: Leaves
    reward: Any
    info: dict[str, Any]
    final_obs: Leaves
    any_ended: bool
    terminated: Any
    truncated: Any
    done: Any
    life_lost: Any
    valid: Any
    success: Any


class Vector(Protocol):
    """Environments that step together, and reset an episode in the step that ends it.

    Observations are single frames of the right type and shape. They hold the leaf `MASK` if the
    environments reported legal actions at the last `reset`.

    Attributes:
        count: How many environments there are.
        observation_space: That of one environment.
        action_space: That of one environment.
        resetting: True for those that could not be reset, and will spend the next step on it.
    """

    count: int
    observation_space: Space[Any]
    action_space: Space[Any]
    resetting: Any

    def reset(self, seed: int) -> Leaves:
        """Start every environment anew, with seeds that count up from `seed`."""

    def step(self, actions: Any) -> Step:
        """Step every environment."""

    def ask(self, request: Request, only_first: bool) -> list[Any]:
        """Each environment's answer. A vector that is one object gives one."""

    def save(self) -> list[Any]:
        """The state of the episodes in progress."""

    def restore(self, episodes: list[Any]) -> str | None:
        """Continue the saved episodes, or give the reason why that is not possible."""

    def close(self) -> None:
        """Close the environments."""
