"""Dict observations with very many keys."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_rl import export, load_policy
from lightning_rl.envs.spec import EnvSpec
from lightning_rl.policy import observations
from lightning_rl.policy.observations import Preprocessor
from tests.runs import assert_same_run, small, train
from tests.toys import Noise

VECTORS = {f"v{i}": spaces.Box(i, i + 1, (2,)) for i in range(8)}
MIXED = spaces.Dict(
    a=spaces.Box(0, 1, ()), b=spaces.Discrete(3), c=spaces.Box(0, 9, (2, 3), float), **VECTORS
)


@pytest.mark.parametrize("normalize", [False, True])
def test_many_keys_are_prepared_and_stored_as_a_few_are(normalize, monkeypatch):
    spec = EnvSpec(MIXED, spaces.Discrete(2), normalize_obs=normalize, critic_only=["v0"])
    joined, loaded = Preprocessor(spec), Preprocessor(spec)
    monkeypatch.setattr(observations, "_MANY_LEAVES", 99)
    single = Preprocessor(spec)
    assert joined.joined is not None and single.joined is None
    sample = gym.vector.utils.batch_space(MIXED, 6).sample()
    obs = {key: torch.tensor(x).float() for key, x in sample.items()}
    for one in (joined, single):
        one.update({key: x.unflatten(0, (3, 2)) for key, x in obs.items()})
    torch.testing.assert_close(dict(joined.state_dict()), dict(single.state_dict()))
    loaded.load_state_dict(single.state_dict())
    del obs["v0"]
    for one in (joined, loaded):
        assert list(one(obs)) == list(obs)
        torch.testing.assert_close(one(obs), single(obs))


@pytest.mark.parametrize("normalize", [False, True])
def test_more_keys_cost_no_more_operators(normalize):
    def operators(keys):
        space = spaces.Dict({f"k{i}": spaces.Box(0, 1, (4,)) for i in range(keys)})
        prepare = Preprocessor(EnvSpec(space, spaces.Discrete(2), normalize_obs=normalize))
        obs, seen = {key: torch.zeros(1, 4) for key in space}, []

        class Counting(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(func)
                return func(*args, **(kwargs or {}))

        with Counting():
            prepare(obs)
        return seen

    assert operators(200) == operators(10)


def test_a_run_with_many_keys_resumes_loads_and_exports():
    env, data = functools.partial(Noise, MIXED), {"normalize_obs": True, "eval_episodes": 1}
    data |= {"resume_env": "replay", "frame_stack": 2}
    for folder, steps in (("whole", 20), ("parts", 10), ("parts", 20)):
        train(model := small("A2C"), env, steps, data, run_dir=folder, val_check_interval=10)
    assert_same_run("whole", "parts")
    policy, obs = load_policy("parts/last.ckpt"), model.policy.observation_space.sample()
    np.testing.assert_array_equal(policy.predict(obs)[0], model.policy.predict(obs)[0])
    assert export(policy, "policy.pt2") < 1e-5


@pytest.mark.parametrize("normalize", [False, True])
def test_predict_on_many_vectors_follows_the_policys_definition(normalize):
    space = spaces.Dict(a=spaces.Box(0, 1, ()), c=spaces.Box(0, 9, (2, 3), float), **VECTORS)
    model = small("A2C")
    train(model, functools.partial(Noise, space), 10, {"normalize_obs": normalize})
    obs = gym.vector.utils.batch_space(space, 4).sample()
    expected, _ = model.policy.act({key: torch.tensor(x).float() for key, x in obs.items()})
    np.testing.assert_allclose(model.policy.predict(obs)[0], expected.detach(), atol=1e-6)
