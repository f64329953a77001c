"""What the algorithms have in common whose policy is a value for each discrete action."""

from typing import Any

from gymnasium import spaces
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.inspection import inspect_values
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.errors import InputError
from lightning_rl.optim.schedules import Schedule, ScheduleLike
from lightning_rl.policy.observations import Observation
from lightning_rl.transfers import Array, where


class ActionValues(Algorithm):
    """A greedy policy over action values, which explores with a chance of a random action."""

    def configure_exploration(self, epsilon: ScheduleLike | None, default: Any) -> None:
        """Take `model.exploration`. A schedule that lacks its ends gets the rest from `default`."""
        if "pi" in self._widths and isinstance(self._given.get("net_arch"), dict):
            name = type(self).__name__
            raise InputError(f"model.net_arch.pi: {name} has no actor. Give one list, or `qf`.")
        if isinstance(epsilon, dict) and not epsilon.keys() >= {"start", "end"}:
            epsilon = {**default, **epsilon}
        self.exploration = Schedule(
            "model.exploration", default if epsilon is None else epsilon, 0, 1
        )

    def build_values(self, spec: EnvSpec, widths: list[int], **design: Any) -> None:
        """Create `self.policy`. Without `net_arch`, images get 512 units and vectors `widths`."""
        if not isinstance(space := spec.action_space, spaces.Discrete):
            others = "SAC, TD3 or PPO" if isinstance(space, spaces.Box) else "PPO or A2C"
            raise InputError(
                f"data.env: {type(self).__name__} needs Discrete actions, but the environment "
                f"takes {space}. Use {others}."
            )
        widths = self.widths("qf", [512] if spec.has_images else widths)
        self.policy = self.make_policy(spec, "greedy", widths, image_top="none", **design)

    def configure_optimizers(self) -> Optimizer:
        self.optimizer = self.make_optimizer(self.policy.parameters())
        return self.optimizer

    def explore(self, obs: Leaves, start: Array) -> Array:
        """Epsilon-greedy, decided for each environment."""
        at_random = self.rng.random((len(start), 1)) < self.exploration.at(self.steps)
        uniform = self.policy.actions.uniform(len(start), obs.get(MASK), self.rng)
        if at_random.all():
            return uniform
        return where(at_random, uniform, self.player.act(obs, start, None))

    def q_values(self, observation: Any, action: Any = None, action_masks: Any = None) -> Any:
        """The value of every action, `[batch, action]`, or of the given one, `[batch]`.

        Observations are raw and actions are the environment's own, one or a batch.
        """
        if action is None and hasattr(self, "policy"):
            self.policy.require_mask(action_masks)
        return inspect_values(self, self._q_values, observation, action, action_masks)

    def value(self, observation: Any, action_masks: Any = None) -> Any:
        """The value of the best legal action."""
        return self.q_values(observation, None, action_masks).max(-1)

    def _q_values(self, obs: Observation, action: Tensor | None, mask: Tensor | None) -> Tensor:
        values: Tensor = self.policy.actor(self.policy.encoder(obs), mask)
        return values if action is None else values.gather(1, action).squeeze(1)

    def diagnostics(self) -> dict[str, float]:
        return {**super().diagnostics(), "exploration_rate": self.exploration.at(self.steps)}
