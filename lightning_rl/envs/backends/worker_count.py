"""How many worker processes step the environments.

The choice follows from the settings and the number of cores. It never depends on a measured time.
"""

from lightning_rl.envs.config import EnvConfig

# Microseconds on one core, from `python -m benchmarks.workers`. That of rendering is an estimate.
_MUJOCO_STEP = {"Humanoid": 300, "Ant": 280, "Walker2d": 160, "Hopper": 150}
_OTHER_MUJOCO_STEP, _ATARI_FRAME, _RENDERED_FRAME = 40, 100, 2_000
_MESSAGES = 200
"""What each worker adds to a vector step, with a margin for its start and its memory."""


def worker_count(config: EnvConfig, count: int, cores: int, only_if_faster: bool) -> int:
    """The number of workers for `count` environments, or 0 to step them in this process.

    Stock simulators share one worker for each core. Each copy of any other environment gets a
    process to itself, since it may hold a simulator that allows only one instance there.
    """
    workers = min(count, cores) if config.is_stock else count
    if not only_if_faster:
        return workers
    if cores <= 2:  # torch's second thread spins between updates, on the core that a worker needs
        return 0
    longest_share = -(-count // min(workers, cores))
    saved = (count - longest_share) * _step_cost(config)
    return workers if saved > _MESSAGES * workers else 0


def _step_cost(config: EnvConfig) -> int:
    """Microseconds, or 0 where nothing is known."""
    cost = _ATARI_FRAME * config.atari["frame_skip"] if config.atari else 0
    if config.is_mujoco:
        known = (cost for name, cost in _MUJOCO_STEP.items() if config.source.name.startswith(name))
        cost = next(known, _OTHER_MUJOCO_STEP)
    return cost * config.action_repeat + (_RENDERED_FRAME if config.pixels else 0)
