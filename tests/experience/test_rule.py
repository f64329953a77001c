"""A rule is scored on the same episodes as a policy."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium.spaces import Discrete
from stable_baselines3.common.env_util import make_vec_env

from lightning_rl import InputError, Quadrotor, RunError, evaluate, load_policy
from tests.runs import cli, small, train
from tests.toys import Masked, Shop, Toy


def test_a_rule_that_copies_a_policy_gets_its_scores_from_python_and_the_command_line():
    data = {"eval_episodes": 3, "max_episode_steps": 9, "frame_stack": 2}
    train(small("PPO"), "Pendulum-v1", 16, data, run_dir="run", seed=5)
    Path("rule.py").write_text(
        "from lightning_rl import load_policy\n"
        "policy = load_policy('run')\n"
        "def act(obs): return policy.predict(obs)[0]\n"
    )
    assert cli("validate", "--ckpt_path", "run", "--output", "policy.json") == 0
    expected = json.loads(Path("policy.json").read_text())["rewards"]
    for name in ("act", "policy"):
        words = ["--policy", f"rule.py:{name}", "--config", "run/config.yaml"]
        assert cli("validate", *words, "--output", "rule.json") == 0
        assert json.loads(Path("rule.json").read_text())["rewards"] == pytest.approx(expected)
    assert cli("report", "run", "--baseline", "rule=rule.json") == 0
    assert cli("validate", *words, "--ckpt_path", "run") == 2


def test_a_recurrent_predict_keeps_its_state_and_stable_baselines3s_works():
    class Foreign:
        predict = staticmethod(load_policy(train(small("RecurrentPPO"), Shop, 16).run_dir).predict)

    own = evaluate(Foreign.predict.__self__, Shop, 2).rewards
    assert evaluate(Foreign(), Shop, 2).rewards == pytest.approx(own)
    peer = sb3.A2C("MlpPolicy", make_vec_env("CartPole-v1"))
    one_by_one = evaluate(lambda obs: peer.predict(obs, deterministic=True)[0], "CartPole-v1", 3)
    assert evaluate(peer, "CartPole-v1", 3).rewards == one_by_one.rewards


def test_a_rule_takes_masks_nested_actions_and_tensor_environments():
    def best(obs):
        cue = int(obs[0] > 0)
        return {"machine": 1 + cue, "amount": 3 + 4 * cue, "flags": [1, 1]}

    assert evaluate(best, Shop, 2).rewards == [10, 10]
    masked = Masked(Discrete(4))  # it raises at an illegal action
    assert (
        len(
            evaluate(
                lambda obs, action_masks: action_masks.argmax(), masked, 2, max_steps=20
            ).rewards
        )
        == 2
    )
    assert max(evaluate(lambda obs: [-1, -1], Quadrotor, 4).lengths) < 30  # it falls


@pytest.mark.parametrize(
    ("env", "action"),
    [("CartPole-v1", x) for x in (2, 0.5, None, "left")]
    + [("Pendulum-v1", x) for x in (2.5, [0, 0], np.nan)],
)
def test_an_action_outside_the_space_is_refused_not_clipped(env, action):
    with pytest.raises(InputError, match="which is no action in"):
        evaluate(lambda obs: action, env, 1)


def test_the_copies_of_a_rule_do_not_repeat_its_random_numbers():
    class Dice:
        def __init__(self, rng):
            self.draws = {"first": rng}

        def __call__(self, obs):
            return [self.draws["first"].uniform(-1, 1)]

    class Paying(Toy):
        def pay(self, action):
            return float(action[0])

    for rng in (np.random.default_rng(0), np.random.RandomState(0), random.Random(0)):
        assert len(set(evaluate(Dice(rng), Paying, 4).rewards)) == 4


def test_a_rule_that_exits_has_not_succeeded():
    with pytest.raises(RunError, match=r"sys\.exit\(\) was called"):
        evaluate(lambda obs: sys.exit(0), Toy, 1)
