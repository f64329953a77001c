"""Replay against a plain list of transitions."""

import re
import tracemalloc

import numpy as np
import pytest

from lightning_rl import Rollout, RunError, machine
from lightning_rl.data import finals
from lightning_rl.data.priorities import Priorities
from lightning_rl.data.replay import Replay
from lightning_rl.data.replay_files import ReplayFiles
from lightning_rl.envs.spaces import MASK
from lightning_rl.runs import chunks


class World:
    """Makes random rollouts, and lists each environment's transitions with whole stacks."""

    def __init__(self, rng, envs, depth):
        self.rng, self.envs, self.depth = rng, envs, depth
        self.end_rate = rng.choice([0.05, 0.3, 0.9])
        self.listed = [[] for _ in range(envs)]
        self.restart()

    def restart(self):
        self.obs, self.start = [self.following(None) for _ in range(self.envs)], [True] * self.envs
        for listed in filter(None, self.listed):
            listed[-1]["done"] = True

    def following(self, obs):
        frames = {
            "eye": self.rng.integers(256, size=(2, 2), dtype=np.uint8),
            "joint": self.rng.random(),
        }
        if self.depth > 1:
            older = {
                k: [x] * (self.depth - 1) if obs is None else obs[k][1:] for k, x in frames.items()
            }
            frames = {k: np.stack([*older[k], x]) for k, x in frames.items()}
        return {**frames, MASK: self.rng.random(3) < 0.5}

    def batch(self):
        return {key: np.stack([obs[key] for obs in self.obs]) for key in self.obs[0]}

    def rollout(self, calls):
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
        return Rollout(
            obs, np.array(starts), action, reward, terminated, np.ones_like(terminated), ends
        )

    def assert_sampled_from_list(self, replay, capacity, steps):
        sample = replay.sample(200, 0.9, steps, 0.5, self.rng)
        places = {
            step["action"]: (listed, index)
            for listed in self.listed
            for index, step in list(enumerate(listed))[-capacity:]
        }
        assert len(replay) == len(places)
        if len(places) <= 10:
            assert set(sample.action[:, 0]) == set(places)
        for row, action in enumerate(sample.action[:, 0]):
            listed, index = places[action]
            total, discount = 0.0, 1.0
            for last in listed[index : index + steps]:
                total += discount * last["reward"]
                discount *= 0.9 * (not last["terminated"])
                if last["terminated"] or last["done"]:
                    break
            assert abs(sample.reward[row] - total) < 1e-5
            assert abs(sample.discount[row] - discount) < 1e-6
            for key in sample.obs:
                assert np.array_equal(sample.obs[key][row], listed[index]["obs"][key])
                assert np.array_equal(sample.next_obs[key][row], last["next_obs"][key])


@pytest.mark.parametrize("case", range(60))
def test_replay_equals_a_list_through_wraps_restarts_and_saves(case, tmp_path, monkeypatch):
    if case % 2:  # as for images, whose ring of final observations has to grow
        monkeypatch.setattr(finals, "_RESERVE", 1)
    rng = np.random.default_rng(case)
    envs, depth, steps, capacity = (int(rng.integers(1, top)) for top in (4, 5, 5, 25))
    world, alpha = World(rng, envs, depth), rng.choice([None, 0.6])

    def empty():
        return Replay(capacity * envs, world.batch(), np.zeros((envs, 1), int), depth, alpha)

    files = ReplayFiles(empty(), rank=0)
    for _ in range(12):
        files.replay.add(world.rollout(int(rng.integers(1, 9))))
        if rng.random() < 0.5:
            state = files.save(tmp_path)
            files.store.prune(tmp_path)
            if rng.random() < 0.5:
                capacity = max(1, capacity - int(rng.integers(2)))
                files = ReplayFiles(empty(), rank=0)
                files.load(tmp_path, state)
        world.assert_sampled_from_list(files.replay, capacity, steps)
        assert len(files.replay.finals._rows) <= capacity * envs
        if rng.random() < 0.2:
            world.restart()


def episodes(frame, length, envs=50):
    """A rollout that is one whole episode of each environment."""
    obs = np.broadcast_to(frame, (length + 1, envs, *frame.shape))
    start = np.zeros((length + 1, envs), bool)
    start[[0, -1]] = True
    ends = {(length - 1, env): {"obs": frame} for env in range(envs)}
    action, reward = np.zeros((length, envs, 1), np.int64), np.zeros((length, envs))
    return Rollout({"obs": obs}, start, action, reward, start[1:], np.ones_like(start[1:]), ends)


def filled(size, rollout, depth=1):
    """A replay that has wrapped around, and its estimated bytes for each step."""
    shapes = ({"obs": rollout.obs["obs"][0]}, rollout.action[0], depth)
    replay = Replay(size, *shapes)
    for _ in range(size // rollout.reward.size + 2):
        replay.add(rollout)
    return replay, Replay.bytes_per_step(*shapes, prioritized=False)


@pytest.mark.parametrize(
    ("rollout", "depth", "size", "most"),
    [
        (episodes(np.zeros(4, np.float32), 1), 1, 20_000, 60),
        (episodes(np.zeros((4, 84, 84), np.uint8), 50, envs=1), 4, 2000, 7300),
    ],
    ids=["one-step episodes", "Atari stacks"],
)
def test_a_full_replay_takes_what_was_estimated(rollout, depth, size, most):
    tracemalloc.start()
    try:
        replay, estimate = filled(size, rollout, depth)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken / len(replay) == pytest.approx(estimate, rel=0.05) and estimate <= most


def test_final_images_that_outgrow_the_memory_stop_the_run_with_a_size_that_fits(monkeypatch):
    rollout = episodes(np.zeros((50, 50), np.uint8), 1, envs=5)

    def fill(size):
        replay = Replay(size, {"obs": rollout.obs["obs"][0]}, rollout.action[0])
        # A step takes two frames of 2,500 bytes, so 700 steps fit.
        monkeypatch.setattr(machine, "available_memory", lambda: 3_500_000 - 5000 * len(replay))
        for _ in range(size):
            replay.add(rollout)

    with pytest.raises(RunError, match=r"model\.buffer_size: the episodes are so short") as stop:
        fill(1000)
    advised = int(re.search(r"buffer_size of (\d+)", str(stop.value))[1])
    assert 450 < advised <= 700
    fill(advised)


def test_a_save_writes_only_new_rows_and_a_second_folder_links_them(tmp_path, monkeypatch):
    world = World(np.random.default_rng(0), 2, 4)
    files = ReplayFiles(Replay(200, world.batch(), np.zeros((2, 1), int), 4), rank=0)
    written, savez = [], np.savez
    monkeypatch.setattr(
        chunks.np, "savez", lambda f, **c: (written.append(len(c["age"])), savez(f, **c))
    )
    for _ in range(10):
        files.replay.add(world.rollout(30))
        files.save(tmp_path / "a")
        files.store.prune(tmp_path / "a")
    listed = files.save(tmp_path / "b")["chunks"]
    assert sum(written) == 300
    assert {p.name for p in tmp_path.glob("a/*")} == {p.name for p in tmp_path.glob("b/*")}
    assert 100 <= sum(stop - start for _, start, stop in listed) <= 103 + 30


def test_sampling_frequencies_and_weights_follow_the_priorities():
    slots, errors = np.array([0, 31, 32, 1500, 4999]), np.array([1.0, 4, 9, 16, 100])
    tree = Priorities(5000, alpha=0.5)
    tree.update(slots, errors)
    drawn, weights = tree.sample(100_000, 0.5, np.random.default_rng(0))
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == slots.tolist()
    assert counts / 100_000 == pytest.approx(np.array([1, 2, 3, 4, 10]) / 20, abs=1e-3)
    assert weights[drawn == 1500] == pytest.approx(4**-0.5, rel=1e-5)
    assert tree.highest == pytest.approx(10)
