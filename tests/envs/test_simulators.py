"""Each simulator's own conventions, on stand-ins that follow its source."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import InputError, evaluate, load_policy
from tests.goal_toys import Points
from tests.runs import scalars, small, table, train
from tests.tensor_toys import IsaacLike, Ticks
from tests.toys import Counter, Toy

TWO = {"num_envs": 2}


class SkillVector(Ticks):
    """Terminates at success, as ManiSkillVectorEnv does."""

    def step(self, actions):
        obs, reward, _, over, info = super().step(actions)
        return obs, reward, over, over & False, info


class Skill(Toy):
    def is_over(self):
        return self.t == 2


SkillVector.__module__ = Skill.__module__ = "mani_skill.stand_in"


@pytest.mark.parametrize("env", [lambda: SkillVector(2, "final_observation"), Skill])
def test_maniskill_bootstraps_at_every_end(env):
    train(model := small("SAC"), env, 12)
    found = model.replay[:]
    assert found.truncated.sum() >= 5 and not found.terminated.any()
    assert (found.next_obs == found.obs + 1).all()


class Long(Ticks):
    def step(self, actions):
        self.age += 1
        info, over = {"final_obs": self.age.clone()}, self.age[:, 0] >= 25
        self.age[over] = 0
        return self.age, torch.ones(self.num_envs), over & False, over, info


def test_an_evaluation_that_would_cut_the_first_episodes_waits_for_their_end():
    data = {**TWO, "eval_episodes": 1}
    train(small("A2C"), Long, 160, data, val_check_interval=20, run_dir="run")
    assert table("run/episodes.csv")[1:] == ["50,25.0,25"] * 2 + ["110,25.0,25"] * 2
    assert [step for step, _ in scalars("run")["eval/mean_reward"]] == [60, 120, 160]


@pytest.mark.parametrize("auto_reset", [True, False])
@pytest.mark.parametrize("finite", [True, False])
def test_a_finite_horizon_terminates(finite, auto_reset):
    env = IsaacLike(2, auto_reset)
    env.cfg.is_finite_horizon = finite
    train(model := small("SAC"), env, 12)
    found = model.replay[:]
    assert (found.terminated.sum(), found.truncated.sum()) == ((5, 0) if finite else (0, 5))


class Taught(IsaacLike):
    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.single_observation_space.spaces["teacher"] = self.single_action_space

    def reset(self, **options):
        obs, info = super().reset(**options)
        return {**obs, "teacher": obs["policy"]}, info

    def step(self, action):
        obs, *rest = super().step(action)
        return {**obs, "teacher": obs["policy"]}, *rest


def test_a_third_group_is_refused_until_the_user_says_who_sees_it():
    with pytest.raises(InputError, match=r"critic_only: \['teacher'\]. To show.*critic_only: \[\]"):
        train(small("A2C"), Taught, 10, TWO)
    for hidden, inputs in ((["teacher"], ["policy"]), ([], ["policy", "teacher"])):
        folder = train(small("A2C"), Taught, 10, {**TWO, "critic_only": hidden}).run_dir
        assert load_policy(folder).inputs == inputs


class MjlabLike(IsaacLike):
    """Returns one `extras` throughout, and logs an episode's figures when it is reset."""

    def __init__(self, num_envs):
        super().__init__(num_envs, auto_reset=False)
        self.extras, self.common_step_counter, self.highest = {}, 0, 0

    def reset(self, **options):
        self.extras["log"] = {"Episode/height": torch.tensor(7)}
        return super().reset(**options)[0], self.extras

    def step(self, action):
        self.extras["log"] = {"Metrics/speed": torch.tensor(3)}
        self.common_step_counter += 1
        self.highest = max(self.highest, self.common_step_counter)
        return *super().step(action)[:4], self.extras


def test_figures_from_a_reset_are_logged_beside_those_of_the_step():
    data = {**TWO, "log_info": ["Episode/height", "Metrics/speed"]}
    found = scalars(train(small("A2C"), MjlabLike, 20, data).run_dir)
    assert (found["info/Episode/height"], found["info/Metrics/speed"]) == ([(20, 7)], [(20, 3)])


def test_the_count_behind_a_simulators_curricula_follows_training_alone():
    for steps in (20, 40):
        env = MjlabLike(2)
        train(small("A2C"), env, steps, {"eval_episodes": 2}, val_check_interval=10, run_dir="run")
        assert env.common_step_counter == env.highest == steps // 2


def test_a_borrowed_simulator_keeps_evaluations_own_value_of_what_a_callback_sets():
    def harder(trainer, model):
        data = trainer.datamodule
        if trainer.global_step == 20:
            data.set_attr("speed", 3.0)
            assert (data.get_attr("speed"), data.get_attr("speed", evaluation=True)) == ([3], [1])
        if trainer.global_step == 40:
            data.set_attr("speed", 2.0, evaluation=True)

    data = {**TWO, "eval_episodes": 2, "log_info": ["speed"]}
    options = {"callbacks": [LambdaCallback(on_train_epoch_end=harder)], "val_check_interval": 20}
    for steps in (40, 60):
        train(small("A2C"), Points, steps, data, run_dir="run", **options)
    assert scalars("run")["eval/speed"] == [(20, 1), (40, 1), (60, 2)]
    assert scalars("run")["info/speed"] == [(20, 1), (40, 3), (60, 3)]


class Undeclared(VectorEnv):
    """Resets within the step, and says so only by giving `final_obs`."""

    def __init__(self, gives=True):
        self.inner, self.gives = SyncVectorEnv([Counter], autoreset_mode="SameStep"), gives
        self.num_envs, self.reset, self.metadata = 1, self.inner.reset, {}
        self.single_observation_space = Counter.observation_space
        self.single_action_space = Counter.action_space

    def step(self, actions):
        *result, info = self.inner.step(actions)
        return *result, info if self.gives else {}


def test_a_vector_that_declares_no_mode_is_known_by_its_final_observations():
    train(small("A2C"), Undeclared(), 10, run_dir="run")
    assert table("run/episodes.csv")[1:] == ["3,3.0,3", "6,3.0,3", "9,3.0,3"]
    with pytest.raises(InputError, match="does not say when it resets"):
        train(small("A2C"), Undeclared(gives=False), 10)


class Winning(Toy):
    def __init__(self, key="is_success", value=True):
        self.key, self.value = key, value

    def info(self):
        return {self.key: self.value if self.t == 3 else False}


def listed(member):
    vector = SyncVectorEnv([member] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    return gym.wrappers.vector.DictInfoToList(vector)


@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("form", [lambda env: env, lambda env: SyncVectorEnv([env] * 2), listed])
def test_success_is_found_under_either_name_in_any_form_of_info(form, key):
    env = form(functools.partial(Winning, key))
    assert evaluate(lambda obs: np.zeros(1), env, 2).successes == [1, 1]


def test_a_success_that_is_text_means_something_else():
    assert not evaluate(lambda obs: [0.0], Winning("success", "well done"), 1).successes
