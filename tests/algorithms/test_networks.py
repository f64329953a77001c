"""Networks are settings, and any of them trains, acts, loads and exports."""

import functools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from lightning_rl import PPO, SAC, InputError, Transitions, export, load_policy
from lightning_rl.policy.player import Player
from tests.parts import SignalAt, Tiny
from tests.runs import (
    ALL,
    GREEDY,
    QUICK_SAC,
    RAW,
    SMALL,
    assert_same_run,
    built,
    classic,
    cli,
    small,
    train,
)
from tests.toys import Masked, Noise

NORMED = {"class_path": "MLP", "init_args": {"widths": [6], "norm": "batch"}}
TWO_PARTS = spaces.Dict(
    seen=spaces.Box(-1, 1, (2,)), secret=spaces.Box(-1, 1, (3,)), own=spaces.Discrete(2)
)
ACTOR_CRITICS = [name for name in ALL if name not in GREEDY]


class Wide(nn.Module):
    def __init__(self, inputs, outputs, width=4):
        super().__init__()
        self.hidden, self.out = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.out(self.dropout(self.hidden(x).sin()))


def assert_acts_alike(loaded, model):
    batch = np.array([model.policy.observation_space.sample() for _ in range(4)]).clip(-1, 1)
    expected = model.policy.predict(batch)[0]
    np.testing.assert_array_equal(loaded.predict(batch)[0], expected)
    np.testing.assert_allclose(loaded.predict(batch[0])[0], expected[0], atol=1e-5)


@pytest.mark.parametrize("name", ALL)
def test_chosen_networks_train_resume_exactly_and_load(name):
    def run(folder, **options):
        critic = {} if name in GREEDY else {"critic_network": NORMED, "share_encoder": False}
        actor = {"class_path": "Residual", "init_args": {"norm": "batch", "expansion": 2}}
        model = small(name, actor_network=actor, encoder=Tiny, **critic)
        train(model, classic(name), 32, {"max_episode_steps": 9}, run_dir=folder, **options)
        return model

    model = run("whole")
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(15)])
    run("parts")
    assert_same_run("whole", "parts")
    assert model.policy.actor.network[1].branch[1].weight.shape == (16, 8)  # from net_arch
    assert_acts_alike(load_policy("whole/last.ckpt", encoder=Tiny), model)


def test_a_users_network_follows_the_trust_rules_of_an_encoder(capsys):
    Path("nets.py").write_text(
        "from tests.algorithms.test_networks import Wide as W\nclass Wide(W): ..."
    )
    own = ("--model.actor_network", "nets.py:Wide", "--model.actor_network.width", 7)
    assert cli("fit", *QUICK_SAC, *own, "--model.critic_network", "MLP", "--run_dir", "run") == 0
    assert cli("validate", "--ckpt_path", "run") == 2
    assert "model.actor_network" in capsys.readouterr().err
    assert cli("validate", "--ckpt_path", "run", *own[:2]) == 0
    assert load_policy("run", actor_network=Wide).actor.network.hidden.out_features == 7


def test_a_name_inside_a_bundled_networks_arguments_is_not_imported_from_a_checkpoint(capsys):
    Path("marker.py").write_text("open('imported', 'w').close()")
    train(small("SAC", critic_network=NORMED), "Pendulum-v1", 2, run_dir="run")
    checkpoint = torch.load("run/last.ckpt")
    network = checkpoint["lightning_rl"]["settings"]["model"]["init_args"]["critic_network"]
    network["init_args"]["activation"] = "marker.py:Part"
    torch.save(checkpoint, "run/last.ckpt")
    assert cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 3) == 2
    assert "--trust_checkpoint" in capsys.readouterr().err and not Path("imported").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor_network": "MPL"}, "model.actor_network: .*Did you mean MLP"),
        ({"critic_network": {"class_path": "MLP", "init_args": {"norm": "group"}}}, "layer, batch"),
        ({"critic_network": {"class_path": "MLP", "init_args": {"width": 3}}}, "mean widths"),
        (
            {"critic_network": lambda inputs, outputs: nn.Identity()},
            r"\(2, 1\). It returned \(2, 4",
        ),
        (
            {"actor_network": {"class_path": "MLP", "init_args": {"widths": [1e6] * 2}}},
            "^model.act",
        ),
        ({"n_critics": 0}, "model.n_critics: must be at least 1"),
        ({"ent_coef": "auto_x"}, "as in auto_0.1"),
    ],
)
def test_a_network_that_cannot_serve_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        built(small("SAC", **settings), "Pendulum-v1")


def test_sac_takes_more_critics_a_delay_and_a_first_temperature():
    model = small("SAC", n_critics=5, policy_delay=3, ent_coef="auto_0.1")
    train(model, "Pendulum-v1", 26)
    steps = [int(next(iter(one.state.values()))["step"]) for one in model.optimizers()]
    assert steps == [2, 6, 2] and len(set(model.q_values([1, 0, 0]))) == 5
    assert model.log_alpha.item() == pytest.approx(math.log(0.1), abs=2 * 3.1e-4)


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG"])
def test_batch_norm_counts_only_the_batches_of_its_own_loss(name):
    model = small(name, actor_network=NORMED, critic_network=NORMED)
    train(model, "Pendulum-v1", 24, {"eval_episodes": 1, "max_episode_steps": 5})
    actor, critic = model.policy.actor.network[1], model.critics.network[1].members[0]
    assert (actor.num_batches_tracked, critic.num_batches_tracked) == (4 // model.policy_delay, 4)
    assert not any(layer.training for layer in model.target_critics.copy.modules())


def test_critics_have_their_own_activation_parameters():
    model = small("SAC", activation="PReLU", learning_rate=0.01)
    train(model, "Pendulum-v1", 25)
    first, second = (member.weight.item() for member in model.critics.network[1].members)
    assert first != second


class Frozen(Tiny):
    def __init__(self, observation_space):
        super().__init__(observation_space, batch_norm=True)
        self.layers[1].eval()


def test_a_layer_that_the_user_put_in_evaluation_mode_stays_frozen():
    model = small("SAC", encoder=Frozen)
    train(model, "Pendulum-v1", 30, {"eval_episodes": 1, "eval_max_steps": 2}, val_check_interval=5)
    assert model.policy.encoder.layers[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda network: setattr(network[2].bias, "data", torch.full((1,), 0.5)),
        lambda network: setattr(network[2], "bias", nn.Parameter(torch.full((1,), 0.5))),
        lambda network: network.append(nn.Sigmoid()),
        lambda network: network[2].register_forward_hook(lambda *parts: parts[2] + 0.5),
    ],
    ids=["data", "parameter", "layer", "hook"],
)
def test_the_collector_acts_on_the_network_as_it_now_is(change):
    model = small("PPO", log_std_init=-20)
    train(model, "Pendulum-v1", 16)
    change(model.policy.actor.network)
    rollout = model.collector.collect(3)
    expected = model.policy.act({"obs": torch.from_numpy(rollout.obs["obs"][:-1, 0])})[0].detach()
    np.testing.assert_allclose(rollout.action[:, 0], expected, atol=1e-5)
    assert expected.min() > 0.4


@pytest.mark.parametrize(
    ("name", "settings", "env"),
    [
        ("SAC", {}, Noise),
        ("TD3", {}, Noise),
        ("PPO", {"log_std_init": -1}, Noise),
        ("PPO", {"state_dependent_std": True, "log_std_init": -1}, Noise),
        ("PPO", {}, functools.partial(Masked, spaces.MultiDiscrete([4, 2, 5]))),
        ("DQN", {}, Masked),
    ],
)
def test_the_numpy_shortcut_equals_act(name, settings, env):
    policy = built(small(name, **settings), env, {"normalize_obs": True}).policy
    rng = np.random.default_rng(0)
    obs = {"obs": rng.normal(3, 2, (200, 3)).astype(np.float32)}
    policy.preprocessor.update({"obs": torch.from_numpy(obs["obs"])})
    if policy.spec.masked:
        obs["<action mask>"] = np.ones((200, sum(policy.actions.sizes)), bool)
        obs["<action mask>"][::2, 0] = False
    player = Player(policy)
    assert player._shortcut is not None
    for make in (lambda: None, lambda: np.random.default_rng(1)):
        noise = make() and policy.actor.noise(200, make())
        noise = None if noise is None else torch.from_numpy(noise)
        expected = policy.act({k: torch.from_numpy(x) for k, x in obs.items()}, None, noise)[0]
        found = player.act(obs, np.zeros(200, bool), make())
        np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


@pytest.mark.parametrize("base", [SAC, PPO])
@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False), nn.LayerNorm(4)], ids=type
)
def test_a_subclasss_own_actor_trains_and_loads_without_the_subclass(base, layer):
    class Own(base):
        def build(self, spec):
            super().build(spec)
            last = nn.Linear(4, self.policy.actor.network[-1].out_features)
            self.policy.actor.network = nn.Sequential(nn.Linear(3, 4), layer, nn.ReLU(), last)

    model = Own(**SMALL[base.__name__])
    policy = load_policy(train(model, "Pendulum-v1", 32).run_dir / "last.ckpt")
    assert_acts_alike(policy, model)
    if base is SAC and isinstance(layer, nn.BatchNorm1d):
        assert export(policy, "policy.pt2") < 1e-5


class WideSAC(SAC):
    def build(self, spec):
        super().build(spec)
        self.policy.actor.network = Wide(3, 2)


def test_an_actor_that_only_its_subclass_can_build_loads_with_the_users_word():
    model = WideSAC(**SMALL["SAC"])
    path = train(model, "Pendulum-v1", 22).run_dir / "last.ckpt"
    with pytest.raises(InputError, match="WideSAC"):
        load_policy(path)
    assert_acts_alike(load_policy(path, trust_checkpoint=True), model)
    assert_acts_alike(load_policy(path, actor_network=Wide), model)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_with_its_own_encoder_each_network_trains_only_that(name):
    model = built(small(name, encoder=Tiny, share_encoder=False), "Pendulum-v1")
    obs = torch.rand(4, 3)
    batch = Transitions(obs, torch.zeros(4, 1), torch.ones(4), torch.ones(4), obs)
    weights = [next(one.parameters()) for one in (model.policy.encoder, model.critic_encoder)]
    for loss, reached in ((model.actor_loss, [True, False]), (model.critic_loss, [False, True])):
        gradients = torch.autograd.grad(loss(batch), weights, allow_unused=True)
        assert [gradient is not None for gradient in gradients] == reached
    for optimizer, weight in zip(model.configure_optimizers(), weights, strict=False):
        assert any(weight is one for one in optimizer.param_groups[0]["params"])


@pytest.mark.parametrize("name", ACTOR_CRITICS)
def test_actor_and_critic_can_see_different_keys(name):
    model, env = small(name), functools.partial(Noise, TWO_PARTS)
    data = {"critic_only": ["secret"], "actor_only": ["own"], "normalize_obs": True}
    policy = load_policy(train(model, env, 32, data).run_dir / "last.ckpt")
    obs = {"seen": [0.1, 0.2], "own": 0, "secret": [0, 0, 0]}
    acted = policy.predict({"seen": obs["seen"], "own": 0})[0]
    assert policy.predict({**obs, "secret": [1, 1, 1]})[0] == acted
    assert policy.predict({**obs, "own": 1})[0] != acted
    value = (lambda o: model.q_values(o, acted)[0]) if hasattr(model, "q_values") else model.value
    assert value(obs) == value({**obs, "own": 1}) != value({**obs, "secret": [1, 1, 1]})
    if name == "PPO":
        export(policy, "policy.pt2")
        assert len(torch.export.load("policy.pt2").graph_signature.user_inputs) == 2


@pytest.mark.parametrize("name", ["SAC", "TD3", "PPO", "RecurrentPPO"])
def test_no_gradient_carries_a_critic_only_value_into_the_actors_encoder(name):
    class Hidden(Noise):
        def observe(self):
            return {**super().observe(), "secret": np.full(3, self.secret, np.float32)}

    def trained(secret):
        """The critic's loss is the only one, so whatever reaches the actor came through it."""
        Hidden.secret = secret
        model = small(name, encoder=Weighing)
        model.actor_loss = lambda batch, *_: 0 * next(model.policy.encoder.parameters()).sum()
        model.fixed_alpha = 0.1
        train(model, functools.partial(Hidden, TWO_PARTS), 32, {**RAW, "critic_only": ["secret"]})
        return [next(one.parameters()) for one in (model.policy.encoder, model.critic_encoder)]

    class Weighing(nn.Module):
        def __init__(self, observation_space):
            super().__init__()
            self.layer = nn.Linear(spaces.flatdim(observation_space), 4)

        def forward(self, obs):
            return self.layer(torch.cat(list(obs.values()), 1))

    (actor, critic), (other_actor, other_critic) = trained(0.1), trained(0.9)
    assert torch.equal(actor, other_actor) and not torch.equal(critic, other_critic)


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({}, {"critic_only": ["secrt"]}, "data.critic_only.secrt: .* Did you mean secret"),
        ({}, {"actor_only": list(TWO_PARTS)}, "hides every key"),
        ({"share_encoder": True}, {"critic_only": ["secret"]}, "each needs its own encoder"),
        ({"shared_lstm": True}, {"critic_only": ["secret"]}, "one memory needs one encoder"),
    ],
)
def test_inputs_that_cannot_be_split_are_refused(settings, data, message):
    with pytest.raises(InputError, match=message):
        built(small("RecurrentPPO", **settings), functools.partial(Noise, TWO_PARTS), data)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (spaces.Box(-1, 1, (3, 16, 16)), (3, 16, 16)),
        (spaces.Box(0, 1, (10, 10, 4), bool), (4, 10, 10)),
    ],
    ids=["float", "bool"],
)
def test_convolutions_take_an_image_that_is_not_bytes(name, space, shape):
    model = small(name, convolutions=[[2, 3, 2]])
    folder = train(model, functools.partial(Noise, space, spaces.Discrete(2)), 32, RAW).run_dir
    policy, image = load_policy(folder), space.sample()
    prepared = policy.preprocessor({"obs": torch.as_tensor(image)[None]})
    assert prepared.shape[1:] == shape and prepared.sum() == pytest.approx(image.sum(), abs=1e-3)
    assert policy.encoder.convolutions[0].in_channels == shape[0]
    assert policy.predict(image)[0] in (0, 1)
