"""Replay against a plain list of transitions."""

import re
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RescaleAction
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lightning_rl import EnvSpec, RunError, machine, transfers
from lightning_rl.envs.spaces import MASK
from lightning_rl.replay import (
    Field,
    PrioritizedSampler,
    Replay,
    ReplayFiles,
    Transform,
    UniformSampler,
    finals,
    transforms,
)
from lightning_rl.storage import chunks
from tests.runs import rollout_of, small, train
from tests.toys import Counter

CPU = torch.device("cpu")


class World:
    """Makes random rollouts, and lists each environment's transitions with whole stacks."""

    def __init__(self, rng, envs, depth):
        self.rng, self.envs, self.depth = rng, envs, depth
        self.end_rate = rng.choice([0.05, 0.3, 0.9])
        self.listed = [[] for _ in range(envs)]
        stack = (depth,) if depth > 1 else ()
        seen = {
            "eye": spaces.Box(0, 255, (*stack, 2, 2), np.uint8),
            "joint": spaces.Box(0, 1, stack),
        }
        self.spec = EnvSpec(
            spaces.Dict(seen), spaces.Discrete(3), masked=True, preprocessing={"frame_stack": depth}
        )
        self.restart()

    def replay(self, capacity, **options):
        return Replay(self.spec, self.envs, capacity * self.envs, gamma=0.9, **options)

    def restart(self):
        self.obs, self.start = [self.following(None) for _ in range(self.envs)], [True] * self.envs
        for listed in filter(None, self.listed):
            listed[-1]["done"] = True

    def following(self, obs):
        frames = {
            "eye": self.rng.integers(256, size=(2, 2), dtype=np.uint8),
            "joint": np.float32(self.rng.random()),
        }
        if self.depth > 1:
            older = {
                k: [x] * (self.depth - 1) if obs is None else obs[k][1:] for k, x in frames.items()
            }
            frames = {k: np.stack([*older[k], x]) for k, x in frames.items()}
        return {**frames, MASK: self.rng.random(3) < 0.5}

    def batch(self):
        return {key: np.stack([obs[key] for obs in self.obs]) for key in self.obs[0]}

    def experience(self, calls):
        batches, starts, ends = [self.batch()], [list(self.start)], {}
        action = self.rng.integers(10**9, size=(calls, self.envs, 1))
        reward = self.rng.normal(size=(calls, self.envs))
        terminated = self.rng.random(reward.shape) < self.end_rate / 2
        for t, env in np.ndindex(reward.shape):
            # A lost life terminates without ending the episode.
            done = self.rng.random() < (0.8 if terminated[t, env] else self.end_rate / 2)
            after = self.following(self.obs[env])
            self.listed[env].append(
                {"obs": self.obs[env], "action": action[t, env, 0], "reward": reward[t, env]}
                | {"terminated": terminated[t, env], "done": done, "next_obs": after}
            )
            if done:
                ends[t, env] = after
            self.obs[env], self.start[env] = self.following(None) if done else after, done
            if env == self.envs - 1:
                batches.append(self.batch())
                starts.append(list(self.start))
        obs = {key: np.stack([batch[key] for batch in batches]) for key in batches[0]}
        return rollout_of(
            obs, np.array(starts), action, reward, terminated, np.ones_like(terminated), ends
        ).to(CPU)

    def assert_sampled_from_list(self, replay, capacity, steps):
        sample = replay.sample(200, self.rng, 0.5)
        actions, rewards, discounts = (
            x.ravel().tolist() for x in (sample.action, sample.reward, sample.discount)
        )
        obs, next_obs = (
            {k: x.numpy() for k, x in o.items()} for o in (sample.obs, sample.next_obs)
        )
        places = {
            step["action"]: (listed, index)
            for listed in self.listed
            for index, step in list(enumerate(listed))[-capacity:]
        }
        assert len(replay) == len(places)
        if len(places) <= 10:
            assert set(actions) == set(places)
        for row, action in enumerate(actions):
            listed, index = places[action]
            total, discount = 0.0, 1.0
            for last in listed[index : index + steps]:
                total += discount * last["reward"]
                discount *= 0.9 * (not last["terminated"])
                if last["terminated"] or last["done"]:
                    break
            assert abs(rewards[row] - total) < 1e-5
            assert abs(discounts[row] - discount) < 1e-6
            for key in ("eye", "joint", MASK):
                assert np.array_equal(obs[key][row], listed[index]["obs"][key])
                assert np.array_equal(next_obs[key][row], last["next_obs"][key])

    def assert_indexed_like_list(self, replay, capacity):
        by_time = zip(*(listed[-capacity:] for listed in self.listed), strict=True)
        listed, stored = [step for row in by_time for step in row], replay[:]
        assert stored.action.ravel().tolist() == [step["action"] for step in listed]
        assert stored.reward == pytest.approx([step["reward"] for step in listed], abs=1e-6)
        assert stored.terminated.tolist() == [step["terminated"] for step in listed]
        assert stored.truncated.tolist() == [s["done"] and not s["terminated"] for s in listed]
        assert np.array_equal(stored.action_mask, [step["obs"][MASK] for step in listed])
        for field in ("obs", "next_obs"):
            assert list(getattr(stored, field)) == ["eye", "joint"]
            for key, x in getattr(stored, field).items():
                assert np.array_equal(x, [step[field][key] for step in listed])


@pytest.mark.parametrize("case", range(60))
def test_replay_equals_a_list_through_wraps_restarts_and_saves(case, tmp_path, monkeypatch):
    if case % 2:  # as for images, whose ring of final observations has to grow
        monkeypatch.setattr(finals, "_RESERVE", 1)
    rng = np.random.default_rng(case)
    envs, depth, steps, capacity = (int(rng.integers(1, top)) for top in (4, 5, 5, 25))
    world, alpha = World(rng, envs, depth), rng.choice([None, 0.6])

    def empty():
        sampler = alpha and PrioritizedSampler(alpha)
        return world.replay(
            capacity, return_steps=steps, sampler=sampler, from_tensors=case % 3 == 0
        )

    files = ReplayFiles(empty(), rank=0)
    for _ in range(12):
        files.replay.add(world.experience(int(rng.integers(1, 9))))
        if rng.random() < 0.5:
            state = files.save(tmp_path)
            files.prune(tmp_path)
            if rng.random() < 0.5:
                capacity = max(1, capacity - int(rng.integers(2)))
                files = ReplayFiles(empty(), rank=0)
                files.load(tmp_path, state)
        world.assert_sampled_from_list(files.replay, capacity, steps)
        world.assert_indexed_like_list(files.replay, capacity)
        if case % 3:  # with tensors, every step has a place for one
            assert len(files.replay.storage.finals._rows) <= capacity * envs
        if rng.random() < 0.2:
            world.restart()


def episodes(frame, length, envs=50):
    """A rollout that is one whole episode of each environment."""
    obs = np.zeros((length + 1, envs, *frame.shape), frame.dtype)
    start = np.zeros((length + 1, envs), bool)
    start[[0, -1]] = True
    ends = {(length - 1, env): {"obs": frame} for env in range(envs)}
    action, reward = np.zeros((length, envs, 1), np.int64), np.zeros((length, envs))
    return rollout_of({"obs": obs}, start, action, reward, start[1:], np.ones_like(start[1:]), ends)


def empty_for(rollout, size, depth=1, **options):
    """A replay for a rollout of `episodes`, and its estimated bytes for each step."""
    envs, *shape = rollout.obs["obs"].shape[1:]
    seen = spaces.Box(0, 1, shape, rollout.obs["obs"].dtype)
    spec = EnvSpec(seen, spaces.Discrete(2), preprocessing={"frame_stack": depth})
    return Replay(spec, envs, size, gamma=0.9, **options), Replay.bytes_per_step(spec)


@pytest.mark.parametrize(
    ("rollout", "depth", "size", "most"),
    [
        (episodes(np.zeros(4, np.float32), 1), 1, 20_000, 60),
        (episodes(np.zeros((4, 84, 84), np.uint8), 50, envs=1), 4, 2000, 7300),
    ],
    ids=["one-step episodes", "Atari stacks"],
)
def test_a_full_replay_takes_what_was_estimated(rollout, depth, size, most):
    experience = rollout.to(CPU)
    tracemalloc.start()
    try:
        replay, estimate = empty_for(rollout, size, depth)
        for _ in range(size // rollout.reward.size + 2):
            replay.add(experience)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken / len(replay) == pytest.approx(estimate, rel=0.05) and estimate <= most


def test_final_images_that_outgrow_the_memory_stop_the_run_with_a_size_that_fits(monkeypatch):
    rollout = episodes(np.zeros((50, 50), np.uint8), 1, envs=5)

    def fill(size):
        replay, experience = empty_for(rollout, size)[0], rollout.to(CPU)
        # A step takes two frames of 2,500 bytes, so 700 steps fit.
        monkeypatch.setattr(machine, "available_memory", lambda: 3_500_000 - 5000 * len(replay))
        for _ in range(size):
            replay.add(experience)

    with pytest.raises(RunError, match=r"model\.buffer_size: the episodes are so short") as stop:
        fill(1000)
    advised = int(re.search(r"buffer_size of (\d+)", str(stop.value))[1])
    assert 450 < advised <= 700
    fill(advised)


def test_a_save_writes_only_new_rows_and_a_second_folder_links_them(tmp_path, monkeypatch):
    world = World(np.random.default_rng(0), 2, 4)
    files = ReplayFiles(world.replay(100), rank=0)
    written, savez = [], np.savez
    monkeypatch.setattr(
        chunks.np, "savez", lambda f, **c: (written.append(len(c["age"])), savez(f, **c))
    )
    for _ in range(10):
        files.replay.add(world.experience(30))
        files.save(tmp_path / "a")
        files.prune(tmp_path / "a")
    listed = files.save(tmp_path / "b")["chunks"]
    assert sum(written) == 300
    assert {p.name for p in tmp_path.glob("a/*")} == {p.name for p in tmp_path.glob("b/*")}
    assert 100 <= sum(stop - start for _, start, stop in listed) <= 103 + 30


def test_sampling_frequencies_and_weights_follow_the_priorities():
    slots, errors = np.array([0, 31, 32, 1500, 4999]), np.array([1.0, 4, 9, 16, 100])
    rollout = episodes(np.zeros(1, np.float32), 100)
    rollout.valid[:] = np.isin(np.arange(5000), slots).reshape(100, 50)
    replay, rng = (
        empty_for(rollout, 5000, sampler=PrioritizedSampler(0.5))[0],
        np.random.default_rng(0),
    )
    replay.add(rollout.to(CPU))
    replay.update_priorities(replay.sample(5, rng), torch.tensor(errors))  # one from each fifth
    sample = replay.sample(100_000, rng, beta=0.5)
    drawn, weights = sample.slots, sample.weight.numpy()
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == slots.tolist()
    assert counts / 100_000 == pytest.approx(np.array([1, 2, 3, 4, 10]) / 20, abs=1e-3)
    assert weights[drawn == 1500] == pytest.approx(4**-0.5, rel=1e-5)
    assert replay.sampler.highest == pytest.approx(10)


def counting(ends, rewards=None, **options):
    """A replay of one environment that observes its step's number, and 100 more at an end."""
    steps = len(ends)
    count = np.arange(steps + 1, dtype=np.float32).reshape(-1, 1, 1)
    start, never = np.array([True, *ends], bool)[:, None], np.zeros((steps, 1), bool)
    last = {(t, 0): {"at": count[t, 0] + 100, "goal": -np.ones(1)} for t in np.flatnonzero(ends)}
    obs = {"at": count, "goal": -np.ones_like(count)}
    reward = np.array(rewards or [0.0] * steps)[:, None]
    rollout = rollout_of(obs, start, np.zeros((steps, 1, 1), int), reward, never, ~never, last)
    space = spaces.Dict(dict.fromkeys(obs, spaces.Box(-1, 200, (1,))))
    return Replay(EnvSpec(space, spaces.Discrete(2)), 1, 20, gamma=0.5, **options), rollout.to(CPU)


def test_the_replay_is_indexed_like_a_list():
    replay, experience = counting([0, 0, 1, 0, 0])
    assert replay[:].obs["at"].shape == (0, 1)
    replay.add(experience)
    assert (replay[np.int64(1)].obs["at"].tolist(), replay[-1].obs["at"].tolist()) == ([1], [4])
    assert (replay[2].next_obs["at"].tolist(), replay[2].truncated) == ([102], True)
    assert replay[::-2].obs["at"].tolist() == [[4], [2], [0]]
    assert replay[3:99].obs["at"].tolist() == [[3], [4]]
    assert [step.obs["at"].item() for step in replay] == [0, 1, 2, 3, 4]
    replay[:].obs["at"][:] = 9
    assert replay[0].obs["at"] == 0
    for index in (5, -6):
        with pytest.raises(IndexError, match="holds 5 transitions"):
            replay[index]


def test_after_fit_the_replay_holds_the_environments_actions_and_no_autoreset_step():
    taken = []

    class Recorded(RescaleAction):
        def step(self, action):
            taken.append(action.tolist())
            return super().step(action)

    model = small("SAC", learning_starts=12)
    vector = VectorWrapper(SyncVectorEnv([lambda: Recorded(Counter(), 10, 20)]))
    train(model, vector, 12, {"eval_episodes": 0})
    stored = model.replay[:]
    assert len(model.replay) == 9 and stored.action.tolist() == taken
    assert stored.obs.ravel().tolist() == [0, 1, 2] * 3
    assert stored.next_obs.ravel().tolist() == [1, 2, 3] * 3


class FinalGoal(Transform):
    """Makes the place where an episode ended its goal, and rewards the step that reaches it."""

    def attach(self, storage):
        super().attach(storage)
        self.end = storage.new_column(Field(np.int64))

    def added(self, rows):
        slots = torch.from_numpy(self.storage.slots(self.storage.rows))
        ended = transforms.episode_ended(self.storage, slots)
        self.end.view(-1)[slots] = torch.where(ended, slots, slots[-1]).flip(0).cummin(0)[0].flip(0)

    def __call__(self, window, rng):
        end = self.end.take(window.slots[:, 0])
        goal = transforms.next_observations(self.storage, end, ["at"])["at"]
        reached = window.slots == end[:, None]
        return window._replace(reward=reached * 8.0, terminated=reached, replaced={"goal": goal})


def test_a_transform_from_outside_relabels_before_returns_are_summed(tmp_path):
    (saved, experience), (replay, _) = (
        counting([0, 0, 1, 0, 0], return_steps=2, transforms=[FinalGoal()]) for _ in range(2)
    )
    saved.add(experience)
    ReplayFiles(replay, 0).load(tmp_path, ReplayFiles(saved, 0).save(tmp_path))
    for each in (saved, replay):
        s = each.sample(100, np.random.default_rng(0))
        fields = [s.obs["at"], s.next_obs["at"], s.obs["goal"], s.reward, s.discount]
        assert torch.column_stack(fields).unique(dim=0).tolist() == [
            [0, 2, 102, 0, 0.25],
            [1, 102, 102, 4, 0],
            [2, 102, 102, 8, 0],
            [3, 5, 5, 4, 0],
            [4, 5, 5, 8, 0],
        ]
        assert torch.equal(s.obs["goal"], s.next_obs["goal"])
        assert (each[:].obs["goal"] == -1).all()


class HalfFrom(UniformSampler):
    """Takes half of each batch from another replay."""

    def __init__(self, dataset):
        self.dataset = dataset

    def sample(self, read, size, rng, beta):
        own = super().sample(read, size // 2, rng, beta)
        other = self.dataset.sample(size - size // 2, rng)
        tensors = (sample._replace(weight=(), slots=(), past=()) for sample in (own, other))
        return tree_map(lambda *x: torch.cat(x), *tensors)._replace(weight=None, past=None)


def test_a_sampler_from_outside_mixes_in_a_dataset():
    dataset, demonstrations = counting([0, 1], rewards=[7.0, 7.0])
    replay, experience = counting([0, 0, 0], sampler=HalfFrom(dataset))
    dataset.add(demonstrations)
    replay.add(experience)
    sample = replay.sample(100, np.random.default_rng(0))
    assert sample.reward.tolist() == [0] * 50 + [7] * 50
    assert sample.next_obs["at"][50:].unique().tolist() == [1, 101]


def test_a_replay_whose_files_are_damaged_stays_empty_and_fills_again(tmp_path):
    world = World(np.random.default_rng(0), 2, 3)
    files = ReplayFiles(world.replay(10), rank=0)
    for _ in range(4):
        files.replay.add(world.experience(4))
        state = files.save(tmp_path)
    (tmp_path / state["chunks"][-1][0]).write_bytes(b"")
    files, world = (
        ReplayFiles(world.replay(10, sampler=PrioritizedSampler(0.6)), rank=0),
        World(world.rng, 2, 3),
    )
    with pytest.raises(chunks.MissingRowsError, match="damaged"):
        files.load(tmp_path, state)
    assert len(files.replay) == 0
    for _ in range(4):
        files.replay.add(world.experience(4))
        world.assert_sampled_from_list(files.replay, 10, 1)


def test_a_replay_that_would_crowd_the_gpu_stays_on_the_host(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 8000))
    gpu = torch.device("cuda", 1)
    assert [transfers.device_with_room(gpu, size) for size in (500, 501)] == [gpu, CPU]


def test_samples_from_the_host_arrive_on_the_learners_device():
    replay, experience = counting([0, 1, 0], sampler=PrioritizedSampler(0.6), device="meta")
    replay.add(experience)
    *tensors, _, _ = replay.sample(4, np.random.default_rng(0))
    assert {x.device.type for x in tree_leaves(tensors)} == {"meta"}
    assert replay[0].obs["at"] == 0


def test_sampling_on_a_device_never_waits_for_its_values(monkeypatch):
    """The meta device has no values, so it refuses whatever would make a GPU wait."""
    monkeypatch.setattr(transfers, "device_with_room", lambda learner, _: learner)
    replay = World(np.random.default_rng(0), 2, 3).replay(10, return_steps=3, device="meta")
    replay.storage.head = 5
    assert replay.sample(4, np.random.default_rng(0)).next_obs["eye"].shape == (4, 3, 2, 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_replay_on_a_gpu_samples_and_saves_what_one_on_the_host_does(tmp_path):
    gpu, samples = torch.device("cuda", 0), []
    for device in (CPU, gpu):
        world = World(np.random.default_rng(0), 2, 3)
        saved, replay = (
            world.replay(10, return_steps=3, sampler=PrioritizedSampler(0.6), device=device)
            for _ in "ab"
        )
        for _ in range(5):
            saved.add(tree_map_only(torch.Tensor, lambda x, d=device: x.to(d), world.experience(4)))
        ReplayFiles(replay, 0).load(tmp_path, ReplayFiles(saved, 0).save(tmp_path))
        assert replay.storage.device == device
        world.assert_indexed_like_list(replay, 10)
        samples.append(replay.sample(64, world.rng, 0.5).to(CPU))
    torch.testing.assert_close(*samples, rtol=0, atol=0)


def test_batches_that_are_read_together_are_those_that_are_read_in_turn():
    replay, experience = counting([0, 1, 0, 0, 1], return_steps=2)
    replay.add(experience)
    rngs = [np.random.default_rng(0) for _ in range(2)]
    together = list(replay.samples(3, 4, rngs[0]))
    torch.testing.assert_close(together, [replay.sample(4, rngs[1]) for _ in range(3)])
