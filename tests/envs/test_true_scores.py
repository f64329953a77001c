"""A score is the environment's own, and a loaded policy acts as it did in training."""

import functools
import threading
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd

from lightning_rl import EnvDataModule, InputError, Trainer, evaluate, load_policy
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.runs import TOYS, built, cli, scalars, small, train
from tests.toys import Configured, Counter, Masked, Toy


class OwnScaler(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = RunningMeanStd(shape=(1,))


def like_cleanrl(normalized=True):
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(Counter()))
    if normalized:
        env = wrappers.NormalizeObservation(env)
        env = wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), None)
        env = wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))
    return env


@pytest.mark.parametrize(
    ("env", "data", "setting"),
    [
        (Counter, {"wrappers": ["NormalizeReward"]}, "reward"),
        (lambda: wrappers.NormalizeObservation(Counter()), {}, "obs"),
        (lambda: OwnScaler(Counter()), {}, "obs"),
        (Counter, {"eval_env": like_cleanrl, "eval_episodes": 1}, "obs"),
        (lambda: gym.vector.SyncVectorEnv([like_cleanrl]), {}, "reward"),
        (lambda: wrappers.vector.NormalizeReward(gym.make_vec("Pendulum-v1", 2)), {}, "reward"),
    ],
)
def test_a_wrapper_that_learns_statistics_is_refused_wherever_it_is(env, data, setting, tmp_path):
    with pytest.raises(InputError, match=f"data.normalize_{setting}: true"):
        train(small("A2C"), env, 10, data)
    assert not list(tmp_path.iterdir())


def test_the_advice_for_such_wrappers_gives_true_scores_and_a_policy_that_loads_right():
    with pytest.raises(InputError, match=r"clips its result.*reward: true and .*_obs: true"):
        train(small("A2C"), like_cleanrl, 10)
    data = {"normalize_obs": True, "normalize_reward": True, "eval_episodes": 2}
    model, plain = small("A2C"), functools.partial(like_cleanrl, False)
    folder = train(model, plain, 30, data, val_check_interval=10).run_dir
    assert scalars(folder)["eval/mean_reward"] == [(10, 3), (20, 3), (30, 3)]
    assert load_policy(folder).predict([2.0])[0] == model.policy.predict([2.0])[0]


def test_statistics_that_stand_still_are_an_ordinary_wrapper():
    def frozen():
        env = wrappers.NormalizeObservation(Counter())
        env.update_running_mean = False
        return env

    assert evaluate(lambda obs: [0.0], frozen, 1).rewards == [3]


class Hills(Toy):
    def __init__(self, cfg, lock=None):
        self.cfg = cfg

    def pay(self, action):
        terrain = self.cfg["terrain"]
        return float(terrain["height"] if isinstance(terrain, dict) else terrain.height)


RISING = {"cfg.terrain.height": {"start": 0, "end": 10, "steps": 40}}


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_a_curriculum_reaches_neither_evaluation_nor_the_settings(kind):
    kwargs = {"cfg": {"terrain": kind(height=100)}, "lock": threading.Lock()}
    data = {"env_kwargs": kwargs, "curriculum": RISING, "eval_episodes": 1}
    for steps in (10, 20):
        trainer = train(small("A2C"), Hills, steps, data, run_dir="run", val_check_interval=10)
    assert scalars("run")["eval/mean_reward"] == [(10, 300), (20, 300)]
    assert kwargs["cfg"]["terrain"] == kind(height=100) and trainer.run_logger.mean_reward < 30
    saved = read_checkpoint(trainer.run_dir / "last.ckpt")["lightning_rl"]["settings"]["data"]
    assert kind is not dict or saved["env_kwargs"]["cfg"] == {"terrain": {"height": 100}}


def test_a_curriculum_into_what_a_function_shares_among_its_environments_is_refused():
    cfg = {"terrain": {"height": 100}}
    with pytest.raises(InputError, match="training and evaluation share"):
        train(small("A2C"), lambda: Hills(cfg), 10, {"curriculum": RISING, "eval_episodes": 1})


@pytest.mark.parametrize("frame_stack", [1, 2])
def test_the_action_repeat_of_a_policy_is_applied_once_to_any_form_of_environment(frame_stack):
    data = {"action_repeat": 4, "frame_stack": frame_stack}
    model = built(small("A2C"), "Pendulum-v1", data)
    wrapped = EnvDataModule("Pendulum-v1", **data).make_env()
    for env in ("Pendulum-v1", gym.make("Pendulum-v1"), wrapped):
        assert evaluate(model.policy, env, 1).lengths == [50]
    unset = EnvDataModule("Pendulum-v1", frame_stack=frame_stack, eval_episodes=1)
    assert Trainer(enable_progress_bar=False).validate(model, unset)[0]["eval/mean_length"] == 50


def test_init_from_keeps_the_action_repeat_unless_another_is_given():
    train(small("A2C"), "Pendulum-v1", 5, {"action_repeat": 4}, run_dir="source")
    for data, repeat in (({}, 4), ({"action_repeat": 2}, 2)):
        train(model := small("A2C"), "Pendulum-v1", 5, data, init_from="source")
        assert model.policy.spec.preprocessing["action_repeat"] == repeat


def test_a_policy_is_not_scored_without_the_wrapper_or_the_mask_that_it_learned_with():
    rescaled = {"class_path": "RescaleObservation", "init_args": {"min_obs": 0, "max_obs": 1}}
    policy = built(small("A2C"), "Pendulum-v1", {"wrappers": [rescaled]}).policy
    assert evaluate(policy, "Pendulum-v1", 1, wrappers=[rescaled]).lengths == [200]
    with pytest.raises(InputError, match=r"under the wrappers \['RescaleObservation'"):
        evaluate(policy, "Pendulum-v1", 1)

    class Unmasked(Toy):
        observation_space, action_space = Masked().observation_space, Masked().action_space

        def observe(self):
            return np.zeros(3)

    with pytest.raises(InputError, match="trained with action masks"):
        evaluate(built(small("A2C"), Masked).policy, Unmasked, 1)


@pytest.mark.parametrize(
    ("game", "data", "chance"),
    [
        ("ALE/Pong-v5", {}, 0.25),
        ("PongNoFrameskip-v4", {}, 0),
        ("ALE/Pong-v5", {"atari": {"repeat_action_probability": 0}}, 0),
        ("ALE/Pong-v5", {"env_kwargs": {"repeat_action_probability": 0.5}}, 0.5),
    ],
)
def test_a_game_is_as_sticky_as_its_id_says(game, data, chance):
    module = EnvDataModule(game, **data)
    assert module.make_env().unwrapped.ale.getFloat("repeat_action_probability") == chance
    assert module.arguments()["atari"] == {"repeat_action_probability": chance}


def still(obs):
    return [0.0]


@pytest.mark.parametrize(("limit", "repeat"), [(500, 1), (120, 2), (30, 1)])
def test_a_time_limit_replaces_the_one_inside_a_function(limit, repeat):
    data = {"max_episode_steps": limit, "action_repeat": repeat}
    env = EnvDataModule(lambda: gym.make("Pendulum-v1"), **data).make_env()
    assert evaluate(still, env, 1).lengths == [limit]


def test_an_instance_is_not_changed_for_a_longer_time_limit():
    with pytest.raises(InputError, match="Make it with max_episode_steps=500"):
        EnvDataModule(gym.make("Pendulum-v1"), max_episode_steps=500).make_env()


@pytest.mark.parametrize("data", [{"wrappers": ["FlattenObservation"]}, {"num_workers": 1}])
def test_spaces_that_change_at_the_first_reset_are_those_that_count(data):
    train(small("A2C"), Configured, 10, {**data, "eval_episodes": 1}, run_dir="run")
    policy = load_policy("run")
    assert (policy.action_space.n, policy.observation_space.shape) == (9, (2,))
    assert evaluate(policy, Configured(), 1).lengths == [3]
    assert cli("validate", "--ckpt_path=run", f"--data.env={TOYS}:Configured") == 0


def test_spaces_that_change_later_are_refused():
    with pytest.raises(InputError, match="not the spaces that it had"):
        train(small("A2C"), Configured, 20, {"env_kwargs": {"grows_at": 3}})


class Integral:
    """Its actions in an episode are 0.1, 0.2 and 0.3."""

    def __init__(self):
        self.total = 0.0

    def __call__(self, obs):
        self.total += 0.1
        return [self.total]


class Predicting(Integral):
    def predict(self, obs, state, episode_start, deterministic):
        return [self(obs)] * len(obs), None


class Connected(Integral):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class PaysAction(Toy):
    def pay(self, action):
        return float(action[0])


@pytest.mark.parametrize(
    "rule", [Integral, Integral(), Integral().__call__, Predicting, Predicting(), Connected()]
)
def test_no_episode_sees_the_state_that_a_rule_had_in_another(rule):
    for env in (PaysAction, gym.vector.SyncVectorEnv([PaysAction] * 2)):
        assert evaluate(rule, env, 5).rewards == pytest.approx([0.6] * 5)


def test_a_rule_may_read_the_live_environment():
    class Oracle:
        def __init__(self, env):
            self.env = env

        def __call__(self, obs):
            return [self.env.t / 10]

    env = PaysAction()
    assert evaluate(Oracle(env), env, 2).rewards == pytest.approx([0.3] * 2)


@pytest.mark.parametrize(("padding", "filler"), [("reset", 0), ("zero", 0), ([7], 7)])
def test_a_stack_is_padded_alike_in_collection_in_the_replay_and_by_make_env(padding, filler):
    shifted = lambda: wrappers.TransformObservation(Counter(), lambda x: x + 1, None)  # noqa: E731
    filler += padding == "reset"
    data = {"frame_stack": 3, "stack_padding": padding}
    train(model := small("SAC"), shifted, 6, data)
    episode = [[filler, filler, 1], [filler, 1, 2], [1, 2, 3], [2, 3, 4]]
    assert model.replay[:].obs[..., 0].tolist() == episode[:3] * 2
    assert model.replay[:].next_obs[..., 0].tolist() == episode[1:] * 2
    assert model.collector.envs.obs["obs"][0, :, 0].tolist() == episode[0]
    assert EnvDataModule(shifted, **data).make_env().reset()[0][:, 0].tolist() == episode[0]


def test_a_data_module_does_not_keep_what_it_took_from_a_policy():
    train(repeating := small("A2C"), Counter, 5, {"action_repeat": 3})
    train(plain := small("A2C"), Counter, 5)
    data, lengths = EnvDataModule(Counter, eval_episodes=1), []
    for model in (repeating, plain, repeating):
        Trainer(enable_progress_bar=False).validate(model, data)
        lengths += model.scores.lengths
    Trainer(max_steps=5, enable_progress_bar=False).fit(fresh := small("A2C"), data)
    assert [*lengths, *fresh.scores.lengths] == [1, 3, 1, 3]


class Skipping(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class Long(Counter):
    limit = 8


def test_an_instance_that_may_repeat_actions_itself_is_not_silently_repeated_again():
    train(model := small("A2C"), Long, 5, {"action_repeat": 2})
    assert evaluate(model.policy, Long(), 1).lengths == [4]
    with pytest.raises(InputError, match=r"Skipping may do already.*action_repeat=1"):
        evaluate(model.policy, Skipping(Long()), 1)
    assert evaluate(model.policy, Skipping(Long()), 1, action_repeat=1).lengths == [4]


def test_spaces_that_only_a_wrapper_sees_may_be_of_any_kind_and_bounds():
    class Odd(gym.Space):
        pass

    class Inner(Counter):
        def reset(self, **options):
            self.observation_space, self.action_space = Odd(), gym.spaces.Box(-2, 2, (1,))
            return super().reset(**options)

    def make():
        (env := Inner()).observation_space = Odd()
        wrapped = gym.Wrapper(env)
        wrapped.observation_space, wrapped.action_space = Toy.observation_space, Toy.action_space
        return wrapped

    assert train(small("A2C"), make, 10).global_step == 10


def test_the_padding_of_a_single_environment_may_lie_outside_its_space():
    env = EnvDataModule(Masked, frame_stack=2, stack_padding="zero").make_env()
    assert env.reset(seed=0)[0][0].tolist() == [0, 0, 0]
