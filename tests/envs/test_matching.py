"""Parts are matched by name and meaning, never by position or shape."""

import enum
import functools
import json
from pathlib import Path

import minari
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from lightning_rl import InputError, evaluate, export, load_policy, record
from tests.runs import RAW, built, cli, small, train
from tests.toys import UNIT, Masked, Noise, Toy


class Tank(Toy):
    def __init__(self, order=("level", "noise"), bound=1.0, low=None):
        self.observation_space = spaces.Dict([(key, spaces.Box(-9, 9, (1,))) for key in order])
        self.action_space = spaces.Box(-bound if low is None else low, bound, (1,))

    def observe(self):
        values = (self.t + 1.0, -5.0)
        names = sorted(self.observation_space, key=lambda key: str(key).lower())
        return {key: np.float32([x]) for key, x in zip(names, values, strict=True)}

    def pay(self, action):
        return float(action[0])


SWAPPED = functools.partial(Tank, ("noise", "level"))
PROBE = {"level": [2.0], "noise": [-5.0]}


@pytest.mark.parametrize("start", ["ckpt_path", "init_from"])
@pytest.mark.parametrize("name", ["SAC", "A2C"])
def test_keys_in_another_order_keep_their_meaning(name, start):
    data = {**RAW, "eval_episodes": 1}
    train(first := small(name, learning_rate=0), Tank, 30, data, run_dir="run")
    train(second := small(name, learning_rate=0), SWAPPED, 40, data, **{start: "run"})
    assert second.policy.predict(PROBE)[0] == first.policy.predict(PROBE)[0]
    assert second.scores.rewards == first.scores.rewards
    assert name == "A2C" or (second.replay[:].obs["noise"] == -5).all()


def test_a_built_model_does_not_take_weights_that_were_made_for_another_order():
    train(small("A2C"), Tank, 10, run_dir="run")
    with pytest.raises(InputError, match=r"\['level', 'noise'\] in that order"):
        train(built(small("A2C"), SWAPPED), SWAPPED, 20, ckpt_path="run")


@pytest.mark.parametrize("start", ["ckpt_path", "init_from"])
@pytest.mark.parametrize(
    ("kwargs", "message"),
    [({"bound": 2.0}, "the policy acts in"), ({"order": ["level", "wind"]}, "the policy observes")],
)
def test_other_bounds_or_keys_are_refused(kwargs, message, start):
    train(small("SAC"), Tank, 10, run_dir="run")
    with pytest.raises(InputError, match=f"{start}: {message}"):
        train(small("SAC"), Tank, 20, {"env_kwargs": kwargs}, **{start: "run"})


def test_init_from_does_not_swap_what_actor_and_critic_see():
    train(small("SAC"), Tank, 10, {"critic_only": ["noise"]}, run_dir="run")
    with pytest.raises(InputError, match=r"its actor joins the parts \['level'\]"):
        train(small("SAC"), Tank, 10, {"critic_only": ["level"]}, init_from="run")


@pytest.mark.parametrize("data", [{}, {"wrappers": ["ClipReward"]}])
def test_a_dataset_from_another_environment_is_refused_until_the_user_insists(data):
    clip = {"class_path": "ClipReward", "init_args": {"max_reward": 1}}
    wrappers = [clip] * len(data)
    record(lambda obs: np.zeros(6), "HalfCheetah-v5", 1, output="d", max_steps=9, wrappers=wrappers)
    with pytest.raises(InputError, match=r"HalfCheetah-v5.*Walker2d-v5.*check_dataset_env: false"):
        train(small("BC"), "Walker2d-v5", 2, {"dataset": "d"})
    train(small("BC"), "Walker2d-v5", 2, {"dataset": "d", "check_dataset_env": False})
    train(small("BC"), "HalfCheetah-v4", 2, {"dataset": "d"})


def test_stacks_in_a_file_are_not_rebuilt_from_the_rows_beside_them():
    stacks = np.arange(40.0).reshape(20, 2, 1)
    np.savez("d.npz", observations=stacks, actions=np.zeros((20, 1)))
    train(model := small("BC"), Toy, 1, {"dataset": "d.npz", "frame_stack": 2})
    assert model.feed.dataset.read(np.arange(20)).sample.obs["obs"].tolist() == stacks.tolist()


def test_a_clone_without_an_environment_acts_within_the_bounds_of_one(capsys):
    class Room(Noise):
        def step(self, action):
            assert action in self.action_space, action
            return super().step(action)

    rng = np.random.default_rng(0)
    np.savez("d.npz", observations=rng.normal(size=(99, 3)), actions=rng.uniform(18, 26, (99, 1)))
    train(model := small("BC", learning_rate=0.5), None, 3, {"dataset": "d.npz"})
    assert "taken to lie in Box(18.0, 26.0" in capsys.readouterr().err
    for low, high in ((18, 26), (21.9, 22)):
        room = functools.partial(Room, action_space=spaces.Box(low, high, (1,)))
        assert len(evaluate(model.policy, room, 5).rewards) == 5


@pytest.mark.parametrize(
    ("env", "size", "actions"),
    [("CartPole-v1", 4, np.arange(8)[:, None] % 2), ("Pendulum-v1", 3, np.linspace(-2, 2, 8))],
)
def test_an_axis_of_length_one_in_the_actions_means_nothing(env, size, actions):
    np.savez("d.npz", observations=np.zeros((8, size)), actions=actions)
    train(small("BC"), None, 2, {"dataset": "d.npz"}, run_dir="run")
    assert evaluate(load_policy("run"), env, 1, max_steps=5).lengths == [5]
    train(small("A2C"), env, 5, init_from="run")


class Worded(Tank):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(level=spaces.Box(-9, 9, (1,)), mission=spaces.Text(9))

    def observe(self):
        return {"level": np.float32([self.t]), "mission": "fill"}


def test_a_dataset_may_hold_keys_that_the_environment_drops():
    env = Worded()
    Path("d").mkdir()
    storage = MinariStorage.new(Path("d/data").absolute(), env.observation_space, UNIT)
    storage.update_metadata({"dataset_id": "d-v0", "minari_version": minari.__version__})
    obs = {"level": np.float32([[0], [1], [2]]), "mission": ["fill"] * 3}
    ends = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(observations=obs, actions=np.zeros((2, 1)), rewards=[0, 0], **ends)
    storage.update_episodes([episode])
    kept = {"class_path": "FilterObservation", "init_args": {"filter_keys": ["level"]}}
    train(model := small("BC"), Worded, 2, {"dataset": "d", "wrappers": [kept]})
    assert model.feed.dataset.read(np.arange(2)).sample.obs["level"].tolist() == [[0], [1]]


def test_a_dataset_without_masks_does_not_teach_the_values_of_illegal_actions():
    steps = {"observations": np.zeros((2, 3)), "next_observations": np.zeros((2, 3))}
    steps |= {"actions": [0, 0], "rewards": [0, 0], "terminations": [0, 1], "truncations": [0, 0]}
    np.savez("d.npz", **steps)
    with pytest.raises(InputError, match="holds no action masks"):
        train(small("DQN"), Masked, 2, {"dataset": "d.npz"})


def test_keys_named_like_the_operations_of_a_graph_export():
    space = spaces.Dict(dict.fromkeys(("linear", "relu", "cat", "inputs_1"), UNIT))
    policy = built(small("SAC"), functools.partial(Noise, space)).policy
    export(policy, "policy.onnx")
    obs = {key: np.float32([[0.2 * place]]) for place, key in enumerate(space)}
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(["action"], obs)
    assert action == pytest.approx(policy.predict(obs)[0], abs=1e-6)


class Key(enum.Enum):
    LEVEL, NOISE = "depth", 2


def test_keys_may_be_members_of_an_enum(capsys):
    env, data = functools.partial(Tank, list(Key)), {"resume_env": "replay", "eval_episodes": 1}
    for steps in (10, 20):
        train(model := small("A2C"), env, steps, data, run_dir="run")
    assert "not exactly" not in capsys.readouterr().err
    obs, _ = env().reset()
    assert load_policy("run/last.ckpt").predict(obs)[0] == model.policy.predict(obs)[0]
    assert evaluate(load_policy("run/last.ckpt"), env, 1).rewards == model.scores.rewards
    assert cli("export", "--ckpt_path=run", "--output=p.pt2") == 0
    assert json.dumps(model.policy.spec.describe())


def test_only_the_named_keys_are_standardized_and_clipped():
    data = {"normalize_obs": True, "norm_obs_keys": ["level"], "clip_obs": 2}
    policy = load_policy(train(small("A2C"), Tank, 30, data).run_dir)
    far, farther = ({"level": [x], "noise": [0.0]} for x in (50.0, 90.0))
    assert policy.predict(far)[0] == policy.predict(farther)[0]
    seen = policy.preprocessor({key: policy.from_env([[0.0]], 1) + 50 for key in PROBE})
    assert (seen["level"].item(), seen["noise"].item()) == (2, 50)
