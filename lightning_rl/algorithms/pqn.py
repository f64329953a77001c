"""The Parallelised Q-Network, from Gallici et al. (2025), arXiv:2407.04811."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rl import checks
from lightning_rl.algorithms.action_values import ActionValues
from lightning_rl.algorithms.latest_rollout import Columns, LatestRollout, flatten, joined
from lightning_rl.config.imports import ComponentLike
from lightning_rl.envs.spaces import MASK, Leaves
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.experience.rollout import Experience, Rollout
from lightning_rl.functional import lambda_returns
from lightning_rl.networks.modes import evaluating
from lightning_rl.optim.schedules import ScheduleLike
from lightning_rl.optim.updater import Metrics
from lightning_rl.policy.observations import Observation
from lightning_rl.transfers import upload

_EXPLORATION = {"kind": "linear", "start": 1.0, "end": 0.01, "steps": 100_000}
_NORMALIZED = {"class_path": "MLP", "init_args": {"norm": "layer"}}


class Returns(NamedTuple):
    """The argument of PQN's `update`: prepared `obs`, `[batch, 1]` actions, `[batch]` returns."""

    obs: Observation
    action: Tensor
    returns: Tensor


class PQN(LatestRollout, ActionValues):
    """Q-learning with no replay and no target. LayerNorm and many environments keep it stable.

    Args:
        n_steps: Vector steps in one rollout.
        n_epochs: Passes over each rollout.
        batch_size: Steps in one minibatch.
        q_lambda: From one-step returns, at 0, to those of the whole rollout, at 1.
        exploration: Epsilon, the chance of a random action. By default it falls from 1 to 0.01 over
            100,000 steps.
        actor_network: A bundled network or your own module. It needs LayerNorm.
        learning_rate: A number or a schedule.
        optimizer: A name in `torch.optim`, or `{class_path, init_args}`.
        max_grad_norm: Clips the norm of the gradient.
    """

    def __init__(
        self,
        *,
        n_steps: int = 128,
        n_epochs: int = 2,
        batch_size: int = 128,
        q_lambda: float = 0.65,
        exploration: ScheduleLike | None = None,
        actor_network: ComponentLike | None = _NORMALIZED,
        learning_rate: ScheduleLike = 2.5e-4,
        optimizer: ComponentLike = "RAdam",
        max_grad_norm: float | None = 10.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            actor_network=actor_network,
            learning_rate=learning_rate,
            optimizer=optimizer,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        self.steps_per_rollout = checks.count("model.n_steps", n_steps)
        self.n_epochs = checks.count("model.n_epochs", n_epochs)
        self.batch_size = checks.count("model.batch_size", batch_size)
        self.q_lambda = checks.number("model.q_lambda", q_lambda, 0, 1)
        self.configure_exploration(exploration, _EXPLORATION)

    def build(self, spec: EnvSpec) -> None:
        self.build_values(spec, [256, 256], image_norm=True)

    def learn(self, rollout: Rollout) -> None:
        """Algorithm 2: compute the Q(lambda) returns once, and regress on them for some epochs."""
        steps = rollout.to(self.device)
        reward, ends = self.scale_rewards(steps.reward), (steps.terminated, steps.done)
        returns = lambda_returns(reward, self.next_values(steps), *ends, self.gamma, self.q_lambda)
        data = (flatten(steps.obs), steps.action.flatten(0, 1), returns.float().flatten())
        for rows in self.shuffled_rows(rollout, self.batch_size):
            self.updater.run(self._update_on_rows, self.steps, *data, upload(rows, self.device))

    def update(self, batch: Returns) -> Metrics:
        """One step on the squared error."""
        value = self.policy.actor(self.policy.encoder(batch.obs)).gather(1, batch.action).squeeze(1)
        loss = 0.5 * self.regression(value, batch.returns)
        self.record(q_value=value.mean())
        return {"loss": loss, "grad_norm": self.optimize(loss, self.optimizer)}

    @torch.no_grad()
    def next_values(self, steps: Experience) -> Tensor:
        """The best legal action's value after each step, also where a time limit cut it."""
        following = {}
        for name, x in steps.obs.items():
            cut = steps.truncated.view(*steps.reward.shape, *[1] * (x.ndim - 2))
            following[name] = torch.where(cut, steps.final_obs[name], x[1:])
        with evaluating(self.policy):
            values = [
                self.policy.actor(self.policy.features(obs)[0], obs.get(MASK)).amax(1)
                for _, obs in self.pieces(flatten(following))
            ]
        return joined(values).view_as(steps.reward)

    def check_feasible(self, obs: Leaves, processes: int) -> None:
        self.require_whole_minibatch(self.batch_size, obs)

    def _update_on_rows(self, obs: Columns, action: Tensor, returns: Tensor, rows: Tensor) -> Any:
        prepared = self.policy.preprocessor({name: x[rows] for name, x in obs.items()})
        return self.outputs(self.update(Returns(prepared, action[rows], returns[rows])))
