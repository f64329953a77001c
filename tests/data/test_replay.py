"""Replay against a plain list of transitions."""

import re
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import EnvSpec, Rollout, RunError, machine
from lightning_rl.data.replay import Replay, ReplayFiles, finals, transforms
from lightning_rl.envs.spaces import MASK
from lightning_rl.runs import chunks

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
        return Rollout(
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


@pytest.mark.parametrize("case", range(60))
def test_replay_equals_a_list_through_wraps_restarts_and_saves(case, tmp_path, monkeypatch):
    if case % 2:  # as for images, whose ring of final observations has to grow
        monkeypatch.setattr(finals, "_RESERVE", 1)
    if case % 3 == 0:  # as on a GPU
        monkeypatch.setattr(transforms, "_reads_only_ends", lambda _: False)
    rng = np.random.default_rng(case)
    envs, depth, steps, capacity = (int(rng.integers(1, top)) for top in (4, 5, 5, 25))
    world, alpha = World(rng, envs, depth), rng.choice([None, 0.6])

    def empty():
        return world.replay(capacity, return_steps=steps, alpha=alpha)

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
    return Rollout({"obs": obs}, start, action, reward, start[1:], np.ones_like(start[1:]), ends)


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
    replay, rng = empty_for(rollout, 5000, alpha=0.5)[0], np.random.default_rng(0)
    replay.add(rollout.to(CPU))
    replay.update_priorities(replay.sample(5, rng), torch.tensor(errors))  # one from each fifth
    sample = replay.sample(100_000, rng, beta=0.5)
    drawn, weights = sample.slots, sample.weight.numpy()
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == slots.tolist()
    assert counts / 100_000 == pytest.approx(np.array([1, 2, 3, 4, 10]) / 20, abs=1e-3)
    assert weights[drawn == 1500] == pytest.approx(4**-0.5, rel=1e-5)
    assert replay.sampler.highest == pytest.approx(10)
