"""SAC with Discrete actions: its arithmetic, its masks, and all that it gets unasked."""

import functools
import math

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from lightning_rl import SAC, InputError, Transitions, export, load_policy
from lightning_rl.optim import fast_path
from tests.parts import SignalAt
from tests.runs import RAW, assert_same_run, built, small, train
from tests.toys import Constant, Masked

LEGAL = torch.tensor([[True, True, True, False]])
OBS = torch.zeros(1, 3)


def fixed(**settings):
    """Chances of 1:1:2 among the legal actions, and critics whose lower values are 1, 2, 3, 9."""
    model = built(SAC(net_arch=[], **settings), Masked)
    for layer in (model.critics.network[0], model.target_critics.copy.network[0]):
        layer.bias.data[:, 0] = torch.tensor([[1.0, 5, 3, 9], [4, 2, 6, 99]])
    model.policy.actor.network[0].bias.data[:] = torch.tensor([1.0, 1, 2, 50]).log()
    batch = Transitions(OBS, torch.tensor([[1]]), torch.ones(1), torch.tensor([0.5]), OBS)
    return model, batch._replace(mask=LEGAL, next_mask=LEGAL)


def test_the_losses_are_expectations_over_the_legal_actions():
    model, batch = fixed(ent_coef=0.2)
    soft_value = (1 + 2 + 2 * 3) / 4 + 0.2 * 1.5 * math.log(2)
    target = 1 + 0.5 * soft_value
    assert model.actor_loss(batch).item() == pytest.approx(-soft_value)
    errors = (5 - target) ** 2 + (2 - target) ** 2
    assert model.critic_loss(batch).item() == pytest.approx(errors / 2)


@pytest.mark.parametrize(
    ("setting", "mask", "target"),
    [
        ("auto", None, 0.5 * math.log(4)),
        ("auto", LEGAL, 0.5 * math.log(3)),
        (0.1, LEGAL, 0.1),
        (9, LEGAL, 0.98 * math.log(3)),
        (0.1, torch.tensor([[False, True, False, False]]), 0),
    ],
)
def test_the_temperature_aims_at_an_entropy_that_the_legal_actions_allow(setting, mask, target):
    model, batch = fixed(ent_coef=f"auto_{math.e}", target_entropy=setting)
    loss = model.temperature_loss(batch._replace(mask=mask), torch.tensor(2.0))
    assert loss.item() == pytest.approx(2 - target)


class Doors(Constant):
    """Pays the number of the door, from 0 to 2, and ends."""

    action_space = spaces.Discrete(3)

    def __init__(self):
        super().__init__(terminates=True)

    def pay(self, action):
        return float(action)


def test_the_policy_becomes_the_softmax_of_the_values():
    rate = {"start": 0.03, "end": 0}
    model = SAC(net_arch=[], ent_coef=1, learning_rate=rate, learning_starts=40, batch_size=32)
    train(model, Doors, 500)
    obs, doors = np.ones((3, 1)), np.arange(3)
    assert model.q_values(obs, doors).min(1) == pytest.approx(doors, abs=0.05)
    softmax = np.exp(doors) / np.exp(doors).sum()
    assert np.exp(model.policy.log_prob(obs, doors)) == pytest.approx(softmax, abs=0.03)
    assert model.value([1.0]) == pytest.approx(2, abs=0.05)


def test_it_keeps_to_its_masks_resumes_exactly_and_exports():
    data = {"eval_episodes": 2, "resume_env": "replay", "num_envs": 2, "frame_stack": 2}

    def run(folder, **options):
        model = small("SAC", prioritized=True, return_steps=2)
        train(model, Masked, 80, data, run_dir=folder, val_check_interval=40, **options)

    run("whole")
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(50)])
    run("parts")
    assert_same_run("whole", "parts")
    export("whole", "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    frames = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32) * 50
    masks = ~np.eye(4, dtype=bool)
    feed = {"obs": frames, "action_mask": masks}
    for state in (one for one in session.get_inputs() if one.name.startswith("state")):
        feed[state.name] = np.zeros((4, *state.shape[1:]), np.float32)
    stacks = np.stack([frames] * 2, 1)
    expected = load_policy("whole").predict(stacks, action_masks=masks)[0]
    assert session.run(None, feed)[0].tolist() == expected.tolist()


def test_it_starts_from_the_policy_of_ppo():
    train(teacher := small("PPO"), Masked, 16, RAW, run_dir="ppo")
    train(model := small("SAC"), Masked, 1, init_from="ppo")
    asked = {"observation": np.full(3, 1000.0), "action": 0, "action_masks": [1, 1, 0, 1]}
    assert model.policy.log_prob(**asked) == pytest.approx(teacher.policy.log_prob(**asked))


@pytest.mark.parametrize("setting", [{"use_sde": True}, {"action_noise": {}}])
def test_noise_for_continuous_actions_is_refused(setting):
    with pytest.raises(InputError, match=f"model.{next(iter(setting))}: needs Box actions"):
        train(small("SAC", **setting), functools.partial(Constant, discrete=True), 1)


def test_an_entropy_that_no_choice_can_have_is_refused():
    with pytest.raises(InputError, match="never below 0"):
        built(SAC(target_entropy=-1), Masked)


@pytest.mark.parametrize("env", [Doors, Masked])
def test_its_update_is_one_graph(env, monkeypatch):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    train(model := small("SAC"), env, 24, compile=True)
    assert model.updater.fast_path.compiled
