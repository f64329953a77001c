import functools
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from lightning_rl import EnvDataModule, RunError, export, load_policy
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


RESCALED = [
    "ClipAction",
    {"class_path": "RescaleObservation", "init_args": {"min_obs": 0.0, "max_obs": 5.0}},
]
SHIFTED = [
    {"class_path": "RescaleAction", "init_args": {"min_action": 0.0, "max_action": 1.0}},
    {"class_path": "RescaleObservation", "init_args": {"min_obs": -9.0, "max_obs": 0.0}},
    *RESCALED,
]


class Spy(gym.Wrapper):
    """Stands where the deployed file will: right at the environment."""

    is_unseen = True

    def reset(self, **arguments):
        self.seen, self.taken = [(result := self.env.reset(**arguments))[0]], []
        return result

    def step(self, action):
        self.taken.append(action)
        self.seen.append((result := self.env.step(action))[0])
        return result


def assert_acts_alike(policy, make, data, file="policy.onnx"):
    """The policy plays in its wrapped environment. The file gets only the bare one's steps."""
    spy, session = Spy(make()), onnxruntime.InferenceSession(file)
    env, inputs = EnvDataModule(spy, **data).make_env(), session.get_inputs()
    for seed in range(2):
        obs, state, done = env.reset(seed=seed)[0], None, False
        while not done:
            action, state = policy.predict(obs, state)
            obs, _, *ends, _ = env.step(action)
            done = any(ends)
        state = {
            x.name: np.zeros([1 if n == "batch" else n for n in x.shape], np.float32)
            for x in inputs
            if x.name.startswith("state")
        }
        assert len(np.unique(spy.taken)) > 1
        for obs, expected in zip(spy.seen, spy.taken, strict=False):
            feed = Layout(spy.observation_space).split(obs)
            feed = {"obs.action" if k == "action" else k: x[None] for k, x in feed.items()}
            action, *after = session.run(["action", *(f"next_{x}" for x in state)], feed | state)
            state = dict(zip(state, after, strict=True))
            np.testing.assert_allclose(action[0], expected, atol=1e-4)
    return json.loads(session.get_modelmeta().custom_metadata_map["lightning_rl"])


def sensitive(model):
    """An untrained actor gives nearly the same action everywhere, which would hide a fault."""
    with torch.no_grad():
        list(model.policy.actor.network.parameters())[-2].normal_(0, 0.3)
    return model.policy


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("RecurrentPPO", {"frame_stack": 3, "wrappers": SHIFTED, "normalize_obs": True}),
        pytest.param("PPO", {"frame_stack": 12}, marks=pytest.mark.slow),
        pytest.param("RecurrentPPO", {}, marks=pytest.mark.slow),
        pytest.param("SAC", {"wrappers": SHIFTED[:2]}, marks=pytest.mark.slow),
    ],
)
def test_the_file_acts_on_raw_single_observations_as_the_policy_does(name, data, capsys):
    trainer = train(model := small(name), "Pendulum-v1", 32, data)
    policy = sensitive(model)
    trainer.save_checkpoint("policy.ckpt")
    assert cli("export", "--ckpt_path", "policy.ckpt", "--output", "policy.onnx") == 0
    assert "Apply" not in "".join(capsys.readouterr())
    data = {key: value for key, value in data.items() if key != "normalize_obs"}
    metadata = assert_acts_alike(policy, lambda: gym.make("Pendulum-v1"), data)
    assert metadata["wrappers"] == [] and metadata["action_space"]["high"] == 2
    assert metadata["observation_space"]["high"] == [1, 1, 8]


def test_a_stack_of_a_nested_observation_starts_with_its_padding():
    space = spaces.Dict(action=spaces.Discrete(3), arm=spaces.Dict(q=spaces.Box(0, 9, (2,))))
    make = functools.partial(Noise, space, UNEVEN)
    data = {"frame_stack": 3, "stack_padding": {"action": 2, "arm.q": [4, 5]}}
    train(model := small("PPO"), make, 32, data)
    export(policy := sensitive(model), "policy.onnx")
    assert_acts_alike(policy, make, data)


def test_what_cannot_be_inside_is_listed_in_order_with_its_arguments(capsys):
    select = {"class_path": "lightning_rl.SelectObservation", "init_args": {"indices": [0, 1]}}
    data = {"action_repeat": 2, "wrappers": [*SHIFTED[:2], select, RESCALED[1]]}
    export(train(small("A2C"), "Pendulum-v1", 8, data).run_dir, "policy.pt2")
    said, files = "".join(capsys.readouterr()), {"lightning_rl.json": ""}
    assert (
        "1. ActionRepeat(times=2)\n  2. RescaleObservation(min_obs=-9.0, max_obs=0.0)\n"
        "  3. SelectObservation(indices=[0, 1])\n"
    ) in said
    torch.export.load("policy.pt2", extra_files=files)
    metadata = json.loads(files["lightning_rl.json"])
    assert [one["arguments"] for one in metadata["wrappers"]][::2] == [
        {"times": 2},
        {"indices": [0, 1]},
    ]
    assert metadata["observation_space"]["low"] == -9 and metadata["action_space"]["high"] == 2


def test_a_run_without_a_record_of_its_wrappers_gets_them_from_its_simulator(capsys):
    train(small("A2C"), "Pendulum-v1", 8, {"wrappers": SHIFTED[:1]}, run_dir="run")
    checkpoint = torch.load("run/best.ckpt")
    checkpoint["lightning_rl"]["policy"]["spec"]["wrappers"] = None
    torch.save(checkpoint, "old.ckpt")
    obs, policy = torch.zeros(1, 3), load_policy("old.ckpt")
    export("old.ckpt", "whole.pt2")
    assert "no record" not in "".join(capsys.readouterr())
    export(policy, "bare.pt2")
    assert "no record" in "".join(capsys.readouterr())
    whole, bare = (torch.export.load(f"{name}.pt2").module()(obs) for name in ("whole", "bare"))
    np.testing.assert_allclose(whole, 4 * bare - 2, atol=1e-6)
