"""Games learn, resume, score, load and export."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils import seeding
from PIL import Image

from lightning_rl import InputError, export, load_policy, play, report
from lightning_rl.datasets import open_dataset
from lightning_rl.optim import fast_path
from lightning_rl.storage.checkpoint import read_checkpoint
from tests.game_toys import Alternating, Nim, Scripted, Signal, perfect
from tests.parts import SignalAt
from tests.runs import PARTS, ROOT, assert_identical, assert_same_run, cli, scalars, small, train

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TOYS, EXAMPLES = ROOT / "tests/game_toys.py", "pettingzoo.test.example_envs.generated_agents"
POOL = {"self_play": {"every": 16, "pool": 2}, "resume_env": "replay"}
CENTRAL = {"central_critic": True, "normalize_obs": True, "normalize_reward": True}
SPIEL = {"env_kwargs": {"game_name": "tic_tac_toe"}, **POOL}
QUICK = {
    "self-play": ("PPO", {"memory": "GRU"}, Nim, POOL),
    "a rule": ("DQN", {}, Nim, {"opponents": {"first": Alternating}, "resume_env": "replay"}),
    "two replays": (
        "TD3",
        {"action_noise": {"kind": "ou"}},
        functools.partial(Signal, True),
        CENTRAL,
    ),
    "tictactoe": ("SAC", {}, "pettingzoo.classic.tictactoe_v3:env", POOL),
}
CLASSIC = ("chess_v6", "connect_four_v3", "go_v6", "hanabi_v5", "leduc_holdem_v4", "rps_v2")
CLASSIC += ("texas_holdem_v4", "texas_holdem_no_limit_v6")
MPE = ("v3", "adversary_v3", "crypto_v3", "push_v3", "reference_v3", "speaker_listener_v4")
MPE += ("spread_v4", "tag_v4", "world_comm_v3")
GENERATED = ("env_v0:env", "env_action_mask_info_v0:env", "env_action_mask_obs_v0:env")
GENERATED += ("env_cust_agentid_v0:env", "parallel_v0:parallel_env")
GENERATED += ("parallel_cust_agentid_v0:parallel_env",)
SLOW = {
    "workers": ("A2C", {"n_steps": 4}, "mpe2.simple_spread_v4:env", {"num_workers": 2, **CENTRAL}),
    "open_spiel": ("PQN", {}, "shimmy:OpenSpielCompatibilityV0", SPIEL),
    **{x: ("PPO", {}, f"pettingzoo.classic.{x}:env", {"max_episode_steps": 30}) for x in CLASSIC},
    **{x: ("PPO", {}, f"mpe2.simple_{x}:parallel_env", CENTRAL) for x in MPE},
    **{x: ("PPO", {}, f"{EXAMPLES}_{x}", {"max_episode_steps": 40}) for x in GENERATED},
}


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_a_game_trains_resumes_exactly_and_exports(case, capsys, monkeypatch):
    name, settings, game, data = (QUICK | SLOW)[case]
    if case in GENERATED:  # they draw from generators that they never seed
        make = seeding.np_random
        monkeypatch.setattr(seeding, "np_random", lambda seed=None: make(seed or 0))

    def run(folder, **options):
        own = {"eval_episodes": 1, "num_envs": 2, **data}
        train(
            model := small(name, **settings),
            game,
            128,
            own,
            run_dir=folder,
            val_check_interval=64,
            **options,
        )
        return model

    model = run("whole")
    with pytest.raises(SystemExit):
        run("parts", callbacks=[SignalAt(90)])
    run("parts")
    assert "not exactly" not in capsys.readouterr().err
    ends = (read_checkpoint(Path(x, "last.ckpt"))["lightning_rl"] for x in ("whole", "parts"))
    assert_identical(*(x.get("teammates") for x in ends))
    assert_same_run("whole", "parts")
    agent = model.team[-1].policy.spec.seats["agents"][-1]
    assert export("parts", "policy.pt2", True, agent=agent) < 1e-4


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_self_play_finds_perfect_play_and_rates_it_highest(name):
    own = {"n_steps": 16, "batch_size": 64, "ent_coef": 0.02}
    if name == "DQN":
        own = {"batch_size": 32, "buffer_size": 600, "train_freq": 1, "exploration": 0.3}
    data = {"self_play": {"every": 500}, "num_envs": 8, "eval_episodes": 30, "agent_ids": False}
    model, data["eval_opponents"] = small(name, learning_rate=0.01, **own), {"expert": perfect}
    folder = train(model, Nim, 4000, data, val_check_interval=2000).run_dir
    policy, curves = load_policy(folder), scalars(folder)
    for left in (2, 4, 5, 7, 8):
        obs = {"observation": left, "action_mask": np.ones(2, np.int8)}
        assert policy.predict(obs)[0] == perfect(obs)
    # Between perfect players the number of sticks decides, so both seats together win half.
    assert curves["eval/expert/win_rate"][-1][1] == curves["eval/expert/loss_rate"][-1][1] == 0.5
    assert curves["eval/random/win_rate"][-1][1] > 0.7 and curves["eval/rating"][-1][1] > 100
    best = max(reversed(curves["eval/rating"]), key=lambda point: point[1])[0]
    assert read_checkpoint(folder / "best.ckpt")["lightning_rl"]["steps"] == best


def test_two_policies_agree_on_a_word_and_each_loads_alone(monkeypatch, capsys):
    monkeypatch.setattr(fast_path, "_compile_graph", lambda graph, *_: graph)
    model = small("PPO", n_steps=16, batch_size=128, n_epochs=4, learning_rate=0.01, ent_coef=0.02)
    train(model, Signal, 5000, {"num_envs": 8}, run_dir="run", compile=True)
    assert "eagerly" not in capsys.readouterr().err
    speaker, listener = (load_policy("run/last.ckpt", agent=x) for x in Signal.possible_agents)
    heard = [np.float32([2 * speaker.predict(color)[0] - 1, 1]) for color in (0, 1)]
    assert listener.predict(np.array(heard))[0].tolist() == [0, 1]
    assert "train/listener/entropy" in scalars("run")
    with pytest.raises(InputError, match="holds the policies of speaker, listener"):
        load_policy("run")
    again = type(model).load_from_checkpoint("run/last.ckpt")
    train(heir := small("PPO", learning_rate=0), Signal, 16, init_from="run/last.ckpt")
    for other in (again, heir):
        assert_identical(*(dict(x.teammates[0].named_parameters()) for x in (model, other)))


def test_the_commands_score_draw_record_and_film_a_game():
    Path("game.yaml").write_text(
        f"model: {{class_path: PPO, init_args: {{n_steps: 16, batch_size: 8, n_epochs: 1}}}}\n"
        f"data: {{env: '{TOYS}:Nim', self_play: true, eval_episodes: 4}}\n"
        "trainer: {max_steps: 32}"
    )
    assert cli("fit", "--config", "game.yaml", "--run_dir", "run") == 0
    shutil.copy("run/best.ckpt", "old.ckpt")
    rivals = ("--data.eval_opponents", f"{{old: old.ckpt, expert: '{TOYS}:perfect'}}")
    run = ("--ckpt_path", "run", "--config", "game.yaml")
    assert cli("validate", *run, *rivals, "--output", "scores.json") == 0
    scores = json.loads(Path("scores.json").read_text())
    assert (
        scores["old/win_rate"] + scores["old/loss_rate"] == 1 and scores["expert/win_rate"] <= 0.5
    )
    assert cli("export", "--ckpt_path", "run", "--output", "a.pt2") != 0  # it needs its seat
    assert cli("record", *run, "--agent", "second", "--episodes", 5, "--output", "logs") == 0
    rows = list(open_dataset("logs").rows(True))
    assert sum(x.terminated.sum() for x in rows) == sum(abs(x.reward).sum() for x in rows) == 5
    report("run", "figures")
    assert {"rating", "random_win_rate", "first_mean_reward"} <= {
        x.name for x in Path("figures").iterdir()
    }
    train(small("PPO"), f"{TOYS}:Scripted", 16, run_dir="film")
    assert play("film", output="game.gif", trust_checkpoint=True).lengths == [6]
    assert Image.open("game.gif").n_frames == 1 + len(Scripted.SCRIPT)


def test_policies_keep_their_agents_in_whatever_order_they_are_named():
    models = [small("PPO", learning_rate=0) for _ in range(2)]
    train(models[0], Nim, 16, {"policies": {"x": "first", "y": "second"}}, run_dir="run")
    train(models[1], Nim, 32, {"policies": {"y": "second", "x": "first"}}, ckpt_path="run")
    weights = [
        {x.policy.spec.seats["policy"]: dict(x.named_parameters()) for x in one.team}
        for one in models
    ]
    assert_identical(*weights)


def test_a_rival_takes_the_place_of_the_fixed_opponents_and_no_teammates():
    seen = []
    rivals = {"spy": lambda obs: seen.append(int(obs[0])) or 0}
    data = {"opponents": {"b": "random"}, "eval_opponents": rivals, "eval_episodes": 1}
    curves = scalars(train(small("PPO"), Scripted, 16, data).run_dir)
    assert seen == [2] and curves["eval/spy/loss_rate"] == [(16, 1)]
    assert curves["eval/spy/mean_reward"] == [(16, (-25 + 48) / 2)]


def test_an_earlier_policy_is_an_opponent_as_an_object_or_if_trusted_as_a_file(capsys):
    train(small("PPO", memory=f"{PARTS}:Leaky"), Nim, 16, {"eval_episodes": 2}, run_dir="old")
    assert capsys.readouterr().err.count("returns cancel") == 1
    seated = load_policy("old", trust_checkpoint=True, agent="second")
    train(small("PPO"), Nim, 16, {"opponents": {"second": seated}})
    words = ["--model", "A2C", "--data.env", f"{TOYS}:Nim", "--data.opponents.second", "old"]
    words += ["--trainer.max_steps", 10]
    assert (cli("fit", *words), cli("fit", *words, "--trust_checkpoint")) == (2, 0)
