"""The published scores: `python -m benchmarks.results [STUDY_OUTPUT ...]`.

Each finished run of the given studies is scored, and kept in `benchmarks/measured/` under the name
of the study's folder. `NAME.jsonl` has a line for each run, with its settings, versions and scores,
and `NAME.csv` has the evaluations of all of them. Then the figures, the table in `docs/results.md`
and the scores that `presets` shows are made again from all that is kept.
"""

import csv
import json
import re
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from lightning_rl import report
from lightning_rl.cli.main import main as command
from lightning_rl.config import presets
from lightning_rl.config.config_file import read_config
from lightning_rl.storage.run_folder import BEST, CONFIG, LAST, RunFolder
from lightning_rl.storage.tables import COLUMNS, EVALUATIONS, append_rows, read_columns
from lightning_rl.studies.cell import read_variant, write_variant
from lightning_rl.studies.grouping import find_runs
from lightning_rl.studies.statistics import interval

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "benchmarks/measured"
PAGE = ROOT / "docs/results.md"
SCORES = ROOT / "configs/scores.json"
SCORED_STUDIES = ("algorithms", "single_runs", "small_tasks", "flashsac", "arm", "memory")
_COMPARED_STUDIES = ("hidden_velocities",)
"""Their runs are scored too, but are of no preset."""
_GROUP_BY = {"seed_variance": "seed_everything"}
_TABLE = re.compile(r"(?m)^\| Preset \|.*\n(?:\|.*\n)*")


@dataclass
class KeptRun:
    """What is kept of one finished run.

    Attributes:
        folder: Where it was in its study's output.
        record: The versions, the device and the last step, from `run.json`.
        scores: What `validate` gave for each checkpoint, in the studies that are scored.
        evaluations: The rows of `evaluations.csv`.
    """

    folder: str
    variant: str | None
    record: dict[str, Any]
    settings: dict[str, Any]
    scores: dict[str, Any]
    evaluations: list[list[float]]

    @property
    def preset(self) -> str:
        """In a scored study, the run of an unchanged preset has a folder of that name."""
        return Path(self.folder).parent.name

    def last(self, column: str) -> float:
        """One figure of the last evaluation."""
        return self.evaluations[-1][COLUMNS[EVALUATIONS].index(column)]


def load(study: str) -> list[KeptRun]:
    """A study's kept runs."""
    if not (KEPT / f"{study}.jsonl").exists():
        return []
    evaluations = defaultdict(list)
    with (KEPT / f"{study}.csv").open(encoding="utf-8", newline="") as file:
        for folder, step, *figures in list(csv.reader(file))[1:]:
            evaluations[folder].append([int(step), *map(float, figures)])
    lines = map(json.loads, (KEPT / f"{study}.jsonl").read_text("utf-8").splitlines())
    return [KeptRun(**line, evaluations=evaluations[line["folder"]]) for line in lines]


def save(study: str, runs: list[KeptRun]) -> None:
    """Replace a study's kept runs."""
    lines = [asdict(run) for run in sorted(runs, key=lambda run: run.folder)]
    with (KEPT / f"{study}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["folder", *COLUMNS[EVALUATIONS]])
        for line in lines:
            writer.writerows([line["folder"], *row] for row in line.pop("evaluations"))
    (KEPT / f"{study}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def keep(output: Path) -> None:
    """Score and keep each of a study's finished runs that is not kept yet."""
    runs = load(output.name)
    for path in find_runs([output]):
        folder, record = path.relative_to(output).as_posix(), RunFolder(path).record()
        if record["status"] != "finished" or folder in {run.folder for run in runs}:
            continue
        settings = read_config(path / CONFIG)
        checkpoints = (BEST, LAST) if output.name in (*SCORED_STUDIES, *_COMPARED_STUDIES) else ()
        scores = {name: validate(path / name, settings["data"]["env"]) for name in checkpoints}
        facts = {key: record[key] for key in ("format", "versions", "device", "status", "step")}
        found = read_columns(path / EVALUATIONS)
        columns = (found[name].tolist() for name in COLUMNS[EVALUATIONS])
        rows = [[int(step), *figures] for step, *figures in zip(*columns, strict=True)]
        runs.append(KeptRun(folder, read_variant(path), facts, settings, scores, rows))
        save(output.name, runs)


def unpack(study: str, output: Path) -> Path:
    """Write a study's kept runs into `output` as run folders, which `report` reads."""
    for run in load(study):
        folder = RunFolder(output / run.folder)
        folder.write_config(run.settings)
        folder.update_record(**run.record)
        write_variant(folder.path, run.variant)
        append_rows(folder.path / EVALUATIONS, run.evaluations)
    return output


def measured() -> list[list[KeptRun]]:
    """The kept runs of each preset, one for each seed."""
    seeds = defaultdict(list)
    for study in SCORED_STUDIES:
        for run in load(study):
            if (presets.FOLDER / f"{run.preset}.yaml").exists():
                seeds[study, Path(run.folder).parent].append(run)
    return sorted(
        seeds.values(),
        key=lambda runs: (runs[0].settings["data"]["env"], runs[0].preset, runs[0].last("step")),
    )


def returns(runs: list[KeptRun], checkpoint: str) -> np.ndarray:
    """Each run's mean return under `validate`."""
    return np.array([run.scores[checkpoint]["mean_reward"] for run in runs])


def table(groups: list[list[KeptRun]]) -> str:
    """The scores, as Markdown."""
    lines = ["| Preset | Steps | Seeds | Best policy | Final policy |", "|---|--:|--:|--:|--:|"]
    for runs in groups:
        scores = " | ".join(_with_interval(returns(runs, name)) for name in (BEST, LAST))
        lines.append(f"| `{runs[0].preset}` | {_steps(runs)} | {len(runs)} | {scores} |")
    return "\n".join(lines) + "\n"


def preset_scores(groups: list[list[KeptRun]]) -> dict[str, str]:
    """What `presets` shows. Of two measurements, the longer one counts."""
    return {
        runs[0].preset: f"{_shown(returns(runs, BEST).mean())} at {_steps(runs)} steps, "
        + ("one seed" if len(runs) == 1 else f"{len(runs)} seeds")
        for runs in groups
    }


def redraw() -> None:
    """Make everything that is published from the kept files."""
    for study in sorted(path.stem for path in KEPT.glob("*.jsonl")):
        with tempfile.TemporaryDirectory() as scratch:
            figure, _ = report(unpack(study, Path(scratch)), group_by=_GROUP_BY.get(study))
        if study == "algorithms":  # its runs differ fifty times in length
            for panel in figure.axes:
                panel.set(xscale="log", xlim=(panel.dataLim.x0, panel.dataLim.x1))
                panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.savefig(ROOT / f"docs/figures/{study}.png", dpi=110)
    groups = measured()
    PAGE.write_text(_TABLE.sub(table(groups), PAGE.read_text("utf-8"), count=1), "utf-8")
    SCORES.write_text(json.dumps(preset_scores(groups), indent=2, sort_keys=True) + "\n")


def validate(checkpoint: Path, env: str) -> dict[str, Any]:
    """What `validate` gives for a checkpoint, over as many episodes as a published score has."""
    episodes = 30 if env.startswith("ALE/") else 100
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "scores.json")
        words = [
            f"--ckpt_path={checkpoint}",
            f"--data.eval_episodes={episodes}",
            "--trust_checkpoint",
        ]
        if status := command(["validate", *words, f"--output={output}"]):
            sys.exit(status)
        scores: dict[str, Any] = json.loads(output.read_text())
    del scores["lengths"]
    return {**scores, "rewards": np.round(scores["rewards"], 1).tolist()}


def _steps(runs: list[KeptRun]) -> str:
    thousands = round(runs[0].last("step") / 1000)
    return f"{thousands}k" if thousands < 1000 else f"{round(thousands / 1000, 1):g}M"


def _with_interval(values: np.ndarray) -> str:
    low, high = interval(values)
    return _shown(values.mean()) + (
        f" ({_shown(low)} to {_shown(high)})" if len(values) > 1 else ""
    )


def _shown(score: Any) -> str:
    return f"{score:.2f}" if abs(score) < 2 else f"{score:,.0f}"


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        keep(Path(folder))
    redraw()
