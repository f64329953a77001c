"""The Parallelised Q-Network, from Gallici et al. (2025), arXiv:2407.04811."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.algorithms import inspection
from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.blueprint import require_discrete_actions
from lightning_rl.algorithms.rollout_rows import Columns, RolloutRows, joined, spread
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.exploration import EpsilonGreedy
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.functional import lambda_returns
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.metrics import Metrics
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.policy.remembering import Inputs
from lightning_rl.transfers import Array
from lightning_rl.validation import Count, Fraction, Positive, validated

_EXPLORATION = {"kind": "linear", "start": 1.0, "end": 0.01, "steps": 100_000}
_NORMALIZED = {"class_path": "MLP", "init_args": {"norm": "layer"}}


class Returns(NamedTuple):
    """The argument of PQN's `update`: prepared `obs`, `[batch, 1]` actions, `[batch]` returns."""

    obs: Inputs
    action: Tensor
    returns: Tensor


class PQN(Algorithm):
    """Q-learning with no replay and no target. LayerNorm and many environments keep it stable.

    Args:
        n_steps: Vector steps in one rollout.
        n_epochs: Passes over each rollout.
        batch_size: Steps in one minibatch.
        q_lambda: From one-step returns, at 0, to those of the whole rollout, at 1.
        exploration: Epsilon, the chance of a random action. By default it falls from 1 to 0.01 over
            100,000 steps.
        actor_network: A bundled network or your own module. It needs LayerNorm.
    """

    net_arch_keys = (None, "qf")

    @validated("model.")
    def __init__(
        self,
        *,
        n_steps: Count = 128,
        n_epochs: Count = 2,
        batch_size: Count = 128,
        q_lambda: Fraction = 0.65,
        exploration: ScheduleLike | None = None,
        actor_network: ComponentLike | None = _NORMALIZED,
        learning_rate: ScheduleLike = 2.5e-4,
        optimizer: ComponentLike = "RAdam",
        max_grad_norm: Positive | None = 10.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            actor_network=actor_network,
            learning_rate=learning_rate,
            optimizer=optimizer,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self.steps_per_rollout, self.n_epochs, self.batch_size = n_steps, n_epochs, batch_size
        self.q_lambda = q_lambda
        self.exploration = EpsilonGreedy(exploration, _EXPLORATION)
        self.feed = ReturnsFeed(self)

    def build(self, spec: EnvSpec) -> None:
        require_discrete_actions(spec.action_space, type(self).__name__)
        widths = [512] if spec.has_images else [256, 256]
        self.policy = self.make_policy(spec, "greedy", widths, image_top="none", image_norm=True)

    def configure_optimizers(self) -> Optimizer:
        self.optimizer = self.make_optimizer(self.policy.parameters())
        return self.optimizer

    def explore(self, obs: Leaves, start: Array) -> Array:
        """Epsilon-greedy."""
        return self.exploration.act(self.player, obs, start, self.steps, self.rng)

    def update(self, batch: Returns) -> Metrics:
        """One step on the squared error."""
        value = self.policy.actor(self.policy.encoder(batch.obs)).gather(1, batch.action).squeeze(1)
        loss = 0.5 * self.regression(value, batch.returns)
        self.record(q_value=value.mean())
        return {"loss": loss, "grad_norm": self.optimize(loss, self.optimizer)}

    def diagnostics(self) -> dict[str, float]:
        return {**super().diagnostics(), "exploration_rate": self.exploration.at(self.steps)}

    q_values, value = inspection.greedy_q_values, inspection.greedy_value


class ReturnsFeed(RolloutRows):
    """Algorithm 2: compute the Q(lambda) returns once, and regress on them for some epochs."""

    model: PQN

    def learn(self, rollout: Rollout) -> None:
        model, steps = self.model, rollout.to(self.model.device)
        if rollout.game_steps and not rollout.valid.any():
            return
        reward, ends = model.scale_rewards(steps.reward), (steps.terminated, steps.done)
        next_values, past = self.next_values(steps)
        returns = lambda_returns(reward, next_values, *ends, model.gamma, model.q_lambda)
        data = (steps.obs, past, steps.action.flatten(0, 1), returns.float().flatten())
        for _ in range(model.n_epochs):
            for rows in self.shuffled(rollout):
                model.updater.run(self._update_on, model.steps, *data, self.located(rows, steps))

    @torch.no_grad()
    def next_values(self, steps: Experience) -> tuple[Tensor, Any]:
        """The best legal value after each step, also at a time limit, and any memory's past."""
        policy, past = self.model.policy, None

        def following(later: Tensor, final: Tensor) -> Tensor:
            cut = steps.truncated.view(*steps.reward.shape, *[1] * (later.ndim - 2))
            return torch.where(cut, final, later[1:]).flatten(0, 1)

        obs = {name: following(x, steps.final_obs[name]) for name, x in steps.obs.items()}
        needed: Tensor | slice = slice(None)
        with evaluating(policy):
            if policy.memory is None:
                needed = self.needed_rows(steps)
                needed = needed if isinstance(needed, slice) else steps.valid.flatten()
                obs = {name: x[needed] for name, x in obs.items()}
                values = [
                    policy.actor(policy.features(x)[0], x.get(MASK)) for _, x in self.pieces(obs)
                ]
            else:
                (found,), past = self.recall(steps)
                values = [policy.actor(following(found.features, found.final), obs.get(MASK))]
        return spread(joined(values).amax(1), needed).view_as(steps.reward), past

    def _update_on(
        self, obs: Columns, past: Any, action: Tensor, returns: Tensor, located: Any
    ) -> Any:
        batch = Returns(self.inputs(obs, past, located)[0], action[located[0]], returns[located[0]])
        return *self.model.run_update(batch), None
