"""Environments that take and return tensors."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorWrapper
from lightning.pytorch import Callback

from lightning_rl import SAC, InputError, Quadrotor, RunError, evaluate, export, load_policy
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.parts import SignalAt
from tests.runs import ALL, GREEDY, SMALL, assert_same_run, built, cli, scalars, small, table, train
from tests.tensor_toys import Choices, IsaacLike, Ticks

TWO = {"num_envs": 2}
FLYING = {"num_envs": 4, "env_kwargs": {"max_steps": 7}, "normalize_obs": True}


def stored(env, steps=12, **data):
    model = small("SAC")
    train(model, env, steps, {**TWO, **data}, run_dir="run")
    return model, model.replay[:]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"final": "final_observation"},
        {"mode": AutoresetMode.DISABLED},
        {"mode": AutoresetMode.NEXT_STEP},
    ],
    ids=str,
)
def test_each_convention_gives_the_true_transitions_and_episodes(options, capsys):
    _, found = stored(Ticks, 24, env_kwargs=options, log_info=["age"])
    assert (found.next_obs == found.obs + 1).all() and not found.terminated.any()
    assert set(found.next_obs[found.truncated, 0]) == {2, 3} and found.obs.max() == 2
    assert {line.partition(",")[2] for line in table("run/episodes.csv")[1:]} == {
        "2.0,2,0.0",
        "3.0,3,1.0",
    }
    logged = scalars("run")
    assert logged["info/age"][0][1] == pytest.approx(found.next_obs.mean())
    episodes = found.next_obs[found.truncated, 0]
    assert logged["rollout/success_rate"][0][1] == pytest.approx((episodes > 2).mean())
    assert "no final observation" not in capsys.readouterr().err


def test_a_lost_final_observation_is_replaced_by_the_one_before_with_one_notice(capsys):
    model, found = stored(IsaacLike, log_info=["Metrics/speed"])
    before, after = found.obs["policy"][:, 0], found.next_obs["policy"][:, 0]
    assert (after == before + ~found.truncated).all() and found.truncated.sum() == 5
    assert capsys.readouterr().err.count("no final observation") == 1
    assert model.policy.inputs == ["policy"] and list(model.policy.spec.critic_space) == ["critic"]
    assert scalars("run")["info/Metrics/speed"][0][1] == 7


def test_a_simulator_that_can_be_reset_by_ids_gives_true_final_observations():
    _, found = stored(IsaacLike(2, auto_reset=False))
    assert (found.next_obs["critic"] == found.obs["critic"] - 1).all()


class InNumpy(VectorWrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0].numpy(), {}

    def step(self, actions):
        *values, info = self.env.step(torch.from_numpy(actions))
        return *(x.numpy() for x in values), {key: x.numpy() for key, x in info.items()}


@pytest.mark.parametrize("name", ["PPO", "RecurrentPPO", "A2C", "SAC", "TD3"])
def test_a_run_equals_that_on_the_same_environment_in_numpy(name):
    models = [small(name, learning_rate=1e-3) for _ in range(2)]
    data = {**FLYING, "normalize_reward": True, "frame_stack": 2}
    for model, wrappers in zip(models, ([], [InNumpy]), strict=True):
        train(model, Quadrotor, 128, {**data, "wrappers": wrappers})
    assert [model.updater.defers_reads for model in models] == [True, False]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_every_algorithm_trains_and_is_evaluated_on_the_one_simulator(name):
    before, env = Ticks.made, Choices if name in (*GREEDY, "PPO", "A2C", "RecurrentPPO") else Ticks
    data = {**TWO, "eval_episodes": 3, "frame_stack": 2, "eval_deterministic": False}
    model = small(name, **({"random_action_rates": [0.5, 0.5]} if name == "A2C" else {}))
    train(model, env, 64, data, val_check_interval=32)
    assert model.scores.rewards == [2, 3, 2] and model.scores.successes == [0, 1, 0]
    assert Ticks.made == before + 1


def test_episodes_that_an_evaluation_interrupts_are_stored_as_truncated(capsys):
    model = small("SAC")
    train(model, Ticks, 16, {**TWO, "eval_episodes": 1}, val_check_interval=8)
    found = model.replay[:]
    assert (found.next_obs == found.obs + 1).all()
    assert found.obs[:, 0].tolist() == [0, 0, 1, 1, 0, 2, 1, 0] * 2
    assert np.flatnonzero(found.truncated).tolist() == [2, 5, 6, 7, 10, 13, 14]
    assert "episodes start anew after each evaluation" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["SAC", "DDPG", "RecurrentPPO"])
def test_a_resume_is_exact_and_evaluation_does_not_change_training(name):
    def run(folder, episodes=2, **options):
        model = small(name, **({"action_noise": {"kind": "ou"}} if name == "DDPG" else {}))
        data = {
            **FLYING,
            "normalize_reward": True,
            "eval_episodes": episodes,
            "log_info": "distance",
        }
        train(model, Quadrotor, 256, data, run_dir=folder, val_check_interval=128, **options)
        return model.state_dict()

    torch.testing.assert_close(run("whole"), run("blind", 0), rtol=0, atol=0)
    for step in (50, 150):
        with pytest.raises(SystemExit):
            run("parts", callbacks=[SignalAt(step)])
    run("parts")
    assert_same_run("whole", "parts")


def put(index, value):
    return lambda result: result.__setitem__(index, value)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            put(0, torch.zeros(2, 3)),
            r"shape \(2, 3\) in the observation 'obs' at step 10: .*\(2, 1\)",
        ),
        (put(1, torch.zeros(3)), r"shape \(3,\) in the reward"),
        (put(3, torch.zeros(2, device="meta")), "on meta in the truncated flag .* was on cpu"),
        (put(0, torch.tensor([[0], [np.nan]])), "Environment 1 .* infinity in the obs.* step 10"),
        (put(1, torch.tensor([np.inf, 0])), "Environment 0 .* infinity in the reward at step 10"),
    ],
)
@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_a_bad_tensor_is_named_and_never_reaches_a_checkpoint(name, spoil, message):
    model = small(name, **({"n_steps": 4} if name == "PPO" else {"learning_starts": 2}))
    with pytest.raises(RunError, match=message):
        env = functools.partial(Ticks, spoil=spoil)
        train(model, env, 64, TWO, run_dir="run", checkpoint_interval=8)
    assert read_checkpoint(Path("run/last.ckpt"))["global_step"] == 8


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("eye", torch.zeros(2, 4, 4, 1), "torch.float32 in the observation 'eye' .* says uint8"),
        ("kind", torch.tensor([0, 9]), r"Environment 1 .* outside Discrete\(9\) .* at step 10"),
    ],
)
def test_a_value_that_does_not_fit_its_space_is_named(key, value, message):
    env = functools.partial(Choices, spoil=lambda result: result[0].update({key: value}))
    with pytest.raises(RunError, match=message):
        train(small("PPO"), env, 32, TWO)


def test_a_vector_that_returns_tensors_and_takes_arrays_still_trains():
    class Mixed(Ticks):
        def step(self, actions):
            obs, reward, *rest = super().step(torch.from_numpy(actions))
            return obs, reward.numpy(), *rest

    assert stored(Mixed)[1].reward.tolist() == [1] * 12


def test_callbacks_and_subclasses_read_a_rollout_as_ever():
    seen = []

    class Looking(Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            finals = batch.final_obs["obs"][batch.done].tolist()
            seen.append((batch.reward.tolist(), finals, batch.episodes))

    class Shaped(SAC):
        def shape_rewards(self, experience):
            return experience.reward + 1

    train(model := Shaped(**SMALL["SAC"]), Ticks, 4, TWO, callbacks=[Looking()])
    assert seen[1] == ([[1, 1]], [[2]], [(4, 2, 2, 0)])
    assert model.replay[:].reward.tolist() == [2] * 4


def test_a_functions_own_number_of_environments_stays_unless_one_is_asked_for():
    for data, count in (({}, 3), (TWO, 2)):
        train(model := small("A2C"), lambda num_envs=3: Ticks(num_envs), 1, data)
        assert model.collector.envs.count == count
    with pytest.raises(InputError, match="A VectorWrapper can be"):
        train(small("A2C"), Ticks, 1, {"wrappers": ["ClipAction"]})


def test_a_policy_from_the_example_task_validates_evaluates_and_exports():
    train(small("PPO"), "lightning_rl:Quadrotor", 64, FLYING, run_dir="run")
    assert cli("validate", "--ckpt_path", "run", "--data.eval_episodes", 6) == 0
    assert len(evaluate(load_policy("run"), Quadrotor, 5).rewards) == 5
    assert export("run", "policy.pt2") < 1e-5


def test_a_quadrotor_hovers_at_zero_and_falls_without_thrust():
    env = Quadrotor(2)
    env.reset(seed=0)
    env.state.zero_()
    obs, reward, *_ = env.step(torch.tensor([[0.0, 0], [-1, -1]]))
    assert obs[:, 5].tolist() == pytest.approx([0, -9.81 * 0.04]) and reward[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_the_presets_learn_the_example_task(name):
    assert cli("fit", "--config", f"{name}_quadrotor.yaml", "--run_dir", "run") == 0
    assert cli("validate", "--ckpt_path", "run", "--output", "s.json") == 0
    assert json.loads(Path("s.json").read_text())["success_rate"] > 0.9


@pytest.mark.slow
def test_gymnasiums_jax_cartpole_trains_through_jax_to_torch():
    model = small("PPO", net_arch=[64], n_steps=32, batch_size=256, n_epochs=10, learning_rate=3e-3)
    data = {"env_kwargs": {"id": "phys2d/CartPole-v1"}, "num_envs": 32, "eval_episodes": 32}
    data["wrappers"] = ["gymnasium.wrappers.vector.JaxToTorch"]
    train(model, "gymnasium:make_vec", 20_000, data, val_check_interval=20_000)
    assert model.updater.defers_reads and model.scores.mean_reward > 100  # at random it is about 20


class Spoiled(Choices):
    """After one step, the first environment gives `mask`."""

    def __init__(self, num_envs, mask, mode=AutoresetMode.SAME_STEP):
        super().__init__(num_envs, mode=mode)
        self.mask = mask

    def step(self, actions):
        return Ticks.step(self, actions)

    def info(self):
        mask = super().info()["action_mask"].float()
        if self.count == 1:
            mask[0] = torch.tensor(self.mask)
        return {"action_mask": mask}


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("mask", [[0.0, 0, 0], [0, -torch.inf, 0], [1, torch.nan, 0]])
def test_a_mask_that_is_empty_or_meant_for_logits_is_reported(mask, mode):
    with pytest.raises(RunError, match=r"Environment 0 .* allows no action"):
        train(small("PPO"), lambda: Spoiled(2, mask, mode), 32)


def test_evaluation_refuses_an_observation_that_is_not_finite():
    policy = built(small("PPO"), Ticks, TWO).policy
    spoil = put(0, torch.full((8, 1), torch.nan))
    with pytest.raises(RunError, match="nan in the observation"):
        evaluate(policy, lambda: Ticks(8, spoil=spoil), 8)


def test_a_vector_that_shows_no_autoreset_mode_is_refused():
    def undeclared():
        env = Ticks(2, final=None)
        env.metadata = {}
        return env

    with pytest.raises(InputError, match="does not say when it resets"):
        train(small("A2C"), undeclared, 20)


def test_an_error_in_the_first_step_is_not_hidden_by_the_try_with_numpy_actions():
    class Misspelt(Ticks):
        def step(self, actions):
            return actions.clamp(-1, 1) * self.strenght

    with pytest.raises(AttributeError, match="strenght"):
        train(small("A2C"), Misspelt, 20, TWO)
