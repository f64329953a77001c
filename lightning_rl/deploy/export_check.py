"""Episodes that `predict` plays, against which an exported file is checked."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import ObservationWrapper, spaces
from gymnasium.vector.utils import batch_space

from lightning_rl.config.trust import distrusting
from lightning_rl.deploy.deployed import Deployed
from lightning_rl.envs import chain
from lightning_rl.envs.config import EnvConfig
from lightning_rl.envs.environments import Environments
from lightning_rl.envs.spaces import MASK, SINGLE, Layout, Leaves, action_choices, nest
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.envs.stacking import first_stacks, pushed
from lightning_rl.errors import InputError

Runner = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]

_EPISODES, _REAL_STEPS, _RANDOM_STEPS = 2, 200, 8
_FAR = 1e4


class Checked(NamedTuple):
    """One step, as a batch of one: what the file takes besides its state, and must give."""

    inputs: list[np.ndarray]
    action: list[np.ndarray]
    memory: Sequence[np.ndarray]


@contextlib.contextmanager
def simulator_of(
    data: Mapping[str, Any], source: Path | None, trained: EnvSpec
) -> Iterator[Environments | None]:
    """A run's environment, if it is one of Gymnasium's simulators, and is installed.

    Any other may be a real machine, which an export must not move.
    """
    known = inspect.signature(EnvConfig.from_settings).parameters
    with contextlib.ExitStack() as stack:
        envs = None
        with contextlib.suppress(InputError), distrusting(source, {"data": data}, {}):
            settings: dict[str, Any] = {"env": None}
            settings |= {key: data[key] for key in data.keys() & known}
            if (config := EnvConfig.from_settings(**settings)).is_stock:
                stack.callback((built := Environments(config, single_episode=True)).close)
                built.require_fit(trained)
                envs = built
        yield envs


def episodes(module: Deployed, simulator: Environments | None) -> list[list[Checked]]:
    """Real ones in the simulator. Without it, the observations are drawn at random."""
    played = []
    for seed in range(_EPISODES):
        steps = _real(module, simulator, seed) if simulator else _random(module, seed)
        played.append(list(steps))
    return played


def compare(module: Deployed, run: Runner, played: list[list[Checked]]) -> float:
    """The largest difference: absolute up to 1, and relative above.

    The file plays each episode with its own state. Then it takes several steps as one batch.
    """
    gaps: list[float] = []
    alone = []
    for episode in played:
        state = [x.numpy() for x in module.blank_state(1).values()]
        for step in episode:
            outputs = run([*step.inputs, *state])
            gaps += map(_gap, outputs, (*step.action, *step.memory))
            alone.append(([*step.inputs, *state], step.action))
            state = list(outputs[len(step.action) :])
    inputs, actions = zip(*alone[:: max(1, len(alone) // 5)], strict=True)
    columns = zip(module.inputs, zip(*inputs, strict=True), strict=True)
    outputs = run([np.concatenate(x, module.batch_axis(name)) for name, x in columns])
    gaps += map(_gap, outputs, map(np.concatenate, zip(*actions, strict=True)))
    return float(np.max(gaps))


def _gap(got: np.ndarray, expected: np.ndarray) -> float:
    if got.shape != expected.shape:
        return np.inf
    return float(
        (np.abs(np.subtract(got, expected, dtype=float)) / np.maximum(1, abs(expected))).max()
    )


class _Prediction:
    """`predict` over one episode."""

    def __init__(self, module: Deployed) -> None:
        self._module = module
        self._state: Any = None

    def __call__(self, frames: Leaves, obs: Leaves) -> tuple[Any, Checked]:
        """From raw `frames`, and what the policy sees of them."""
        module, policy = self._module, self._module.policy
        stacked = nest(policy.spec.actor_space, (obs[leaf.name] for leaf in module.leaves))
        mask = obs[MASK] if module.takes_mask else None
        action, self._state = policy.predict(stacked, self._state, action_masks=mask)
        own = module.rescalings.of("action", action)
        inputs = [np.array(frames[leaf.name], leaf.dtype) for leaf in module.leaves]
        inputs += [] if mask is None else [mask.copy()]
        return action, Checked(inputs, [x.find(own) for x in module.parts], self._state or ())


def _real(module: Deployed, envs: Environments, seed: int) -> Iterator[Checked]:
    raw: list[np.ndarray] = []
    if count := len(module.rescalings.steps["observation"]):
        observers = [x for x in chain.layers(envs.first) if isinstance(x, ObservationWrapper)]
        innermost: Any = observers[count - 1]
        rescale = innermost.func

        def noting(frame: np.ndarray) -> Any:
            raw.append(frame)
            return rescale(frame)

        innermost.func = noting
    envs.use_observed_mask(module.policy.spec.mask_in_obs)
    predict, obs = _Prediction(module), envs.reset(seed)
    for _ in range(_REAL_STEPS):
        frames = {name: x[:, -1] if module.depth > 1 else x for name, x in obs.items()}
        action, checked = predict({SINGLE: raw.pop()[None]} if raw else frames, obs)
        yield checked
        if (step := envs.step(action, 0)).any_ended:
            return
        obs = step.obs


def _random(module: Deployed, seed: int) -> Iterator[Checked]:
    spec, rng = module.policy.spec, np.random.default_rng(seed)
    space = copy.deepcopy(module.rescalings.spaces["observation"])
    layout, space = Layout(space), batch_space(space, 1)
    _drop_far_bounds(space)
    space.seed(seed)
    predict, obs = _Prediction(module), None
    for _ in range(_RANDOM_STEPS + module.depth):
        frames = layout.split(space.sample())
        seen = {name: module.rescalings.of("observation", x) for name, x in frames.items()}
        if module.takes_mask:
            parts = [rng.random((1, size)) for size in action_choices(spec.action_space)]
            seen = {**seen, MASK: np.concatenate([x >= np.median(x) for x in parts], 1)}
        if module.depth > 1:
            seen = pushed(obs, seen) if obs else first_stacks(seen, module.depth, spec.padding)
        yield predict(frames, obs := seen)[1]


def _drop_far_bounds(space: spaces.Space[Any]) -> None:
    """Such bounds stand for none. A uniform draw between them would overflow the network."""
    if isinstance(space, spaces.Box):
        space.bounded_below &= space.low > -_FAR
        space.bounded_above &= space.high < _FAR
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            _drop_far_bounds(part)
