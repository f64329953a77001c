"""The `action_mask` of a Dict observation."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import evaluate, export, load_policy
from lightning_rl.envs.environments import Environments
from tests.runs import assert_same_run, built, small, train
from tests.toys import Toy


class Board(Toy):
    """One value of each part is legal, and none at the end. Anything else costs 1."""

    def __init__(self, sizes=(5,)):
        self.sizes, masks = sizes, [spaces.Box(0, 1, (size,), np.int8) for size in sizes]
        self.action_space = spaces.MultiDiscrete(sizes) if sizes[1:] else spaces.Discrete(*sizes)
        mask = spaces.Tuple(masks) if sizes[1:] else masks[0]
        self.observation_space = spaces.Dict(action_mask=mask, t=Toy.observation_space)

    def observe(self):
        self.legal = self.np_random.integers(self.sizes)
        parts = [np.eye(n)[i] * (self.t < 3) for n, i in zip(self.sizes, self.legal, strict=True)]
        return {"action_mask": parts if self.sizes[1:] else parts[0], "t": super().observe()}

    def pay(self, action):
        return -float((action != self.legal).any())


@pytest.mark.parametrize(
    ("name", "sizes", "frame_stack"), [("DQN", (5,), 2), ("PPO", (5,), 1), ("A2C", (2, 3), 2)]
)
def test_training_and_evaluation_obey_it_and_resume(name, sizes, frame_stack):
    env = functools.partial(Board, sizes)
    data = {"frame_stack": frame_stack, "eval_episodes": 3, "resume_env": "replay"}
    for folder, steps in (("whole", 160), ("parts", 80), ("parts", 160)):
        model = small(name, **({"exploration": 0.5} if name == "DQN" else {}))
        trainer = train(model, env, steps, data, run_dir=folder, val_check_interval=80)
    assert_same_run("whole", "parts")
    assert trainer.run_logger.mean_reward == 0 and model.scores.rewards == [0] * 3
    assert evaluate(load_policy("parts"), env, deterministic=False).rewards == [0] * 10


def test_predict_and_an_export_read_it_from_the_observation(capsys):
    policy = built(small("PPO"), Board).policy
    obs = {"action_mask": np.eye(5, dtype=np.int8), "t": np.zeros((5, 1), np.float32)}
    assert policy.predict(obs)[0].tolist() == [0, 1, 2, 3, 4]
    assert policy.predict(obs, action_masks=np.eye(5)[::-1])[0].tolist() == [4, 3, 2, 1, 0]
    assert "Warning" not in capsys.readouterr().err
    export(policy, "policy.pt2")
    exported = torch.export.load("policy.pt2").module()
    assert exported(*map(torch.from_numpy, obs.values())).tolist() == [0, 1, 2, 3, 4]


def test_a_run_that_began_without_it_acts_and_resumes_as_before(monkeypatch):
    def run(folder, steps):
        data = {"eval_episodes": 3, "resume_env": "replay"}
        train(
            small("DQN", exploration=0.5), Board, steps, data, run_dir=folder, val_check_interval=40
        )

    with monkeypatch.context() as earlier:
        earlier.setattr(Environments, "use_observed_mask", lambda self, wanted: None)
        run("whole", 80), run("parts", 40)
    run("parts", 80)
    assert_same_run("whole", "parts")
    assert evaluate(load_policy("parts/last.ckpt"), Board).mean_reward < 0


def test_a_key_of_another_size_is_only_an_input():
    class Other(Board):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(3)

    assert not built(small("PPO"), Other).policy.spec.masked
