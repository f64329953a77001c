"""Refusing a run that does not suit its environments or this machine's memory."""

from lightning_rl.algorithms.base import Algorithm
from lightning_rl.algorithms.off_policy import OffPolicyAlgorithm
from lightning_rl.data.replay import Replay
from lightning_rl.envs.spaces import Leaves
from lightning_rl.learner.footprint import require_room
from lightning_rl.limits import Need


def check_feasible(model: Algorithm, obs: Leaves, from_tensors: bool, processes: int) -> None:
    """`processes` share this machine."""
    model.check_feasible(obs, processes)
    footprint, steps = model.footprint, model.steps_per_rollout
    needs = footprint.networks(1 + model.optimizer_factory.moments)  # the weights exist already
    if isinstance(model, OffPolicyAlgorithm):
        size = model.buffer_size
        step_bytes = Replay.bytes_per_step(
            model.policy.spec, model.priority_alpha is not None, on_host=not from_tensors
        )
        needs += [
            Need("model.buffer_size", f"a replay of {size:,} steps", size * step_bytes, size),
            footprint.rollout("model.train_freq", steps, obs),
            footprint.replay_batch(model.batch_size, model.return_steps, obs),
        ]
    else:
        needs.append(footprint.on_policy(steps, getattr(model, "batch_size", None), obs))
    require_room(needs, processes)
