"""What a loss sees of the past is what the policy saw of it while acting."""

import functools
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import GRU, LSTM, InputError, evaluate, export, load_policy, record
from lightning_rl.networks import recurrence
from lightning_rl.optim import fast_path
from tests.goal_toys import Bits
from tests.parts import Leaky
from tests.runs import ALL, GREEDY, PARTS, RAW, built, small, train
from tests.tensor_toys import Choices, Ticks
from tests.toys import Cue, Masked, Noise, Shop

MEMORIES = {
    "GRU": {"class_path": "GRU", "init_args": {"size": 6, "layers": 2}},
    "LSTM": {"class_path": "LSTM", "init_args": {"size": 6, "layers": 2}},
    "Transformer": {
        "class_path": "Transformer",
        "init_args": {"size": 8, "steps": 3, "heads": 2, "layers": 2},
    },
    "Window": {"class_path": "Window", "init_args": {"steps": 3}},
    "own": f"{PARTS}:Leaky",
}
SMALL = {"memory": {"class_path": "GRU", "init_args": {"size": 4}}}
UNIT = spaces.Box(-1, 1, (3,))


class Diary(gym.Wrapper):
    """Keeps every episode as its observations, each with the action that led to it."""

    def __init__(self, env, episodes):
        super().__init__(env)
        self.episodes = episodes

    def reset(self, **options):
        obs, info = super().reset(**options)
        self.episodes.append(episode := [(obs, None)])
        self.episode = episode
        return obs, info

    def step(self, action):
        result = super().step(action)
        self.episode.append((result[0], np.copy(action)))
        return result


@torch.no_grad()
def step_by_step(policy, memory, episodes):
    """The features of each observation, by its bytes, from one step at a time."""
    found = {}
    for episode in episodes:
        state = torch.zeros(1, memory.state_size)
        for obs, action in episode:
            if action is not None:
                taken = policy.actions.taken(policy.from_env(action, 1))
                state = torch.cat([state, taken], 1)
            features, state = memory.step(torch.from_numpy(obs)[None], state)
            found[obs.tobytes()] = features[0]
    return found


def diary_of(name):
    episodes, actions = [], spaces.Discrete(3) if name in GREEDY else None
    return episodes, lambda: Diary(Noise(UNIT, actions), episodes)


@pytest.mark.parametrize(
    ("name", "memory"),
    [*((name, one) for name in ("TD3", "PPO") for one in MEMORIES), ("DQN", "GRU"), ("PQN", "GRU")],
)
def test_a_batch_has_the_features_of_acting_step_by_step(name, memory):
    settings = {"learning_rate": 0, "memory": MEMORIES[memory], "sequence_length": 3}
    if name in ("TD3", "DQN"):  # a burn-in that spans any episode
        settings |= {"burn_in": 7, "return_steps": 2, "train_freq": 5, "buffer_size": 1000}
    model, (episodes, env), seen = small(name, **settings), diary_of(name), []
    update = model.update

    def noting(batch):
        for encoder in (model.policy.encoder, model.critic_encoder):
            for obs in filter(None, (batch.obs, getattr(batch, "next_obs", None))):
                seen.extend((encoder, *row) for row in zip(obs.now, encoder(obs), strict=True))
        return update(batch)

    model.update = noting
    train(model, env, 96, {**RAW, "num_envs": 2})
    encoders = {model.policy.encoder, model.critic_encoder}
    expected = {one: step_by_step(model.policy, one, episodes) for one in encoders}
    assert len(seen) > 100 and {len(one) for one in episodes} > {8}  # time limits, and other ends
    for encoder, obs, features in seen:
        torch.testing.assert_close(features, expected[encoder][obs.numpy().tobytes()])
    # The player has followed the same steps, through the warm-up and the noise.
    obs, start = model.collector.envs.obs, model.collector._start
    now = model.policy.features(
        {"obs": torch.from_numpy(obs["obs"])}, torch.from_numpy(model.player.state_at(start))
    )[0]
    for row, features in zip(obs["obs"], now, strict=True):
        torch.testing.assert_close(features, expected[model.policy.encoder][row.tobytes()])


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_time_limit_is_valued_with_the_past_of_the_episode_that_ended(memory):
    model, (episodes, env) = small("PPO", memory=MEMORIES[memory], learning_rate=0), diary_of("PPO")
    estimate, found = model.feed.estimate, []
    model.feed.estimate = lambda steps: found.append((steps, estimate(steps))) or found[-1][1]
    train(model, env, 96, {**RAW, "num_envs": 2})
    expected, count = step_by_step(model.policy, model.critic_encoder, episodes), 0
    for steps, old in found:
        cut = steps.truncated
        for obs, value in zip(steps.final_obs["obs"][cut], old.next_value[cut], strict=True):
            torch.testing.assert_close(value, model.critic(expected[obs.numpy().tobytes()])[0])
            count += 1
    assert count


@pytest.mark.parametrize("kind", [GRU, LSTM])
@pytest.mark.parametrize("host", ["cpu", "none"])
def test_outputs_and_gradients_are_those_of_torchs_own_layers(kind, host, monkeypatch):
    monkeypatch.setattr("lightning_rl.transfers.HOST", host)  # "none" takes the route of a GPU
    memory, theirs = kind(3, 37, layers=2), kind.layer(3, 37, 2)
    theirs.load_state_dict(memory.cells.state_dict())
    x, weights = (4 * torch.randn(9, 7, 3)).requires_grad_(), torch.randn(9, 7, 37) / 30
    state, start = torch.randn(7, memory.state_size), torch.zeros(9, 7, dtype=torch.bool)
    start[4, 1] = True
    first = tuple(part.contiguous() for part in memory.parts(state).values())
    whole = theirs(x, first if kind is LSTM else first[0])[0]
    expected, ours = whole.clone(), memory.unroll(x, state, start)[0]
    expected[4:, 1] = theirs(x[4:, 1])[0]
    assert recurrence.is_available()
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(
        torch.autograd.grad((ours * weights).sum(), [x, *memory.parameters()]),
        torch.autograd.grad((expected * weights).sum(), [x, *theirs.parameters()]),
    )


def test_every_step_is_as_likely_in_a_batch_however_short_its_episode():
    model = small("SAC", **SMALL, sequence_length=4, learning_starts=200, buffer_size=40)
    train(model, Noise, 97)
    slots = model.replay.read(model.replay.storage.slots(model.replay.storage.rows)).slots
    assert len(set(slots.tolist())) == 40 and set(Counter(slots.tolist()).values()) == {4}


def test_a_sequence_has_the_returns_of_its_single_steps():
    model = small("DQN", **SMALL, sequence_length=4, return_steps=3, learning_starts=200)
    train(
        model,
        functools.partial(Masked, observation_space=UNIT),
        260,
        {"num_envs": 2, "frame_stack": 2},
    )
    ours = model.replay.sample(50, np.random.default_rng(0))
    obs, next_obs, *masks = model.feed.inputs_of(ours, 0)
    model.replay.sequences = None
    single = model.replay.read(ours.slots.numpy())
    torch.testing.assert_close(ours[1:4], single[1:4])
    torch.testing.assert_close((obs.now, next_obs.now, *masks), model.feed.inputs_of(single, 0))


def test_hindsight_gives_a_sequence_one_goal_and_the_rewards_of_that_goal():
    model = small("DQN", **SMALL, sequence_length=2, hindsight=True)
    train(model, Bits, 90)
    sample = model.replay.sample(200, np.random.default_rng(0))
    goals, following = sample.obs["desired_goal"], model.feed.inputs_of(sample, 0)[1].now
    reached = (following["achieved_goal"] == following["desired_goal"]).all(1)
    assert (goals == goals[:, :1]).all() and reached.float().mean() > 0.25
    assert torch.equal(sample.reward == 0, reached)


def test_a_sequence_is_weighted_by_its_mean_priority():
    model = small("SAC", **SMALL, sequence_length=4, prioritized=True)
    train(model, Noise, 60)
    sample = model.replay.sample(30, np.random.default_rng(0), beta=1.0)
    means = model.replay.sampler.tree.values[sample.slots].reshape(30, 4).mean(1)
    assert means.std() > 0
    np.testing.assert_allclose(sample.weight.view(30, 4).T, [means.min() / means] * 4, rtol=1e-5)


EYE = spaces.Dict(eye=spaces.Box(0, 255, (8, 8, 1), np.uint8), secret=UNIT)
NEAR, CHOICE = functools.partial(Noise, UNIT), functools.partial(Masked, observation_space=UNIT)
COMBINED = {
    **{name: (name, {}, CHOICE if name in GREEDY else NEAR, {}) for name in ALL},
    "discrete SAC": ("SAC", {"prioritized": True, "return_steps": 3}, CHOICE, {}),
    "shared": ("SAC", {"share_memory": True}, NEAR, {}),
    "images": ("TD3", {"random_shift": 1}, functools.partial(Noise, EYE), {}),
    "privileged": ("SAC", {}, functools.partial(Noise, EYE), {"critic_only": ["secret"]}),
    "privileged PPO": ("PPO", {}, functools.partial(Noise, EYE), {"critic_only": ["secret"]}),
    "nested actions": ("PPO", {}, Shop, {}),
    "tensors": ("SAC", {"return_steps": 2}, Ticks, {"num_envs": 3}),
    "tensor priorities": ("DQN", {"prioritized": True}, Choices, {"num_envs": 3}),
    "tensor rollouts": ("PPO", {}, Choices, {"num_envs": 3}),
}


@pytest.mark.parametrize("case", COMBINED)
def test_every_memory_weight_learns(case):
    name, settings, env, data = COMBINED[case]
    model = built(
        small(name, **SMALL, **settings, **{"ent_coef": 0.1} if name == "PPO" else {}), env, data
    )
    before = {
        k: x.clone() for k, x in model.named_parameters() if ".cells." in k and x.requires_grad
    }
    train(model, env, 48, data)
    if case == "tensor rollouts":  # one legal action leaves the actor nothing to learn
        before = {k: x for k, x in before.items() if "critic" in k}
    assert before and not any(torch.equal(x, model.get_parameter(k)) for k, x in before.items())


@pytest.mark.parametrize(
    ("name", "memory", "env"),
    [("SAC", "GRU", Noise), ("DQN", "Transformer", Choices), ("PPO", "LSTM", Noise)],
)
def test_an_update_is_one_graph_that_equals_the_eager_one(name, memory, env, monkeypatch, capsys):
    graphs = []
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graphs.append(1) or graph)
    models = [small(name, memory=MEMORIES[memory]) for _ in range(2)]
    for model, compiles in zip(models, (False, True), strict=True):
        train(model, env, 64, {"num_envs": 2}, compile=compiles)
    assert len(graphs) == 1 and "eagerly" not in capsys.readouterr().err
    torch.testing.assert_close(*(one.state_dict() for one in models), atol=1e-4, rtol=1e-3)


class AnalogCue(Cue):
    action_space = spaces.Box(-1, 1, (1,))

    def pay(self, action):
        return float(self.t == 5) * (0.5 + float(action[0]) * (self.cue - 0.5))


class CueRule:
    """Remembers the first observation."""

    cue = 0.0

    def __call__(self, obs):
        self.cue = obs[0] or self.cue
        return np.float32([0.9 * self.cue])


_REPLAYED = {"buffer_size": 2000, "batch_size": 96, "sequence_length": 6, "burn_in": 0}
_REPLAYED |= {"learning_starts": 600, "return_steps": 1, "gamma": 0.5}
_ROLLED = {"n_steps": 24, "batch_size": 96, "n_epochs": 4, "gamma": 0.9}
LEARNERS = {
    "SAC": ("GRU", AnalogCue, 1600, _REPLAYED | {"ent_coef": 0.02}),
    "TD3": (
        "Window",
        AnalogCue,
        1600,
        _REPLAYED | {"action_noise": {"sigma": 0.5}, "critic_warmup": 1000},
    ),
    "DQN": ("LSTM", Cue, 2000, _REPLAYED | {"train_freq": 1, "exploration": 1}),
    "PQN": ("GRU", Cue, 5000, _ROLLED | {"exploration": 1}),
    "PPO": ("Transformer", Cue, 4000, _ROLLED | {"normalize_advantage": False}),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_each_family_repeats_a_cue(name):
    kind, env, steps, settings = LEARNERS[name]
    memory = {"class_path": kind, "init_args": {"steps": 6} if kind == "Window" else {"size": 16}}
    rate = {"start": 0.003 if kind == "Transformer" else 0.01, "end": 0.001}
    model = small(name, memory=memory, net_arch=[32], learning_rate=rate, **settings)
    train(model, env, steps, {"num_envs": 4})
    assert evaluate(model.policy, env, 40).mean_reward > 0.85  # 0.5 without memory


@pytest.mark.parametrize("heir", ["SAC", "PPO", "ReBRAC"])
def test_a_rule_with_a_state_is_cloned_and_passed_on_with_its_memory(heir):
    record(CueRule, AnalogCue, 40, output="logs")
    memory = {"class_path": "GRU", "init_args": {"size": 16}}
    clone = small(
        "BC", memory=memory, batch_size=48, sequence_length=6, burn_in=0, learning_rate=0.02
    )
    train(clone, AnalogCue, 100, {"dataset": "logs"}, run_dir="bc")
    assert evaluate(clone.policy, AnalogCue, 20).mean_reward > 0.9
    data = {} if heir == "PPO" else {"dataset": "logs"}
    model = small(heir, critic_warmup=1000)
    train(model, AnalogCue, 48, data, init_from="bc/last.ckpt", run_dir="next")
    scores = [
        evaluate(load_policy(f"{x}/last.ckpt"), AnalogCue, 20).rewards for x in ("bc", "next")
    ]
    np.testing.assert_allclose(*scores, atol=1e-5)


@pytest.mark.parametrize("memory", MEMORIES)
def test_an_export_carries_its_state(memory):
    model = built(
        small("DQN" if memory == "Window" else "SAC", memory=MEMORIES[memory]),
        Cue if memory == "Window" else Noise,
    )
    assert export(model.policy, "policy.onnx") < 1e-4


def test_a_users_memory_is_imported_only_if_they_name_it():
    train(small("SAC", memory=MEMORIES["own"]), Noise, 24, run_dir="run")
    with pytest.raises(InputError, match=r"model.memory: .*Leaky"):
        load_policy("run/last.ckpt")
    assert load_policy("run/last.ckpt", memory=Leaky).predict(np.ones(3))[1][0].shape == (1, 4)


class Flat(Leaky):
    def forward(self, x, state):
        return x[:, 0], state


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (
            "SAC",
            {"sequence_length": 200, "batch_size": 200},
            "200 steps .* 100 of model.buffer_size",
        ),
        ("SAC", {"sequence_length": 9}, "longer than the 8 of model.batch_size"),
        ("PPO", {"sequence_length": 17}, "longer than the 16 of model.n_steps"),
        ("SAC", {"burn_in": 1e12}, "model.burn_in"),
        ("SAC", {"memory": "GRUU"}, "Did you mean GRU"),
        ("SAC", {"memory": "MLP"}, "MLP is no memory"),
        ("SAC", {"memory": Flat}, r"returned \(3,\) and \(3, 4\)"),
        ("SAC", {"memory": torch.nn.Linear}, r"built as Memory\(4, \*\*init_args\)"),
        ("SAC", {"memory": {"class_path": "GRU", "init_args": {"size": 0}}}, "size: must be at"),
        ("SAC", {"memory": {"class_path": "GRU", "init_args": {"size": 1e6}}}, "model.memory: tr"),
        ("SAC", {"memory": {"class_path": "Transformer", "init_args": {"heads": 5}}}, "5 heads"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(name, settings, message):
    with pytest.raises(InputError, match=message):
        train(small(name, **SMALL | settings), Noise, 8)
