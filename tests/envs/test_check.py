"""Each finding of `check` has an environment that sets it off, and advice that mends it."""

import shlex

import numpy as np
import pytest
from gymnasium import spaces

from lightning_rl import check, evaluate
from lightning_rl.text import shown_score
from tests.game_toys import Nim, Relay
from tests.runs import cli
from tests.tensor_toys import Ticks
from tests.toys import Counter, Masked, Shop


class Endless(Counter):
    limit = np.inf

    def observe(self):
        return np.float32([self.t % 3])


class Silent(Counter):
    def pay(self, action):
        return 0.0


class Rich(Counter):
    def pay(self, action):
        return 1e4


class Faint(Counter):
    def observe(self):
        return np.float32([1e-4 * self.t])


class Stuck(Counter):
    observation_space = spaces.Box(0, 9, (2,))

    def observe(self):
        return np.float32([self.t, 5])


class Unseeded(Counter):
    def pay(self, action):
        return np.random.default_rng().random()


class Overstepping(Counter):
    observation_space = spaces.Box(1, 2, (1,))


class Misshapen(Counter):
    observation_space = spaces.Box(0, 9, (2,))


def troubles(env):
    return [one for one in check(env, 0.3) if one.kind != "fact"]


@pytest.fixture(autouse=True)
def _a_fixed_number_of_steps(monkeypatch):
    monkeypatch.setattr("lightning_rl.training.env_check._STEPS", 300)
    monkeypatch.setattr(
        "lightning_rl.data.random_play.time",
        type("Still", (), {"perf_counter": iter(np.arange(0, 9, 1e-4)).__next__}),
    )


@pytest.mark.parametrize(
    "env", [Counter, "CartPole-v1", "Taxi-v4", "Hopper-v5", Shop, Ticks, Nim, Relay]
)
def test_a_sound_environment_has_no_warning(env):
    assert troubles(env) == []


def test_only_legal_moves_are_made():
    assert troubles(Masked) == []


@pytest.mark.parametrize(
    ("env", "kind", "message"),
    [
        (Silent, "warning", "The reward was 0 in all 300 steps"),
        (Stuck, "warning", "None of the entries [1] of the observation ever changed"),
        (Unseeded, "warning", "The same seed and actions gave another episode"),
        (Overstepping, "warning", "Gymnasium's checker says"),
        (Misshapen, "error", "it has shape (1,), but observation_space says (2,)"),
    ],
)
def test_a_fault_is_found(env, kind, message):
    (found,) = troubles(env)
    assert found.kind == kind and message in found.message and found.remedy


@pytest.mark.parametrize("name", ["Endless", "Rich", "Faint"])
def test_advice_that_is_followed_as_typed_mends_its_case(name, capsys):
    raw = ("--data.normalize_obs=false", "--data.normalize_reward=false")
    assert cli(*(words := ["check", "--data.env", f"{__file__}:{name}", *raw])) == 0
    (advice,) = (x for x in capsys.readouterr().out.splitlines() if "--data." in x)
    assert cli(*words, *shlex.split(advice.rpartition(": ")[2])) == 0
    assert "Nothing stands in the way" in capsys.readouterr().out


def test_it_gives_the_random_return_and_fails_on_an_error(capsys):
    assert "Random actions earn 3.0 on average, over 100 episodes of 3 steps." in map(
        str, check(Counter)
    )
    assert cli("check", "--data.env", f"{__file__}:Misshapen") == 1


def test_an_evaluation_can_keep_its_steps():
    scores = evaluate(lambda obs: int(obs[2] > 0), "CartPole-v1", 12, trajectories=True)
    assert [len(one.rewards) for one in scores.trajectories] == scores.lengths
    for observations, actions, _, terminated in scores.trajectories:
        assert terminated and (actions == (observations[:-1, 2] > 0)).all()
        assert abs(observations[-1, 2]) > 0.2 > abs(observations[-2, 2]) - 0.01  # the pole fell


def test_a_small_return_keeps_its_digits():
    assert list(map(shown_score, (-0.003, 0.0, 0.25, 1234.56))) == [
        "-0.003",
        "0.0",
        "0.25",
        "1234.6",
    ]
