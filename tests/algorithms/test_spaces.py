"""Every kind of space trains, saves, loads and acts. The toys assert that actions are legal."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

from lightning_rl import InputError, RunError, evaluate, load_policy
from lightning_rl.envs.spaces import action_choices
from tests.runs import ALL, GREEDY, ON_POLICY, small, train
from tests.toys import Masked, Noise

NESTED = spaces.Dict(
    arm=spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2, 2), np.float64)]),
    deep=spaces.Dict(eye=spaces.Box(0, 255, (8, 8, 3), np.uint8), bits=spaces.MultiBinary((2, 2))),
    dials=spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 0]]),
    count=spaces.Box(0, 9, (), np.uint16),
)
OBSERVATIONS = [
    spaces.Box(-1, 1, ()),
    spaces.Box(-5, 5, (2, 3), np.int32),
    spaces.Box(0, 1, (2,), bool),
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(3),
    spaces.Box(0, 255, (40, 36, 3), np.uint8),
    spaces.Box(0, 255, (3, 40, 36), np.uint8),
]
BOXES = [
    spaces.Box(-0.1, 0.3, (2, 3), np.float64),
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 9, (2,), int),
]
CHOICES = [
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 0]]),
    spaces.MultiBinary((2, 2)),
]


def check(name, env, **data):
    model = small(name)
    trainer = train(model, env, 48, {"eval_episodes": 1, "normalize_obs": True, **data})
    policy = load_policy(trainer.run_dir)
    obs = policy.observation_space.sample()
    masks = np.ones(sum(action_choices(policy.action_space))) if policy.spec.masked else None
    for deterministic in (False, True):
        action, _ = policy.predict(obs, deterministic=deterministic, action_masks=masks)
        assert policy.action_space.contains(np.asarray(action))
    np.testing.assert_array_equal(action, model.policy.predict(obs, action_masks=masks)[0])
    assert policy.observation_space == model.policy.observation_space
    return policy


@pytest.mark.parametrize("space", OBSERVATIONS, ids=lambda space: str(space)[:40])
@pytest.mark.parametrize("name", ["DQN", "PPO"])
def test_each_kind_of_observation(name, space):
    check(name, functools.partial(Noise, space, CHOICES[0]))


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("name", ALL)
def test_nested_observations(name, frame_stack):
    env = functools.partial(Noise, NESTED, CHOICES[0] if name in GREEDY else None)
    check(name, env, num_envs=2, frame_stack=frame_stack)


@pytest.mark.parametrize("space", BOXES, ids=str)
@pytest.mark.parametrize("name", ["SAC", "TD3", "PPO"])
def test_continuous_actions(name, space):
    check(name, functools.partial(Noise, None, space))


@pytest.mark.parametrize("space", [*CHOICES, spaces.Box(-np.inf, np.inf, (2,))], ids=str)
@pytest.mark.parametrize("name", ON_POLICY)
def test_on_policy_actions(name, space):
    check(name, functools.partial(Noise, None, space))


@pytest.mark.parametrize(
    ("name", "space", "through"),
    [(name, CHOICES[0], way) for name in (*GREEDY, *ON_POLICY) for way in ("method", "info")]
    + [(name, space, "method") for name in ON_POLICY for space in CHOICES[1:]],
    ids=str,
)
def test_masks_hold_in_collection_evaluation_and_predict(name, space, through):
    make = functools.partial(Masked, space, through)
    policy = check(name, make, num_envs=2)
    assert len(evaluate(policy, make, 5, deterministic=False).rewards) == 5
    env, state = make(), None
    obs, _ = env.reset(seed=0)
    for _ in range(6):
        action, state = policy.predict(obs, state, action_masks=env.mask)
        obs, *_ = env.step(action)
    with pytest.raises(InputError, match="allows no action"):
        policy.predict(obs, action_masks=np.zeros_like(env.mask))


def test_a_mask_with_no_legal_action_is_named():
    class Cornered(Masked):
        def observe(self):
            observation = super().observe()
            self.mask &= self.t != 1
            return observation

    with pytest.raises(RunError, match=r"mask of environment 0 allows no action at step \d+"):
        train(small("PPO"), Cornered, 32)


@pytest.mark.parametrize(
    ("name", "observations", "actions", "message"),
    [
        ("PPO", spaces.Dict(mission=spaces.Text(5)), None, "Text at 'mission'"),
        (
            "PPO",
            None,
            spaces.Tuple([CHOICES[0], spaces.Text(5)]),
            "Text action space is not supported",
        ),
        ("PPO", spaces.Box(0, 255, (40, 40, 40), np.uint8), None, r"\(40, 40, 40\), which could"),
        ("TQC", None, CHOICES[0], "TQC needs continuous .* Use DQN, SAC, PPO or A2C"),
        ("SAC", None, spaces.MultiDiscrete([2, 2]), "SAC needs continuous .* Use PPO or A2C"),
        ("DQN", None, BOXES[0], "DQN needs Discrete actions"),
    ],
)
def test_an_unusable_space_is_named_and_nothing_is_written(
    name, observations, actions, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        train(small(name), functools.partial(Noise, observations, actions), 10)
    assert not list(tmp_path.iterdir())
