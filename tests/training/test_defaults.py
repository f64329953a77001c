"""A default does what its name says."""

import re

import numpy as np
import pytest

from lightning_rl import InputError, load_policy
from tests.runs import QUICK_SAC, RAW, cli, fingerprint, small, train
from tests.toys import Constant

TO_ZERO = {"start": 1e-3, "end": 0}


def test_a_run_whose_rate_has_run_out_is_extended_only_with_the_flag_that_it_names(capsys):
    assert cli("fit", *QUICK_SAC, "--model.learning_rate", TO_ZERO, "--run_dir=run") == 0
    before, longer = fingerprint("run"), ("fit", "--ckpt_path=run", "--trainer.max_steps=90")
    assert cli(*longer) == 2 and fingerprint("run") == before
    flag = re.search(r"such as (.*)", capsys.readouterr().err)[1]
    assert cli(*longer, *flag.split()) == 0


@pytest.mark.parametrize("setting", ["critic_learning_rate", "clip_range"])
def test_so_it_is_with_any_schedule_that_stops_a_network(setting):
    train(small("PPO", **{setting: TO_ZERO}), Constant, 16, run_dir="run")
    with pytest.raises(InputError, match=f"model.{setting}: falls to 0 at step 16"):
        train(small("PPO"), Constant, 32, ckpt_path="run")


@pytest.mark.parametrize(("settings", "held"), [({}, 16), ({"train_freq": 4}, 4)])
def test_state_dependent_noise_is_held_for_several_steps(settings, held):
    model = small("SAC", use_sde=True, learning_starts=0, gradient_steps=0, **settings)
    train(model, "Pendulum-v1", 32, {**RAW, "wrappers": [blind]})
    actions = model.replay[:].action.reshape(-1, held)
    assert (actions == actions[:, :1]).all() and len(np.unique(actions)) == 32 // held


def blind(env):
    from gymnasium.wrappers import TransformObservation

    return TransformObservation(env, np.ones_like, None)


@pytest.mark.parametrize("name", ["CrossQ", "FlashSAC"])
def test_the_actor_stands_still_while_the_critic_warms_up(name):
    train(first := small(name), "Pendulum-v1", 30, run_dir="source")
    obs = np.random.default_rng(0).normal(size=(9, 3))
    for steps, is_same in ((39, True), (50, False)):
        train(model := small(name, critic_warmup=40), "Pendulum-v1", steps, init_from="source")
        assert (
            np.array_equal(model.policy.predict(obs)[0], load_policy("source").predict(obs)[0])
            == is_same
        )
        assert not np.allclose(model.q_values(obs), first.q_values(obs))
