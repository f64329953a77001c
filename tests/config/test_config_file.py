"""Configs as people save and type them."""

import json
from pathlib import Path

import pytest

from lightning_rl.config.config_file import dump_yaml, parse_yaml, read_config
from tests.runs import TOYS, cli

CLEAN = "# café\nmodel:\n  class_path: SAC\ndata:\n  env: Pendulum-v1\ntrainer:\n  max_steps: 1e6\n"
VALUES = {
    "model": {"class_path": "SAC"},
    "data": {"env": "Pendulum-v1"},
    "trainer": {"max_steps": 10**6},
}


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", " \t\r").encode(),
        f"---\n{CLEAN}...\n".encode(),
        json.dumps(VALUES, indent="\t").encode(),
        json.dumps(VALUES, separators=(",", ":")).encode("utf-16"),
    ],
    ids=range(11),
)
def test_every_way_of_saving_gives_the_same_settings(content):
    Path("config").write_bytes(content)
    assert read_config(Path("config")) == VALUES


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-8"])
def test_a_comment_may_be_in_any_code_page(encoding, capsys):
    Path("config").write_bytes(CLEAN.replace("café", "привет").encode(encoding))
    assert read_config(Path("config")) == VALUES and not capsys.readouterr().err


def test_a_value_in_a_legacy_code_page_is_read_with_a_notice(capsys):
    Path("config").write_bytes("name: Größe € ñ".encode("cp1252"))
    assert read_config(Path("config")) == {"name": "Größe € ñ"}
    assert "read as Windows-1252" in capsys.readouterr().err


def test_code_is_found_beside_a_config_in_a_folder_with_spaces_and_accents(capsys):
    folder = Path("mes expériences")
    folder.mkdir()
    (folder / "bras élastique.py").write_text(TOYS.read_text())
    (folder / "é.yml").write_text(
        "model: a2C\ndata.env: bras élastique.py:Counter\ntrainer: {max_steps: 1_0}", "utf-8"
    )
    assert cli("fit", "--config", folder / "é.yml") == 0
    assert cli("validate", "--ckpt_path", "checkpoints/é/version_0", "--trust_checkpoint") == 0
    assert "3.00" in capsys.readouterr().out


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
LADDER = "a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN + "  max_step: 5",
            "bad.yaml: trainer.max_step: unknown setting. Did you mean max_steps?",
        ),
        (CLEAN + "trianer: {}", "bad.yaml: trianer: unknown setting. Did you mean trainer?"),
        (CLEAN + "  max_steps: 5", "bad.yaml: trainer.max_steps is set twice, on lines 7 and 8"),
        (CLEAN + "trainer.max_steps: 5", "bad.yaml: trainer.max_steps is set twice"),
        (CLEAN + "\tthreads: 1", "bad.yaml, line 8: YAML does not allow a tab"),
        (
            CLEAN + "model.gamma: 0,99",
            "bad.yaml: model.gamma: expected a finite number, got '0,99'. A comma",
        ),
        (CLEAN + "model.learning_rate: {start: 0,5, end: 0}", "A comma is ambiguous"),
        (CLEAN + "model.gamma: NaN", "bad.yaml: model.gamma: NaN is not a usable value"),
        (CLEAN + "model.tau: .inf", "bad.yaml: model.tau: expected a finite number"),
        (
            CLEAN.replace("Pendulum-v1", "Ant-v3"),
            "bad.yaml: data.env: Ant-v3 needs the retired mujoco-py. Use Ant-v5",
        ),
        (CLEAN + "x: !!python/object/apply:print [1]", "bad.yaml, line 8"),
        (CLEAN + "---\n" + CLEAN, "2 YAML documents"),
        (CLEAN.replace("model:", "model:\u00a0"), "line 2 has an unusual space (U+00A0)"),
        ("", "holds no settings"),
        ("- 1", "expected `key: value` settings"),
        ("#" * 1_000_001, "at most 1 MB"),
        (LAUGHS, "at most 1 MB, with aliases expanded"),
        ("a: &a [*a]", "at most 1 MB, with aliases expanded"),
        ("[" * 100_000, "at most 50 levels deep"),
        (LADDER, "at most 50 levels deep"),
    ],
    ids=lambda value: value[-25:],
)
def test_what_is_wrong_is_refused_with_file_and_key(text, message, capsys):
    Path("bad.yaml").write_text(text, "utf-8")
    assert cli("fit", "--config", "bad.yaml", "--print_config") == 2
    assert message in capsys.readouterr().err


def test_saved_settings_read_back_unchanged():
    values = [
        "1e6",
        "010",
        "yes",
        "nan",
        "NaN",
        "",
        "00:12:00:00",
        "é",
        1e-5,
        float("inf"),
        10.0,
        None,
    ]
    assert repr(parse_yaml(dump_yaml(values), "dump")) == repr(values)
