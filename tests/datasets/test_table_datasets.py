"""A table gives the same steps however it was saved, or says where it is ambiguous."""

import json
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium import spaces

from lightning_rl import SAC, TD3, InputError, Tank, export, load_policy, machine
from lightning_rl.datasets import open_dataset
from lightning_rl.datasets.opening import checked_dataset
from lightning_rl.envs.examples import tank
from tests.runs import assert_same_run, cli, small, train

START = datetime(2026, 3, 1, 23, 57)
MINUTES = [0, 1, 2, 3, 4, 20, 21, 22]  # over midnight, and then a gap
TIMES = [START + timedelta(minutes=minute) for minute in MINUTES]
HEADER = "time,temp,flow,valve,profit\n"
BODY = [f"{t},{70.25 + i},{1200 + i},{10 * i},{-0.5 * i}\n" for i, t in enumerate(TIMES)]
CLEAN = HEADER + "".join(BODY)
COLUMNS = {"observations": ["temp", "flow"], "actions": ["valve"], "reward": "profit"}
ROWS, ENDS = [0, 1, 2, 3, 5, 6], [3, 6]


def steps(content=CLEAN, name="log.csv", **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    source = open_dataset(checked_dataset({"path": name, "time": "time", **COLUMNS, **settings})[1])
    found = [
        np.r_[
            one.obs["obs"][i],
            one.action["obs"][i],
            one.reward[i],
            one.next_obs["obs"][i],
            one.terminated[i],
            one.done[i],
        ]
        for one in source.rows(True)
        for i in range(len(one.done))
    ]
    assert len(found) == source.steps
    return np.array(found).tolist()


def expected(rows=ROWS, ends=ENDS):
    return [[70.25 + i, 1200 + i, 10 * i, -i / 2, 71.25 + i, 1201 + i, 0, i in ends] for i in rows]


def european(text):
    return text.replace(",", ";").replace(".", ",")


def dated(spell, text=CLEAN):
    for time in TIMES:
        text = text.replace(
            str(time), time.strftime(spell) if isinstance(spell, str) else spell(time)
        )
    return text


SAVED = {
    "clean": CLEAN,
    "German": dated("%d.%m.%Y %H:%M", european(CLEAN)).replace("\n", "\r\n").encode("cp1252"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "title and units": "Kessel 3; März\n\n"
    + european(HEADER + "[date],°C,m3/h,%,-\n" + "".join(BODY)),
    "sep line": "sep=;\n" + european(CLEAN),
    "letter case": HEADER.upper().replace(",", " , ") + "".join(BODY),
    "empty rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).encode("utf-8-sig"),
    "thousands": re.sub(r",12(0\d)", r',"1,2\1"', CLEAN),
    "European thousands": re.sub(r";12(0\d)", r";1.2\1", european(CLEAN)),
    "minus sign": CLEAN.replace(",-", ",\u2212"),
    "newest first": HEADER + "".join(BODY[::-1]),
    "two exports joined": HEADER + "".join(BODY[:4]) + HEADER + "".join(BODY[2:]),
    "trailing commas": HEADER + "".join(BODY).replace("\n", ",,,\n"),
    "notes": HEADER[:-1] + ',"a\nnote"\n' + BODY[0][:-1] + ',2" pipe\n' + "".join(BODY[1:]),
    "footers": CLEAN + "Total,1,2,3,4\n(8 rows affected)\n",
    "overlap with a hole": CLEAN + BODY[1].replace("71.25", ""),
    "Oracle": dated("%d-%b-%y %I.%M.%S.000000 %p"),
    "dotted clock": dated("%d.%m.%Y %H.%M.%S+01:00"),
    "compact": dated("%Y%m%d%H%M%S"),
    "clock alone": dated("%H:%M:%S"),
    "named zones": dated(lambda t: f"{t + timedelta(hours=1)} CEST" if t.day == 2 else f"{t} CET"),
    "American": dated("%m/%d/%Y %I:%M:%S %p"),
    "British": dated("%d/%m/%y %H:%M"),
    "PI": dated("%d-%b-%y %H:%M:%S"),
    "ISO in UTC": dated("%Y-%m-%dT%H:%M:%S.000Z"),
    "bare midnight": CLEAN.replace(" 00:00:00", ""),
    "summer time": dated(
        lambda t: f"{t + timedelta(hours=1)}+02:00" if t.day == 2 else f"{t}+01:00"
    ),
    "Unix time": dated(lambda t: str(int(t.timestamp()))),
    "serial days": dated(lambda t: f"{46000 + (t - START) / timedelta(1):.6f}"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_steps_of_a_clean_one(form):
    assert steps(SAVED[form]) == expected()


def test_parquet_and_a_date_beside_a_time_give_them_too():
    Path("log.csv").write_text(CLEAN)
    frame = pd.read_csv("log.csv", parse_dates=["time"])
    for one in (frame, frame.astype(str), frame.assign(time=frame.time.dt.tz_localize("UTC"))):
        one.to_parquet("log.parquet")
        assert steps(None, "log.parquet") == expected()
    assert steps("day," + dated("%d/%m/%Y,%H:%M"), time=["day", "time"]) == expected()


@pytest.mark.parametrize("mark", ["", "NaN", "#N/A", "Bad Input", "-", "-9999", "-999.9"])
def test_a_missing_value_cuts_the_episode(mark):
    assert steps(CLEAN.replace("72.25", mark)) == expected([0, 3, 5, 6], [0, 3, 6])
    assert steps(CLEAN.replace(",20,", f",{mark},")) == expected([0, 1, 3, 5, 6], [1, 3, 6])


def test_a_stand_in_for_a_failed_reading_is_real_as_a_reward_or_among_its_like():
    assert steps(HEADER + "0,-999,0,0,-9999\n1,-800,0,0,0\n") == [
        [-999, 0, 0, -9999, -800, 0, 0, 1]
    ]


@pytest.mark.parametrize("saved", [str, european])
def test_a_long_table_is_read_alike_in_all_its_pieces(saved):
    temp = np.r_[np.arange(1500) / 4, 17e8 + np.arange(1500)]  # float32 holds only the first half
    lines = [f"{START + timedelta(seconds=i)},{x},0.5,0,0\n" for i, x in enumerate(temp)]
    lines[250] = lines[250].replace(",0.5,", ",Bad,")
    found = np.array(steps(saved(HEADER + "".join(lines))))
    wanted = np.delete(temp, [249, 250, 2999])
    assert found[:, 0] == pytest.approx(wanted)
    assert found[-900:, 0].tolist() == wanted[-900:].tolist()  # for the check that refuses it
    lines[2500] = lines[2500].replace(",0.5,", ",half,")
    with pytest.raises(InputError, match="row 2502: flow should be a number"):
        steps(saved(HEADER + "".join(lines)))


def test_a_table_that_cannot_fit_is_refused_before_its_cells_are_read(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 50)
    with pytest.raises(InputError, match="reading 8 rows needs"):
        steps(CLEAN.replace("72.25", "unread"))


def test_an_iso_date_is_never_read_with_its_day_before_its_month():
    times = ["2026-01-05 23:58", "2026-01-05 23:59", "2026-02-05 00:00", "2026-02-05 00:01"]
    lines = [f"{time},{i},0,0,0\n" for i, time in enumerate(times)]
    assert [row[0] for row in steps(HEADER + "".join(lines))] == [0, 2]


def test_the_episodes_column_may_be_a_reading_too():
    found = steps(HEADER + "0,1,75,0,0\n1,2,75.0,0,0\n2,3,78,0,0\n3,4,78,0,0\n", episode="flow")
    assert [row[:2] for row in found] == [[1, 75], [3, 78]]


def test_episodes_may_be_interleaved_and_may_terminate():
    lines = [f"{i // 2},{i},0,0,0,{'AB'[i % 2]},{'TRUE' if i == 4 else ''}\n" for i in range(6)]
    found = steps(
        HEADER[:-1] + ",batch,trip\n" + "".join(lines), episode="batch", terminated="trip"
    )
    moves = [(row[0], row[4], *row[-2:]) for row in found]
    assert moves == [(0, 2, 0, 0), (2, 4, 0, 0), (4, 4, 1, 1), (1, 3, 0, 0), (3, 5, 0, 1)]


def test_each_file_of_a_pattern_has_its_own_episodes_and_a_function_gives_rewards():
    for name, rows in (("b.csv", BODY[5:]), ("a.csv", BODY[:5])):
        Path(name).write_text(HEADER + "".join(rows))
    found = steps(None, "*.csv", time=None, reward=lambda obs, action, _: -action[:, 0] / 20)
    assert found == expected()


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CLEAN, {"actions": ["vlave"]}, "no column named vlave. Did you mean valve?"),
        (CLEAN.replace("temp", "temp [°C]"), {}, "Did you mean temp [°C]?"),
        (CLEAN.replace("profit", "temp"), {"reward": None}, "names temp 2 times"),
        (CLEAN.replace(",30,", ",30%,"), {}, "row 5: valve should be a number"),
        (CLEAN.replace("73.25", "73,25"), {}, "row 5: it has 6 cells, and the header has 5"),
        (european(CLEAN).replace("73,25", "73.25"), {}, "row 5: temp should be a number"),
        ("time;temp;flow;valve;profit\n1;1.200;0;0;0\n", {}, "row 2: temp could be 1.2 or 1200"),
        (CLEAN.replace("\n", ",\n").replace("73.25", "73,25"), {}, "row 5: it has 7 cells"),
        (CLEAN.replace("\n", ",0\n").replace("73.25,", ""), {}, "row 5: it has 5 cells"),
        (CLEAN.replace("\n", ',"\n').replace(',"', ",", 2), {}, 'row 3: a lone " makes one cell'),
        (CLEAN.replace(",0,", ",shut,"), {}, "row 2: valve should be a number"),
        (CLEAN.replace(str(TIMES[2]), "46000.5"), {}, "row 4: time should be a number, or a date"),
        (dated("%Y-%m-%d %H:00"), {}, "row 3: time is that of row 2, but temp differs"),
        (CLEAN, {"terminated": "valve"}, "row 3: valve should be true or false"),
        (CLEAN, {"episode": "valve"}, "no two complete rows follow each other"),
        (re.sub(r",12\d\d", ",", CLEAN), {}, "The most values are missing from flow"),
        (HEADER, {}, "no two complete rows follow each other"),
        (CLEAN, {"reward": lambda obs, *_: obs[0]}, "gave the shape (2,) for 6 steps"),
        (CLEAN, {"action_bounds": [1, 0]}, "action_bounds: expected [low, high]"),
        (CLEAN, {"actoins": []}, "Did you mean actions?"),
        (CLEAN, {"path": "none*.csv"}, "there is no file none*.csv"),
    ],
    ids=range(21),
)
def test_what_is_ambiguous_is_refused_with_its_row_and_column(content, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        steps(content, **settings)


def test_a_value_that_the_policy_cannot_take_is_refused_with_its_row_and_column():
    Path("log.csv").write_text(CLEAN)
    table = {"path": "log.csv", **COLUMNS, "action_bounds": [0, 25]}
    with pytest.raises(InputError, match="row 5: the action in valve holds 30"):
        train(small("BC"), None, 1, {"dataset": table})
    Path("log.csv").write_text(CLEAN.replace("70.25", "inf"))
    with pytest.raises(InputError, match=r"row 2: .* in temp .*inf"):
        train(small("BC"), None, 1, {"dataset": table})
    Path("log.csv").write_text(HEADER + "".join(f"0,{17e8 + i},0,0,0\n" for i in range(20)))
    with pytest.raises(InputError, match="float32 has steps of 128"):
        train(small("BC"), None, 1, {"dataset": table})


def test_a_run_reports_the_cuts_and_its_export_names_the_columns(capsys):
    Path("plant").mkdir()
    Path("plant/log.csv").write_text(CLEAN.replace("72.25", ""))
    Path("plant/pay.py").write_text("def pay(obs, action, _): return obs['a'][:, 0]")
    Path("plant/c.yaml").write_text(
        "data.dataset: {path: log.csv, time: time, observations: {a: temp, b: [flow]},"
        " actions: [valve], reward: 'pay.py:pay', action_bounds: [0, 100]}"
    )
    words = ["fit", "--config=plant/c.yaml", "--model=ReBRAC", "--model.net_arch=[4]"]
    assert cli(*words, "--trainer.max_steps=2", "--run_dir=run") == 0
    assert "1 row(s) with a missing value and 1 gap(s) in time" in capsys.readouterr().err
    assert cli("fit", "--ckpt_path=run", "--trainer.max_steps=4") == 2
    assert "pay.py:pay" in capsys.readouterr().err  # which only the checkpoint names
    assert cli(*words, "--trainer.max_steps=4", "--run_dir=run") == 0
    assert load_policy("run").action_space == spaces.Box(0, 100, (1,))
    export("run", "policy.onnx")
    metadata = onnxruntime.InferenceSession("policy.onnx").get_modelmeta().custom_metadata_map
    names = {"observations": {"a": ["temp"], "b": ["flow"]}, "actions": ["valve"]}
    assert json.loads(metadata["lightning_rl"])["columns"] == names


TANK = {"observations": ["temp_c", "flow_lpm", "setpoint_c"], "actions": ["valve_pct"]}
WEEK = {"path": "week.csv", "time": "timestamp", "reward": tank.reward, **TANK}


@pytest.mark.parametrize("name", ["TD3", "SAC"])
def test_going_online_keeps_the_critics_the_penalty_and_the_names_and_resumes(name, capsys):
    tank.write_logs("week.csv", 2)
    data = {"dataset": WEEK, "eval_episodes": 1}
    settings = {"memory": "Window", "gamma": 0.5, "actor_bc_coef": 0.3, "net_arch": [6]}
    train(offline := small("ReBRAC", **settings), Tank, 4, data, run_dir="offline")

    def online(folder, steps, **more):
        model = {"TD3": TD3, "SAC": SAC}[name](
            learning_starts=10, batch_size=8, buffer_size=200, constraints={"above_alarm": -1}
        )
        options = {"run_dir": folder, "val_check_interval": 40, **more}
        train(model, Tank, steps, data, init_from="offline", **options)
        return model

    model = online("whole", 80)
    said = capsys.readouterr().err
    assert re.search("the run takes: .*critics", said) and "has no column" not in said
    assert (model.bc_schedule.start, model.bc_schedule.end, model.critic_warmup) == (0.3, 0.03, 18)
    assert (model.gamma, model.policy.spec.columns) == (offline.gamma, TANK)
    assert model.feed.dataset.replay.storage.prices.item() > 0
    online("parts", 80, max_epochs=1)
    online("parts", 80, max_epochs=None)
    assert_same_run("whole", "parts")
    data["dataset"] = {**WEEK, "observations": TANK["observations"][::-1]}
    with pytest.raises(InputError, match="the policy learned on the order"):
        online("swapped", 80)
