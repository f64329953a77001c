"""What is recorded is read back as it happened, and a faulty dataset is refused with the cause."""

import functools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import BC, InputError, Quadrotor, evaluate, load_policy, machine, record
from lightning_rl.datasets import npz_files
from tests.algorithms.test_spaces import CHOICES, NESTED
from tests.runs import assert_identical, built, cli, small, train
from tests.toys import Counter, Masked, Noise

COLUMNS = {
    "observations": np.float32([0, 1, 2, 0, 1])[:, None],
    "actions": np.float32([0.1, 0.2, 0.3, 0.4, 0.5])[:, None],
    "rewards": np.float32([1, 2, 3, 4, 5]),
    "terminations": [False, False, False, False, True],
    "truncations": [False, False, True, False, False],
    "next_observations": np.float32([1, 2, 3, 1, 2])[:, None],
}


def saved(**changes):
    np.savez("d.npz", **{k: v for k, v in (COLUMNS | changes).items() if v is not None})
    return "d.npz"


def loaded(dataset, env=Counter, name="ReBRAC", **data):
    train(model := small(name), env, 1, {"dataset": dataset, **data})
    return model.feed.dataset


class Witness(gym.Wrapper):
    def __init__(self, env, steps):
        super().__init__(env)
        self.steps = steps

    def reset(self, **options):
        self.obs, info = super().reset(**options)
        return self.obs, info

    def step(self, action):
        result = super().step(action)
        self.steps.append((self.obs, action, *result[:4]))
        self.obs = result[0]
        return result


@pytest.mark.parametrize("actions", [spaces.Box(-2, 3, (2, 2)), CHOICES[1]], ids=str)
def test_every_space_and_its_images_come_back_as_the_environment_gave_them(actions):
    space = spaces.Dict({**NESTED, "large": spaces.Box(0, 255, (36, 36, 3), np.uint8)})
    steps = []
    actions.seed(0)
    scores = record(
        lambda obs: actions.sample(), lambda: Witness(Noise(space, actions), steps), 6, output="d"
    )
    replay = loaded("d", None, "BC").replay
    assert len(replay) == len(steps) == sum(scores.lengths)
    for step, (obs, action, following, reward, terminated, truncated) in zip(
        replay, steps, strict=True
    ):
        for found, given in ((step.obs, obs), (step.next_obs, following)):
            flat = [spaces.flatten(space, one).astype(np.float32) for one in (found, given)]
            np.testing.assert_array_equal(*flat)
        np.testing.assert_allclose(step.action, action, atol=1e-6)
        assert step.reward == np.float32(reward)
        assert (step.terminated, step.truncated) == (terminated, truncated and not terminated)


def test_minari_opens_a_recording_whose_episodes_are_those_of_validate(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    train(small("PPO"), "Pendulum-v1", 16, {"max_episode_steps": 5}, run_dir="run")
    assert cli("record", "--ckpt_path=run", "--episodes=12", "--output=store/ours/swing-v0") == 0
    assert cli("validate", "--ckpt_path=run", "--data.eval_episodes=12", "--output=s.json") == 0
    dataset = minari.load_dataset("ours/swing-v0")
    returns = [episode.rewards.sum() for episode in dataset]
    assert returns == pytest.approx(json.loads(Path("s.json").read_text())["rewards"])
    env, (first,) = dataset.recover_environment(), dataset.storage.get_episode_metadata([11])
    np.testing.assert_array_equal(env.reset(seed=first["seed"])[0], dataset[11].observations[0])
    np.testing.assert_array_equal(env.step(dataset[11].actions[0])[0], dataset[11].observations[1])
    assert loaded("ours/swing-v0", "Pendulum-v1").size == 60
    assert cli("record", "--ckpt_path=run", "--output=store/ours/swing-v0") == 2


def test_a_dataset_from_minaris_own_recorder_is_read(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("store").absolute()))
    env = minari.DataCollector(gym.make("CartPole-v1"))
    env.reset(seed=0)
    seen = [env.step(step % 2)[0] for step in range(5)]
    with pytest.warns(UserWarning):
        env.create_dataset("pole-v0")
    np.testing.assert_array_equal(loaded("pole-v0", "CartPole-v1", "BC").replay[:].next_obs, seen)


def test_a_failed_recording_leaves_nothing():
    with pytest.raises(InputError, match="no action"):
        record(lambda obs: [9.0], Counter, output="d")
    assert not list(Path().iterdir())


def test_of_two_recordings_into_one_folder_the_first_to_end_is_kept():
    def overtaken(obs):
        Path("d/data").mkdir(exist_ok=True)
        Path("d/data/theirs").touch()
        return [0.0]

    with pytest.raises(InputError, match="another recording has filled d"):
        record(overtaken, Counter, 1, output="d")
    assert sorted(path.name for path in Path("d").rglob("*")) == ["data", "theirs"]


def test_frames_are_written_once_and_stacked_as_the_environment_stacks_them():
    policy = built(small("PPO"), Counter, {"frame_stack": 2}).policy
    record(policy, Counter, 2, output="d")
    assert minari.MinariDataset("d/data")[0].observations.tolist() == [[0], [1], [2], [3]]
    for env, data in ((None, {}), (Counter, {"frame_stack": 2})):
        steps = loaded("d", env, **data).replay[:4]
        assert steps.obs[..., 0].tolist() == [[0, 0], [0, 1], [1, 2], [0, 0]]
        assert steps.next_obs[..., 0].tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]


@pytest.mark.parametrize("env", [None, Masked])
def test_masks_are_recorded_and_obeyed(env):
    record(built(small("PPO"), Masked).policy, Masked, 5, output="d", deterministic=False)
    train(model := small("BC"), env, 4, {"dataset": "d"})
    steps = model.feed.dataset.replay[:]
    assert (steps.action_mask.sum(1) == 2).all()
    assert steps.action_mask[np.arange(len(steps.action)), steps.action + 1].all()
    assert len(evaluate(model.policy, Masked, 3).rewards) == 3  # it raises on an illegal action


def test_a_tensor_environment_is_recorded_and_cloned():
    scores = record(built(small("PPO"), Quadrotor).policy, Quadrotor, 2, output="d", max_steps=5)
    dataset = loaded("d", Quadrotor, eval_episodes=1, eval_max_steps=2)
    assert dataset.replay[:].reward.sum() == pytest.approx(sum(scores.rewards), rel=1e-5)


@pytest.mark.parametrize("piece", [1, 60, 2**24])
def test_an_npz_gives_the_same_steps_in_pieces_of_any_size(piece, monkeypatch):
    monkeypatch.setattr(npz_files, "_BYTES_AT_ONCE", piece)
    batch = loaded(saved()).read(np.arange(5))
    assert batch.sample.next_obs["obs"][:, 0].tolist() == [1, 2, 3, 1, 2]
    assert batch.sample.discount.tolist() == pytest.approx([0.99, 0.99, 0.99, 0.99, 0])
    assert batch.continues.tolist() == [True, True, False, True, False]
    assert batch.next_action[batch.continues, 0].tolist() == pytest.approx([0.2, 0.3, 0.5])


def test_an_npz_as_people_save_it_equals_a_clean_one():
    clean = loaded(saved()).replay[:]
    loose = {name: np.ravel(x).astype(float) for name, x in COLUMNS.items()}
    loose |= {"rewards": loose["rewards"][:, None], "notes": np.array("by hand")}
    loose |= {"terminals": loose.pop("terminations"), "timeouts": loose.pop("truncations")}
    np.savez_compressed("1.10 é.npz", **loose)
    assert_identical(loaded("1.10 é.npz").replay[:], clean)


def test_rows_out_of_order_keep_their_own_next_observations(capsys):
    order = [1, 0, 4, 2, 3]
    steps = loaded(saved(**{k: np.asarray(v)[order] for k, v in COLUMNS.items()})).replay[:]
    np.testing.assert_array_equal(steps.next_obs, COLUMNS["next_observations"][order])
    assert "the next row does not go on" in capsys.readouterr().err


def test_the_parts_of_nested_spaces_are_columns_and_the_spaces_are_inferred():
    columns = {
        "observations/eye": np.zeros((4, 8, 8, 3), np.uint8),
        "observations.joint.0": np.ones((4, 2)),
        "actions.turn": np.float32([[-1.7, 0.31]] * 4),
        "actions.gear": [0, 2, 1, 1],
    }
    np.savez("d.npz", **columns)
    policy = load_policy(train(small("BC"), None, 2, {"dataset": "d.npz"}).run_dir)
    turn = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.4]))
    assert policy.action_space == spaces.Dict(gear=spaces.Discrete(3), turn=turn)
    assert policy.preprocessor.images == ["eye"]
    action, _ = policy.predict({"eye": columns["observations/eye"][0], "joint": ([1.0, 1.0],)})
    assert action in policy.action_space


def changed(column, row, value):
    values = np.array(COLUMNS[column], float)
    values[row] = value
    return {column: values}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((5, 2)), "next_observations": np.zeros((5, 2))}, r"\(2,\), but"),
        ({"next_observations": np.zeros((5, 2))}, "one of `next_observations` has"),
        ({"actions": np.zeros((5, 3))}, "its actions are rows of the shape"),
        ({"rewards": np.zeros(4)}, "`observations` has 5 rows and `rewards` has 4"),
        ({"rewards": np.zeros((5, 2))}, "`rewards` must hold one number"),
        (changed("observations", 4, np.nan), "episode 1, step 1: the observation holds NaN"),
        (changed("next_observations", 2, 1e39), "episode 0, step 2: the next observation holds"),
        (changed("rewards", 3, np.inf), "episode 1, step 0: the reward holds inf"),
        (changed("actions", 1, np.nan), "episode 0, step 1: the action holds NaN"),
        (changed("actions", 3, 1.01), "episode 1, step 0: the action holds 1.01, but it is out of"),
        (changed("terminations", 1, 0.5), "step 1: `terminations` holds 0.5"),
        ({"terminations": [0] * 5, "truncations": [0] * 5}, "episode 0 never ends"),
        ({"rewards": None}, "has no `rewards`, which ReBRAC needs"),
        ({"actions": None}, "has no `actions`. It holds observations"),
        ({"observations": np.array([{"a": 1}] * 5)}, "must be an array of numbers"),
        ({name: np.asarray(x)[:0] for name, x in COLUMNS.items()}, "holds no steps"),
    ],
)
def test_a_faulty_npz_is_refused_and_nothing_is_written(changes, message):
    with pytest.raises(InputError, match=message):
        loaded(saved(**changes))
    assert [path.name for path in Path().iterdir()] == ["d.npz"]


def test_a_choice_that_does_not_exist_or_is_masked_is_refused():
    env = functools.partial(Counter, discrete=True)
    with pytest.raises(
        InputError, match=r"episode 0, step 2: the action holds 2, but it is not in"
    ):
        loaded(saved(actions=[0, 1, 2, 0, 0]), env, "BC")
    with pytest.raises(InputError, match=r"episode 1, step 0: .* illegal"):
        loaded(saved(actions=[0, 0, 0, 1, 0], action_masks=[[1, 0]] * 5), None, "BC")


def test_a_faulty_minari_dataset_is_refused():
    record(lambda obs: [0.0], Counter, 3, output="d")
    with pytest.raises(InputError, match=r"its actions are Box\(-1.0, 1.0.* are Box\(-2.0, 2.0"):
        loaded("d", functools.partial(Noise, Counter.observation_space, spaces.Box(-2, 2, (1,))))
    shutil.copytree("d", "cut")
    with h5py.File("d/data/main_data.hdf5", "a") as file:
        file["episode_2/rewards"][1] = np.nan
    with pytest.raises(InputError, match="episode 2, step 1: the reward holds NaN"):
        loaded("d")
    with h5py.File("d/data/main_data.hdf5", "a") as file:
        file["episode_1/actions"].resize(2, 0)
    with pytest.raises(InputError, match=r"episode 1: .* 3 rewards need 3 actions, but it has 2"):
        loaded("d")
    for path, name in ((Path("cut/data/main_data.hdf5"), "cut"), (Path(saved()), "d.npz")):
        path.write_bytes(path.read_bytes()[:-300])
        with pytest.raises(InputError, match="cut short"):
            loaded(name)


def test_a_dataset_that_cannot_fit_is_refused_before_it_is_read(monkeypatch):
    record(lambda obs: [0.0], Counter, 1, output="d")
    metadata = Path("d/data/metadata.json")
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"total_steps": 10**13}))
    with pytest.raises(InputError, match=r"data\.dataset: holding the 10,000,000,000,000 steps"):
        loaded("d")
    monkeypatch.setattr(machine, "available_memory", lambda: 50)
    monkeypatch.setattr(np, "load", None)
    with pytest.raises(InputError, match=r"data\.dataset: reading the 5 steps"):
        loaded(saved())


def test_normalizers_start_from_the_whole_dataset():
    data = {"dataset": saved(), "normalize_obs": True, "normalize_reward": True}
    train(model := small("ReBRAC", gamma=0.5), None, 3, data)
    normalizer = model.policy.preprocessor.parts[0].normalizer
    assert (normalizer.mean.item(), normalizer.variance.item()) == pytest.approx((0.8, 0.56))
    returns = torch.tensor([1, 2.5, 4.25, 4, 7])
    assert model.reward_scaler.scale.item() == pytest.approx(1 / returns.std(correction=0).item())


def test_whole_episodes_are_held_out():
    record(lambda obs: [0.0], Counter, 20, output="d")
    train(model := BC(validation_fraction=0.25), None, 1, {"dataset": "d"})
    held, trained = model.feed.held_out, model.feed.slots
    assert (len(held), len(trained), len({*(held // 3)} & {*(trained // 3)})) == (15, 45, 0)
    model.feed.dataset.read = lambda slots: slots
    assert not {*model.feed.draw()} & {*held}
