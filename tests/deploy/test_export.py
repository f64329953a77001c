import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import RunError, export
from lightning_rl.envs.spaces import Layout
from lightning_rl.policy.actions import ContinuousActions
from tests.parts import Tiny
from tests.runs import built, cli, small, train
from tests.toys import Constant, Masked, Noise

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
NESTED = spaces.Dict(
    eye=IMAGE, action=spaces.Discrete(3), arm=spaces.Dict(q=spaces.Box(999, 1001, (2,)))
)
UNEVEN = spaces.Box(np.float32([0, -5]), np.float32([1, 10]))
CASES = {
    "SAC": (functools.partial(Noise, None, UNEVEN), {"encoder": Tiny}),
    "TD3": (functools.partial(Noise, NESTED, UNEVEN), {}),
    "DDPG": (functools.partial(Noise, IMAGE), {}),
    "DQN": (functools.partial(Masked, observation_space=IMAGE), {"dueling": True}),
    "TQC": (functools.partial(Noise, None, UNEVEN), {}),
    "CrossQ": (functools.partial(Noise, NESTED, UNEVEN), {}),
    "FlashSAC": (functools.partial(Noise, NESTED, UNEVEN), {}),
    "QRDQN": (Masked, {"dueling": True, "noisy": True}),
    "PQN": (functools.partial(Masked, observation_space=IMAGE), {}),
    "A2C": (functools.partial(Masked, spaces.MultiDiscrete([2, 5], start=[3, -1])), {}),
    "PPO": (functools.partial(Noise, None, UNEVEN), {"squash": True}),
    "RecurrentPPO": (functools.partial(Masked, observation_space=NESTED), {"n_lstm_layers": 2}),
}
# Plays one episode's observations, carrying its own state from step to step.
DEPLOYMENT = """
import sys, numpy as np, onnxruntime
session, episode = onnxruntime.InferenceSession("policy.onnx"), np.load("episode.npz")
names = [entry.name for entry in session.get_inputs()]
state = {name: np.zeros((2, 1, 8), np.float32) for name in names if name.startswith("state_")}
for t, expected in enumerate(episode["expected"]):
    feed = {name: episode[name][t : t + 1] for name in names if name not in state}
    action, *following = session.run(None, feed | state)
    state = dict(zip(state, following))
    np.testing.assert_allclose(action[0], expected, rtol=0, atol=1e-4)
if state:
    np.testing.assert_allclose(following, episode["last_state"], rtol=0, atol=1e-4)
assert "torch" not in sys.modules
print(session.get_modelmeta().custom_metadata_map["lightning_rl"])
"""


# The quick cases have between them every kind of input, a normalizer, a mask and a state.
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("SAC", "RecurrentPPO") else pytest.param(name, marks=pytest.mark.slow)
        for name in CASES
    ],
)
def test_onnx_matches_predict_over_an_episode_in_a_process_without_torch(name):
    make, settings = CASES[name]
    model = small(name, **settings)
    data = {"normalize_obs": True, "normalize_images": name in ("TD3", "DQN")}
    train(model, make, 32, data, run_dir="run")
    assert cli("export", "--ckpt_path", "run", "--output", "policy.onnx", "--trust_checkpoint") == 0
    env, state, steps = make(), None, []
    env.is_over = lambda: False
    obs, _ = env.reset(seed=0)
    for _ in range(env.limit):
        mask = getattr(env, "mask", None)
        action, state = model.policy.predict(obs, state, action_masks=mask)
        leaves = Layout(env.observation_space).split(obs)
        steps.append({"obs.action" if k == "action" else k: v for k, v in leaves.items()})
        steps[-1] |= {"expected": action, "action_mask": mask if mask is not None else 0}
        obs, *_ = env.step(action)
    np.savez(
        "episode.npz", last_state=state or 0, **{k: [step[k] for step in steps] for k in steps[0]}
    )
    metadata = json.loads(subprocess.check_output([sys.executable, "-c", DEPLOYMENT]))
    assert metadata["action_space"]["kind"] == type(env.action_space).__name__
    assert metadata["preprocessing"]["frame_stack"] == 1
    assert all("batch" in entry["shape"] for entry in metadata["inputs"].values())


@pytest.mark.parametrize("name", ["SAC", "RecurrentPPO"])
def test_a_torch_program_takes_any_batch_size(name):
    model = small(name)
    export(train(model, "Pendulum-v1", 32, {"normalize_obs": True}).run_dir, "policy.pt2")
    program = torch.export.load("policy.pt2").module()
    for size in (1, 7):
        obs, state = torch.randn(size, 3), [torch.zeros(1, size, 8)] * 2
        action = program(obs) if name == "SAC" else program(obs, *state)[0]
        np.testing.assert_allclose(action, model.policy.predict(obs.numpy())[0], atol=1e-5)


def test_a_file_that_differs_from_predict_is_not_written(monkeypatch):
    policy = built(small("SAC"), "Pendulum-v1").policy
    monkeypatch.setattr(ContinuousActions, "to_env_tensor", lambda self, action: action)
    with pytest.raises(RunError, match="differs from predict"):
        export(policy, "policy.pt2")
    assert not Path("policy.pt2").exists()


def test_the_largest_float_as_a_bound_stands_for_none():
    far = np.finfo(np.float32).max
    model, env = small("SAC", net_arch=[64, 64]), Constant()
    env.observation_space = spaces.Box(-far, far, (64,))
    env.observe = lambda: np.ones(64, np.float32)
    export(built(model, env).policy, "policy.pt2")
    action = torch.export.load("policy.pt2").module()(torch.ones(1, 64))
    np.testing.assert_allclose(action, model.policy.predict(np.ones((1, 64)))[0], atol=1e-5)
