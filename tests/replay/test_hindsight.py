"""Hindsight replay against a plain list of episodes, and in whole runs."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import Arm, EnvSpec, InputError
from lightning_rl.replay import Replay, ReplayFiles
from lightning_rl.replay.hindsight import Hindsight
from tests.goal_toys import Bits, Points
from tests.parts import SignalAt
from tests.runs import OFF_POLICY, assert_same_run, rollout_of, small, train

GAMMA, OWN_GOAL = 0.9, 10**6


class Rules:
    """A goal is the number of a state. Its reward tells which two were compared."""

    takes_tensors = False

    def __init__(self, ends, depth):
        self.ends, self.depth = ends, depth

    def compare(self, steps):
        """These goals are judged by no environment."""

    def reward(self, achieved, desired):
        return ((achieved + 2 * desired) % 7).float().flatten()

    def terminated(self, achieved, desired):
        return ((achieved + desired) % 5 == 0).flatten() if self.ends else None


class Episodes:
    """Random rollouts in which every state has its own number, and a list of their steps."""

    def __init__(self, rng, envs, depth, rules):
        self.rng, self.envs, self.depth, self.rules = rng, envs, depth, rules
        self.end_rate, self.states, self.episodes = rng.choice([0.05, 0.3, 0.8]), 0, 0
        self.listed = [[] for _ in range(envs)]
        self.restart()

    def restart(self):
        self.now = [self.state(None) for _ in range(self.envs)]

    def state(self, before):
        self.states += 1
        self.episodes += before is None
        frames = [self.states] * self.depth if before is None else [*before["frames"], self.states]
        episode = self.episodes if before is None else before["episode"]
        return {"frames": frames[-self.depth :], "episode": episode, "first": before is None}

    def obs(self, state):
        achieved = np.array(state["frames"])[:, None]
        achieved = achieved if self.depth > 1 else achieved[0]
        return {"achieved_goal": achieved, "desired_goal": achieved + OWN_GOAL}  # a goal that moves

    def rollout(self, steps):
        states, finals, shape = [list(self.now)], {}, (steps, self.envs)
        action, reward, terminated = np.zeros((*shape, 1), int), *np.zeros((2, *shape))
        for t, env in np.ndindex(shape):
            state, after = self.now[env], self.state(self.now[env])
            number, reached = state["frames"][-1], after["frames"][-1]
            by_goal = self.rules.ends and (reached + number + OWN_GOAL) % 5 == 0
            crashed = not by_goal and self.rng.random() < self.end_rate / 2
            action[t, env], reward[t, env] = number, self.rng.normal()
            terminated[t, env] = by_goal or crashed
            self.listed[env].append(
                {"number": number, "reached": reached, "episode": state["episode"]}
                | {"reward": reward[t, env], "terminated": by_goal or crashed, "crashed": crashed}
            )
            if by_goal or crashed or self.rng.random() < self.end_rate / 2:
                finals[t, env], after = self.obs(after), self.state(None)
            self.now[env] = after
            if env == self.envs - 1:
                states.append(list(self.now))
        rows = [[self.obs(state) for state in row] for row in states]
        obs = {key: np.array([[one[key] for one in row] for row in rows]) for key in rows[0][0]}
        start = np.array([[state["first"] for state in row] for row in states])
        ends = terminated.astype(bool)
        return rollout_of(obs, start, action, reward, ends, np.ones_like(ends), finals)

    def check(self, replay, capacity, strategy, return_steps):
        """Returns the goals that each step got, and those that it could have got."""
        sample, stored = replay.sample(300, self.rng), [one[-capacity:] for one in self.listed]
        places = {step["number"]: (one, i) for one in stored for i, step in enumerate(one)}
        goals, next_goals = (x["desired_goal"].view(300, -1) for x in (sample.obs, sample.next_obs))
        seen = []
        for row, number in enumerate(sample.action.flatten().tolist()):
            steps, index = places[number]
            episode = [step for step in steps if step["episode"] == steps[index]["episode"]]
            later = episode[episode.index(steps[index]) :]
            allowed = {"future": later, "final": later[-1:], "episode": episode}[strategy]
            goal = int(goals[row, -1])
            is_own, total, discount = goal == number + OWN_GOAL, 0.0, 1.0
            for last in later[:return_steps]:
                reward, ends = last["reward"], last["terminated"]
                if not is_own:
                    reward = (last["reached"] + 2 * goal) % 7
                    ends = last["crashed"] or (
                        self.rules.ends and (last["reached"] + goal) % 5 == 0
                    )
                total, discount = total + discount * reward, discount * GAMMA * (not ends)
                if ends:
                    break
            assert float(sample.reward[row]) == pytest.approx(total, abs=1e-4)
            assert float(sample.discount[row]) == pytest.approx(discount, abs=1e-6)
            assert sample.next_obs["achieved_goal"][row].flatten()[-1] == last["reached"]
            if is_own:
                assert next_goals[row, -1] == last["reached"] + OWN_GOAL
            else:
                assert {*goals[row].tolist(), *next_goals[row].tolist()} == {goal}
                choices = [step["reached"] for step in allowed]
                seen.append((choices.index(goal) + 0.5) / len(choices))
        return seen


@pytest.mark.parametrize("case", range(24))
def test_relabelling_equals_a_list_of_episodes_through_wraps_restarts_and_saves(case, tmp_path):
    rng, strategy = np.random.default_rng(case), ("future", "final", "episode")[case % 3]
    envs, depth, steps, capacity = (int(rng.integers(1, top)) for top in (4, 3, 4, 25))
    world = Episodes(rng, envs, depth, Rules(case % 2, depth))
    goal = spaces.Box(0, 10**7, (depth, 1) if depth > 1 else (1,), np.int64)
    space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
    spec = EnvSpec(space, spaces.Discrete(2), preprocessing={"frame_stack": depth})

    def empty():
        options = {"return_steps": steps, "from_tensors": case % 4 > 1, "gamma": GAMMA}
        hindsight = Hindsight(world.rules, strategy, 3)
        replay = Replay(spec, envs, capacity * envs, transforms=[hindsight], **options)
        return ReplayFiles(replay, 0)

    files, places = empty(), []
    for _ in range(6):
        files.replay.add(world.rollout(int(rng.integers(1, 12))))
        if rng.random() < 0.4:
            state, files = files.save(tmp_path), empty()
            files.load(tmp_path, state)
        places += world.check(files.replay, capacity, strategy, steps)
        if rng.random() < 0.2:
            world.restart()
    # Three of four steps are relabelled, and each allowed goal is equally likely.
    assert len(places) / 1800 == pytest.approx(0.75, abs=0.05)
    assert np.mean(places) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_every_off_policy_algorithm_learns_from_goals_that_it_never_reached(name):
    model = small(name, hindsight=True, return_steps=2, prioritized=name in ("TD3", "DQN"))
    env = functools.partial(Bits, 20) if "DQN" in name else Arm
    train(model, env, 60, {"num_envs": 2, "normalize_obs": True, "normalize_reward": True})
    assert model.feed.updates and model.replay[:].reward.max() == -1
    assert model.replay.sample(200, np.random.default_rng(0)).reward.max() > -1.5


@pytest.mark.parametrize(
    ("env", "data"),
    [(Arm, {"frame_stack": 2, "vectorization": "async", "num_workers": 1}), (Points, {})],
    ids=["workers", "tensors"],
)
def test_a_resume_is_exact(env, data):
    def run(folder, **options):
        options |= {"run_dir": folder, "val_check_interval": 50}
        settings = {"num_envs": 2, "eval_episodes": 1, **data}
        train(small("SAC", hindsight=True, buffer_size=50), env, 100, settings, **options)

    run("whole")
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(70)])
    run("parts")
    assert_same_run("whole", "parts")


@pytest.mark.slow
def test_only_with_hindsight_dqn_flips_twelve_bits():
    def success(hindsight):
        settings = {"learning_rate": 3e-3, "batch_size": 128, "buffer_size": 20_000, "gamma": 0.8}
        settings |= {"net_arch": [128], "train_freq": 1, "target_update_interval": 400}
        model = small("DQN", hindsight=hindsight, **settings)
        data = {"num_envs": 16, "eval_episodes": 48}
        train(model, functools.partial(Bits, 12), 16_000, data, val_check_interval=16_000)
        return np.mean(model.scores.successes)

    assert success(True) > 0.7 and success(False) < 0.3


def without(*names):
    return type("Changed", (Bits,), {name: property() for name in names})


def with_method(**methods):
    return type("Changed", (Bits,), methods)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("CartPole-v1", "an array under 'achieved_goal'"),
        (lambda: gym.wrappers.FilterObservation(Bits(), ["achieved_goal"]), "'desired_goal'"),
        (without("compute_reward"), "needs compute_reward"),
        (
            with_method(compute_reward=lambda self, a, b, info: -float(np.any(a != b))),
            "compute_reward must take batches",
        ),
        (
            with_method(compute_reward=lambda self, a, b, info: -np.any(a != b, 0).astype(float)),
            "compute_reward must take batches",
        ),
        (
            with_method(compute_reward=lambda self, a, b, info: 0.0 if all(a == b) else -1.0),
            "compute_reward failed on a batch",
        ),
        (
            with_method(compute_terminated=lambda self, a, b, info: (a == b).all(0)),
            "compute_terminated must take batches",
        ),
    ],
)
def test_an_environment_that_cannot_be_relabelled_is_refused_at_once(env, message, tmp_path):
    with pytest.raises(InputError, match=f"model.hindsight: .*{message}"):
        train(small("DQN", hindsight=True), env, 40)
    assert not list(tmp_path.iterdir())


def test_a_task_that_no_goal_ends_may_say_so_with_one_false():
    def step(self, action):
        obs, reward, _, *rest = Bits.step(self, action)
        return obs, reward, False, *rest

    model = small("DQN", hindsight=True)
    train(model, with_method(step=step, compute_terminated=lambda *_: False), 200)
    assert model.replay.transforms[0].rules.terminated(torch.ones(2, 4), torch.ones(2, 4)) is None
