"""Updates equal those of Stable-Baselines3, from the same weights, data and noise."""

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.common.vec_env import DummyVecEnv

import lightning_rl
from lightning_rl import Transitions
from lightning_rl.networks.ensemble import BatchedLinear
from tests.runs import RAW, train
from tests.toys import Noise

OBS = gym.spaces.Box(-2, 2, (5,))
BOX, DISCRETE = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(4)
WIDTHS, BATCH, RATE = [16, 12], 32, 0.01
# Adam hides the scale of a gradient, and plain descent shows it.
OPTIMIZERS = pytest.mark.parametrize("optimizer", ["Adam", "SGD"])


def linears(*modules):
    return [m for module in modules for m in module.modules() if isinstance(m, torch.nn.Linear)]


def mlp_pairs(ours, *theirs):
    pairs = zip(linears(ours), linears(*theirs), strict=True)
    return [pair for a, b in pairs for pair in ((a.weight, b.weight), (a.bias, b.bias))]


def critic_pairs(ours, theirs):
    layers = [layer for layer in ours.network if isinstance(layer, BatchedLinear)]
    return [
        pair
        for member, network in enumerate(theirs.q_networks)
        for a, b in zip(layers, linears(network), strict=True)
        for pair in ((a.weight[member].T, b.weight), (a.bias[member, 0], b.bias))
    ]


class Twins:
    """Starts both libraries from the peer's weights, and compares how far they moved."""

    def __init__(self, pairs):
        self.pairs = [(ours.detach(), theirs.detach()) for ours, theirs in pairs]
        self.start = [theirs.clone() for _, theirs in self.pairs]
        for ours, theirs in self.pairs:
            ours.copy_(theirs)

    def assert_moved_alike(self):
        for (ours, theirs), start in zip(self.pairs, self.start, strict=True):
            distance = (theirs - start).abs().max()
            assert distance > 1e-6
            torch.testing.assert_close(ours, theirs, rtol=0, atol=float(2e-3 * distance + 1e-7))


def off_policy_pair(name, actions, optimizer, layout=None, **shared):
    def env():
        return Noise(OBS, actions)

    shared = {"learning_rate": RATE, "gamma": 0.9, "tau": 0.3, "buffer_size": 10, **shared}
    layout = {"net_arch": WIDTHS, **(layout or {})}
    is_default = name == "CrossQ" and optimizer == "Adam"  # the peer then sets the paper's betas
    chosen = {} if is_default else {"optimizer": optimizer}
    ours = getattr(lightning_rl, name)(**chosen, **layout, **shared)
    train(ours, env, 4)
    layout["optimizer_class"] = getattr(torch.optim, optimizer)
    if name == "CrossQ":
        del shared["tau"]
    theirs = getattr(sb3 if hasattr(sb3, name) else sb3_contrib, name)(
        "MlpPolicy", env(), policy_kwargs=layout, seed=1, **shared
    )
    theirs.set_logger(Logger(None, []))
    obs, next_obs, reward = torch.randn(BATCH, 5), torch.randn(BATCH, 5), 2 * torch.randn(BATCH)
    done = (torch.rand(BATCH) < 0.3).float()
    action = torch.rand(BATCH, 3) * 2 - 1 if actions is BOX else torch.randint(4, (BATCH, 1))
    samples = ReplayBufferSamples(obs, action, next_obs, done[:, None], reward[:, None])
    theirs.replay_buffer.sample = lambda *_, **__: samples
    return ours, theirs, Transitions(obs, action, reward, 0.9 * (1 - done), next_obs)


def soft_pairs(ours, theirs, optimizer):
    *hidden, head = linears(ours.policy.actor)
    pairs = mlp_pairs(torch.nn.Sequential(*hidden), theirs.actor.latent_pi)
    for rows, part in ((slice(3), theirs.actor.mu), (slice(3, 6), theirs.actor.log_std)):
        pairs += [(head.weight[rows], part.weight), (head.bias[rows], part.bias)]
    pairs += critic_pairs(ours.critics, theirs.critic)
    if theirs.log_ent_coef is not None:
        pairs.append((ours.log_alpha.view(1), theirs.log_ent_coef))
        theirs.ent_coef_optimizer = getattr(torch.optim, optimizer)([theirs.log_ent_coef], RATE)
    return pairs


@pytest.mark.parametrize(("name", "ent_coef"), [("SAC", "auto"), ("SAC", 0.2), ("TQC", "auto")])
@OPTIMIZERS
def test_sac_and_tqc(name, optimizer, ent_coef, monkeypatch):
    ours, theirs, batch = off_policy_pair(name, BOX, optimizer, ent_coef=ent_coef)
    targets = critic_pairs(ours.target_critics.copy, theirs.critic_target)
    twins = Twins(soft_pairs(ours, theirs, optimizer) + targets)
    for seed in range(3):
        torch.manual_seed(seed)
        theirs.train(1, BATCH)
        torch.manual_seed(seed)
        noises = [torch.randn(BATCH, 3), torch.randn(BATCH, 3)]  # the peer draws the actor's first
        monkeypatch.setattr(torch, "randn_like", lambda _, noises=noises: noises.pop())
        ours.update(batch)
        twins.assert_moved_alike()


@OPTIMIZERS
def test_crossq(optimizer):
    ours, theirs, batch = off_policy_pair("CrossQ", BOX, optimizer, ent_coef=0.2, policy_delay=2)
    pairs = soft_pairs(ours, theirs, optimizer)
    networks = [(ours.policy.actor, theirs.actor, ...)]
    networks += [(ours.critics, one, i) for i, one in enumerate(theirs.critic.q_networks)]
    for mine, peer, member in networks:
        layers = (
            [m for m in one.modules() if "Renorm" in type(m).__name__ and not len(m._modules)]
            for one in (mine, peer)
        )
        for a, b in zip(*layers, strict=True):
            own = (a.weight, a.bias, a.running_mean, a.running_var)
            pairs += zip(
                (x[member][0] for x in own), (b.scale, b.bias, b.ra_mean, b.ra_var), strict=True
            )
    twins = Twins(pairs)
    theirs.actor.action_dist.epsilon = 0  # its guard in the tanh's slope, where ours is exact
    if optimizer == "Adam":  # it would blow up rounding errors where the true gradient is zero
        for one in (
            ours.actor_optimizer,
            ours.critic_optimizer,
            theirs.actor.optimizer,
            theirs.critic.optimizer,
        ):
            one.param_groups[0]["eps"] = 1e-3
    for count in range(1, 5):
        torch.manual_seed(count)
        theirs.train(1, BATCH)
        torch.manual_seed(count)
        ours.update(batch._replace(actor_turn=count % 2 == 0))
    twins.assert_moved_alike()


@pytest.mark.parametrize("name", ["TD3", "DDPG"])
@OPTIMIZERS
def test_td3_and_ddpg(name, optimizer):
    ours, theirs, batch = off_policy_pair(name, BOX, optimizer)
    twins = Twins(
        mlp_pairs(ours.policy.actor, theirs.actor)
        + mlp_pairs(ours.target_actor, theirs.actor_target)
        + critic_pairs(ours.critics, theirs.critic)
        + critic_pairs(ours.target_critics.copy, theirs.critic_target)
    )
    for count in range(1, 5):
        torch.manual_seed(count)
        theirs.train(1, BATCH)
        torch.manual_seed(count)
        ours.update(batch._replace(actor_turn=count % ours.policy_delay == 0))
    twins.assert_moved_alike()


@pytest.mark.parametrize(("name", "clip"), [("DQN", 0.1), ("QRDQN", None)])
@OPTIMIZERS
def test_dqn_and_qrdqn(name, clip, optimizer):
    layout = {"n_quantiles": 7} if name == "QRDQN" else {}
    ours, theirs, batch = off_policy_pair(name, DISCRETE, optimizer, layout, max_grad_norm=clip)
    trained, target = theirs.policy.children()
    twins = Twins(mlp_pairs(ours.policy.actor, trained) + mlp_pairs(ours.target_values, target))
    for _ in range(3):
        theirs.train(1, BATCH)
        polyak_update(trained.parameters(), target.parameters(), 0.3)
        ours.update(batch)
        ours.target_values.follow(ours.policy.actor, 0.3)
        twins.assert_moved_alike()


@pytest.mark.parametrize("actions", [BOX, DISCRETE, gym.spaces.MultiDiscrete([2, 3])], ids=str)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("A2C", {}),
        ("A2C", {"gae_lambda": 0.8, "normalize_advantage": True}),
        ("PPO", {"batch_size": 40, "n_epochs": 4}),
        ("PPO", {"batch_size": 40, "n_epochs": 4, "clip_range": 0.05, "clip_range_vf": 0.05}),
    ],
)
def test_on_policy(name, settings, actions):
    def env():
        return Noise(OBS, actions)

    shared = {"n_steps": 20, "learning_rate": RATE, "gamma": 0.9, "ent_coef": 0.01, **settings}
    ours = getattr(lightning_rl, name)(net_arch=WIDTHS, **shared)
    train(ours, env, 40, {**RAW, "num_envs": 2})
    ours.optimizer.state.clear()
    theirs = getattr(sb3, name)(
        "MlpPolicy", DummyVecEnv([env, env]), policy_kwargs={"net_arch": WIDTHS}, seed=1, **shared
    )
    theirs.set_logger(Logger(None, []))
    peer = theirs.policy
    pairs = mlp_pairs(ours.policy.actor, peer.mlp_extractor.policy_net, peer.action_net)
    pairs += mlp_pairs(ours.critic, peer.mlp_extractor.value_net, peer.value_net)
    twins = Twins(pairs + ([(ours.policy.actor.log_std, peer.log_std)] if actions is BOX else []))

    rollout = ours.collector.collect(20)
    assert rollout.terminated.any() and (rollout.done & ~rollout.terminated).any()
    obs, buffer = torch.tensor(rollout.obs["obs"]), theirs.rollout_buffer
    with torch.no_grad():
        for t in range(20):
            action = rollout.action[t, :, 0] if actions is DISCRETE else rollout.action[t]
            value, log_prob, _ = peer.evaluate_actions(obs[t], torch.tensor(action))
            reward = rollout.reward[t].copy()
            for index in np.flatnonzero(rollout.done[t] & ~rollout.terminated[t]):
                final = torch.tensor(rollout.final_obs["obs"][t, index])
                reward[index] += 0.9 * peer.predict_values(final[None]).item()
            buffer.add(obs[t].numpy(), action, reward, rollout.start[t], value, log_prob)
        buffer.compute_returns_and_advantage(peer.predict_values(obs[-1]), rollout.start[-1])
    theirs.train()
    ours.learn(rollout)
    twins.assert_moved_alike()
