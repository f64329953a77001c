"""Each policy learns from exactly the moves that its agents made."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch import Callback

from lightning_rl import InputError, load_policy
from lightning_rl.envs.spaces import SEAT, STATE
from lightning_rl.experience.games import lanes
from lightning_rl.experience.games.league import elo
from tests.game_toys import Nim, Relay, Scripted, Signal, perfect
from tests.runs import RAW, scalars, small, train

END, CUT = "terminated", "truncated"
KNOWN = {  # each agent's (observation, reward, next observation, end)
    "turns": (
        Scripted,
        {},
        [
            [(0, 1, 1, None), (1, 6, 4, None), (4, -32, 6, END)],
            [(2, 8, 4, END)],
            [(3, 16, 5, None), (5, 32, 6, END)],
        ],
    ),
    "time limit": (
        Scripted,
        {"max_episode_steps": 3},
        [[(0, 1, 1, None), (1, 6, 3, CUT)], [(2, 0, 3, CUT)], []],
    ),
    "lives": (
        Relay,
        {},
        [
            [(0, 1, 1, None), (1, 2, 2, END)],
            [(0, 1, 1, None), (1, 2, 2, None), (2, 3, 3, None), (3, 4, 4, CUT)],
            [(2, 3, 3, None), (3, 4, 4, CUT)],
        ],
    ),
}


class Rollouts(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, model, batch, index):
        self.seen.append(batch)


@pytest.mark.parametrize("case", KNOWN)
def test_a_replay_holds_each_agents_transitions(case):
    game, data, expected = KNOWN[case]
    train(model := small("DQN", train_freq=1), game, 12, data)
    steps, repeats = model.replay[:], {"turns": 2, "time limit": 4, "lives": 3}[case]
    ends = np.where(steps.terminated, END, np.where(steps.truncated, CUT, None))
    rows = np.array([steps.obs["obs"][:, 0], steps.reward, steps.next_obs["obs"][:, 0], ends]).T
    for seat, own in enumerate(expected):
        assert list(map(tuple, rows[steps.obs[SEAT] == seat])) == own * repeats


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("case", KNOWN)
def test_rollouts_hold_them_too_wherever_they_are_cut(case, length):
    (game, data, expected), rollouts = KNOWN[case], Rollouts()
    train(small("PPO", n_steps=length, batch_size=2), game, 60, data, callbacks=[rollouts])
    for seat, own in enumerate(expected):
        found = []
        for one in rollouts.seen:
            for t in np.flatnonzero(one.valid[:, seat]):
                following = one.final_obs["obs"][t] if one.done[t, seat] else one.obs["obs"][t + 1]
                numbers = (one.obs["obs"][t, seat, 0], one.reward[t, seat], following[seat, 0])
                found.append((*numbers, bool(one.terminated[t, seat])))
        repeats = {"turns": 10, "time limit": 20, "lives": 15}[case]
        assert found == [(*row[:3], row[3] == END) for row in own] * repeats


@pytest.mark.parametrize(("name", "memory"), [("PPO", None), ("PPO", "Window"), ("PQN", None)])
def test_values_are_each_agents_own_returns(name, memory):
    rate = {"start": 0.02, "end": 0}
    model = small(
        name,
        gamma=0.5,
        n_steps=7,
        batch_size=7,
        learning_rate=rate,
        net_arch=[32],
        memory=memory,
        max_grad_norm=None,
    )
    train(model, Scripted, 1400, {"normalize_obs": True})
    if memory is None:
        values = model.value({"obs": np.float32([[0], [2], [3]]), SEAT: np.arange(3)})
    else:  # each of these is its agent's first move
        values = [model.value({"obs": np.float32([t]), SEAT: i}) for i, t in enumerate((0, 2, 3))]
    np.testing.assert_allclose(values, [1 + 6 / 2 - 32 / 4, 8, 16 + 32 / 2], atol=1.5)


def test_a_memory_sees_in_an_update_what_it_saw_in_the_game():
    model = small("PPO", memory="GRU", learning_rate=0, n_steps=5, batch_size=5, sequence_length=3)
    update, ratios, values = model.update, [], {}

    def noting(batch):
        policy, value = model.assess(batch)
        ratios.append(policy.log_prob(batch.action) - batch.log_prob)
        now, past = batch.obs.now, batch.obs.previous.flatten(0, 1)[batch.obs.rows]
        for t, own, action in zip(now["obs"][:, 0], value, past, strict=True):
            if t in (1, 5):  # an agent's second move, whose history is its first action
                values.setdefault((int(t), *action.tolist()), []).append(own.item())
        return update(batch)

    model.update = noting
    train(model, Scripted, 120, {**RAW, "num_envs": 2})
    assert torch.cat(ratios).abs().max() < 1e-5 and len(values) == 4
    assert all(np.ptp(own) < 1e-5 for own in values.values())


def test_only_moves_cost_a_forward_pass():
    model, rows = small("PPO", n_steps=12, batch_size=12, n_epochs=1, learning_rate=0), []
    build = model.build

    def counting(spec):
        build(spec)
        model.policy.actor.network.register_forward_hook(lambda _, x, y: rows.append(len(y)))

    model.build = counting
    train(model, Scripted, 12)
    # Acting, estimating with one more for each lane that is full, and the update. No lane is.
    assert rows == [*[1] * 12, 12, 12]


def test_an_endless_game_reaches_the_replay(monkeypatch):
    monkeypatch.setattr(lanes, "LONGEST", 3)
    train(model := small("DQN", train_freq=1), Relay, 4)
    steps = model.replay[:]
    own = steps.obs[SEAT] == 1
    assert steps.next_obs["obs"][own, 0].tolist() == [1, 2, 3, 4]
    assert steps.truncated[own].tolist() == [False, False, True, True]


def test_each_agent_is_scored_with_all_its_rewards():
    curves = scalars(train(small("PPO"), Scripted, 16, {"eval_episodes": 2}).run_dir)
    scores = [curves[f"eval/{name}mean_reward"][0][1] for name in ("a/", "b/", "c/", "")]
    assert scores == pytest.approx([-25, 108, 48, 131 / 3])
    assert curves["rollout/ep_len_mean"][0][1] == 6


def test_a_central_critic_sees_all_observations_and_no_actor_does():
    rollouts, model = Rollouts(), small("PPO")
    folder = train(model, Signal, 16, {"central_critic": True}, callbacks=[rollouts]).run_dir
    speaker, listener = rollouts.seen[0], rollouts.seen[0].teammates[0]
    both = np.concatenate([np.eye(2)[speaker.obs["obs"]], listener.obs["obs"]], 2)
    np.testing.assert_array_equal(listener.obs[STATE], both)
    assert model.critic[0].in_features == 6 and model.policy.actor.network[0].in_features == 2
    assert load_policy(folder, agent="listener").predict(np.zeros(2))[0] in (0, 1)


def test_elo_is_400_points_for_odds_of_ten_to_one():
    assert elo([100], [[1] * 10_000 + [0] * 1000]) == pytest.approx(500, abs=0.2)
    assert elo([0, 300], [[0.5] * 9, [0.5] * 9]) == pytest.approx(150)
    assert 0 < elo([0], [[1] * 10]) < 600


def flawed(game, **methods):
    return type("Flawed", (game,), methods)


def changing(change):
    def step(self, actions):
        change(self, results := list(Relay.step(self, actions)))
        return tuple(results)

    return flawed(Relay, step=step)


@pytest.mark.parametrize(
    ("game", "data", "message"),
    [
        (changing(lambda _, x: x[1].pop("all")), {}, "'all' was given no reward"),
        (changing(lambda _, x: x[1].update(all=np.nan)), {}, "'all' was given nan in the reward"),
        (changing(lambda _, x: x[0].update(all=np.zeros(3))), {}, "'all' was given .* shape"),
        (changing(lambda _, x: x[2].update(early=False)), {}, "'early' left `agents`"),
        (changing(lambda _, x: x[2].update(all=True)), {}, "'all' is terminated .* still in"),
        (changing(lambda _, x: x.pop()), {}, "must return a dict by agent for each of"),
        (flawed(Relay, possible_agents=["early", "all"]), {}, "'late' is not in `possible_agents`"),
        (flawed(Relay, action_space=lambda *_: spaces.Text(3)), {}, "'early' cannot learn: a Text"),
        (flawed(Scripted, _was_dead_step=lambda *_: None), {}, "'b' is out, but is still in"),
        (
            flawed(Nim, observe=lambda *_: {"observation": 1, "action_mask": [0, 0]}),
            {},
            "'first' must move",
        ),
        (Signal, {"policies": {"one": ["speaker"]}}, "no policy covers 'listener'"),
        (Signal, {"policies": {"one": "*"}}, "'speaker' observes .* but 'listener' observes"),
        (Signal, {"policies": {"one": "speakr"}}, "no agent 'speakr'. Did you mean speaker"),
        (Nim, {"policies": {"one": "*", "two": "second"}}, "'second' belongs to one too"),
        (Nim, {"opponents": {"*": perfect}}, "takes every seat"),
        (Nim, {"opponents": {"first": "absent.ckpt"}}, "opponents.first: There is no checkpoint"),
        (Scripted, {"opponents": {"[ab]": "random", "b": "random"}}, "takes 'b' too"),
        (Nim, {"opponents": {"second": lambda obs: 1}, "num_envs": 8}, "its mask forbids"),
        (Nim, {"self_play": {"pol": 3}}, "Did you mean pool"),
        (Nim, {"frame_stack": 2}, "data.frame_stack: cannot be applied to a game"),
        ("CartPole-v1", {"self_play": True}, "data.self_play: applies only when"),
    ],
)
def test_a_fault_is_named_with_its_agent(game, data, message):
    with pytest.raises(InputError, match=message):
        train(small("PPO"), game, 16, data)
