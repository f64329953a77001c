"""A run's CSV files, after a kill and after a trip through a spreadsheet."""

import re
import tracemalloc
from pathlib import Path

import pytest

from lightning_rl import InputError
from lightning_rl.storage import tables
from tests.runs import small, table, train

PATH = Path("episodes.csv")
HEADER = "step,reward,length,seconds\n"
LINES = ["900,-1234.5,7,0.125\n", "100000,2.0,1200,1.5\n", "200000,1e-05,9,12.345\n"]
CLEAN = HEADER + "".join(LINES)
COLUMNS = {
    "step": [900, 100_000, 200_000],
    "reward": [-1234.5, 2, 0.00001],
    "length": [7, 1200, 9],
    "seconds": [0.125, 1.5, 12.345],
}


def european(text):
    return text.replace(",", ";").replace(".", ",")


SAVED = {
    "CR": CLEAN.replace("\n", "\r"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN[:-1],
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": european(CLEAN),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', european(CLEAN)).replace(";", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "blank rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "sorted rows": HEADER + "".join(LINES[::-1]),
    "reordered columns": re.sub(r"(?m)^(\w+),(.*)$", r"\2,\1", CLEAN),
    "exponents": CLEAN.replace("100000", "1E+05").replace("200000", "2.00E+05"),
    "thousands": CLEAN.replace("100000", '"100,000"').replace("-1234.5", '"-1,234.5"'),
    "European thousands": european(CLEAN).replace("100000", "100.000").replace("1200", "1 200"),
}
ANNOTATED = {
    "title": ("Läufe, März;;;\n\n" + european(CLEAN)).encode("cp1252"),
    "extra column": re.sub(r"(?m)^(?=.)", '"a note, mine",', CLEAN).encode(),
}


def read(content):
    PATH.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {name: values.tolist() for name, values in tables.read_columns(PATH).items()}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_reads_as_the_clean_one_and_is_made_clean_again(form):
    for step, lines in ((200_000, LINES), (199_999, LINES[:2])):
        assert read(SAVED[form]) == COLUMNS
        tables.trim_table(PATH, step)
        assert PATH.read_bytes().decode() == HEADER + "".join(lines)
    assert list(Path().iterdir()) == [PATH]


@pytest.mark.parametrize("form", ANNOTATED)
def test_what_a_person_added_is_kept_in_a_copy(form, capsys):
    assert read(ANNOTATED[form]) == COLUMNS
    tables.trim_table(PATH, 200_000)
    (copy,) = set(Path().iterdir()) - {PATH}
    assert (PATH.read_text(), copy.read_bytes()) == (CLEAN, ANNOTATED[form])
    assert copy.name in capsys.readouterr().err


@pytest.mark.parametrize("tail", ["3", "300,-", "300,1.5,2", "300,1.5,2,", "\0" * 99, "3,1,2,\0\0"])
def test_a_half_written_line_is_dropped(tail):
    assert read(CLEAN + tail) == COLUMNS
    tables.trim_table(PATH, 10**6)
    assert PATH.read_text() == CLEAN


@pytest.mark.parametrize("content", ["", "step,rew", HEADER, HEADER + "9"])
def test_a_file_without_a_whole_row_is_empty(content):
    assert read(content) == {name: [] for name in COLUMNS}
    tables.trim_table(PATH, 100)
    tables.append_rows(PATH, [])
    assert PATH.read_text() == HEADER


def test_a_clean_file_is_left_alone():
    read(CLEAN)
    before = PATH.stat()
    tables.trim_table(PATH, 200_000)
    assert (PATH.stat().st_ino, PATH.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + '5,"1,234",7,2\n', "row 2: reward could be 1234 or 1.234"),
        (
            "step;reward;length;seconds\n5;1;7;2\n6;1.234;7;2\n",
            "row 3: reward could be 1.234 or 1234",
        ),
        (european(CLEAN) + "300000;1.5;2;3\n", "row 5: reward should be a number"),
        (CLEAN + "300,000,1.5,2,3.5\n", "row 5: it has 5 cells"),
        (CLEAN.replace(",2.0,", ",#DIV/0!,"), "row 3: reward should be a number"),
        (CLEAN.replace(",2.0,", ",1e999,"), "row 3: reward should be a number"),
        (CLEAN.replace(",1200,1.5", ""), "row 3: it has 2 cells"),
        (CLEAN.replace("reward", "return"), "has no column named reward"),
        ("".join(LINES), "has no column named step"),
        (b"PK\3\4" + bytes(range(256)), "is no text"),
    ],
    ids=range(10),
)
def test_an_ambiguous_or_damaged_file_is_refused_and_left_alone(content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content)
    before = PATH.read_bytes()
    with pytest.raises(InputError, match=re.escape(message)):
        tables.trim_table(PATH, 900)
    assert PATH.read_bytes() == before


def test_reading_takes_a_few_times_the_files_size():
    PATH.write_text(HEADER + "".join(f"{i},-123.25,200,{i}.125\n" for i in range(30_000)))
    tables.read_columns(PATH)  # for its imports
    tracemalloc.start()
    try:
        assert len(tables.read_columns(PATH)["step"]) == 30_000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * PATH.stat().st_size


def test_a_resume_keeps_every_row_of_files_that_a_spreadsheet_saved():
    data = {"eval_episodes": 1, "max_episode_steps": 5}
    train(small("A2C"), "Pendulum-v1", 20, data, run_dir="run", val_check_interval=10)
    before = {path: table(path) for path in Path("run").glob("*.csv")}
    for path in before:
        header, *rows = european(path.read_text()).splitlines()
        path.write_bytes("\r".join([header, *rows[::-1]]).encode("utf-16"))
    train(small("A2C"), "Pendulum-v1", 40, data, run_dir="run", val_check_interval=10)
    for path, lines in before.items():
        assert table(path)[: len(lines)] == lines and len(table(path)) == 2 * len(lines) - 1
    assert len(before) == 2
