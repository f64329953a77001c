"""The published scores: `python -m benchmarks.results [STUDY_OUTPUT ...]`.

Each finished run of the given studies is scored, and its small files are kept in
`benchmarks/measured/`, under the name of the study's folder. Then the figures, the table in
`docs/results.md` and the scores that `presets` shows are made again from all that is kept.
"""

import json
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from lightning_rl import report
from lightning_rl.cli.main import main as command
from lightning_rl.runs.run_folder import BEST, CONFIG, LAST, RECORD, RunFolder
from lightning_rl.runs.tables import EVALUATIONS
from lightning_rl.studies.cell import NAMES
from lightning_rl.studies.grouping import Run, find_runs, read_run
from lightning_rl.studies.statistics import interval

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "benchmarks/measured"
PAGE = ROOT / "docs/results.md"
SCORES = ROOT / "configs/scores.json"
SCORED_STUDIES = ("algorithms", "single_runs")
_GROUP_BY = {"seed_variance": "seed_everything"}
_TABLE = re.compile(r"(?m)^\| Preset \|.*\n(?:\|.*\n)*")


def keep(output: Path) -> None:
    """Copy what the figures and the table need from a study's finished runs."""
    for run in find_runs([output]):
        record, target = RunFolder(run).record(), KEPT / output.name / run.relative_to(output)
        if record["status"] != "finished" or (target / RECORD).exists():
            continue
        target.mkdir(parents=True, exist_ok=True)
        for name in (CONFIG, NAMES, EVALUATIONS):
            shutil.copy(run / name, target)
        for name in (BEST, LAST) if output.name in SCORED_STUDIES else ():
            _validate(run / name, (target / name).with_suffix(".json"))
        facts = {key: record[key] for key in ("format", "versions", "device", "status", "step")}
        (target / RECORD).write_text(json.dumps(facts) + "\n")  # last, so it marks a whole copy


def measured() -> list[list[Run]]:
    """The kept runs of each preset, one for each seed."""
    seeds = defaultdict(list)
    for path in find_runs([KEPT / name for name in SCORED_STUDIES]):
        seeds[path.parent].append(read_run(path, "eval"))
    return sorted(seeds.values(), key=lambda runs: (runs[0].env, _preset(runs), runs[0].steps[-1]))


def returns(runs: list[Run], checkpoint: str) -> np.ndarray:
    """Each run's mean return under `validate`."""
    files = [(run.path / checkpoint).with_suffix(".json") for run in runs]
    return np.array([json.loads(file.read_text())["mean_reward"] for file in files])


def table(groups: list[list[Run]]) -> str:
    """The scores, as Markdown."""
    lines = [
        "| Preset | Steps | Seeds | Best policy | Final policy | Minutes |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for runs in groups:
        scores = " | ".join(_with_interval(returns(runs, name)) for name in (BEST, LAST))
        minutes = np.mean([run.seconds[-1] for run in runs]) / 60
        lines.append(
            f"| `{_preset(runs)}` | {_steps(runs)} | {len(runs)} | {scores} | {minutes:.1f} |"
        )
    return "\n".join(lines) + "\n"


def preset_scores(groups: list[list[Run]]) -> dict[str, str]:
    """What `presets` shows. Of two measurements, the longer one counts."""
    return {
        _preset(runs): f"{returns(runs, BEST).mean():,.0f} at {_steps(runs)} steps, "
        + ("one seed" if len(runs) == 1 else f"{len(runs)} seeds")
        for runs in groups
    }


def redraw() -> None:
    """Make everything that is published from the kept files."""
    for study in sorted(KEPT.iterdir()):
        figure, _ = report(study, group_by=_GROUP_BY.get(study.name))
        if study.name == "algorithms":  # its runs differ fifty times in length
            for panel in figure.axes:
                panel.set(xscale="log", xlim=(panel.dataLim.x0, panel.dataLim.x1))
                panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.savefig(ROOT / f"docs/figures/{study.name}.png", dpi=110)
    groups = measured()
    PAGE.write_text(_TABLE.sub(table(groups), PAGE.read_text("utf-8")), "utf-8")
    SCORES.write_text(json.dumps(preset_scores(groups), indent=2, sort_keys=True) + "\n")


def _validate(checkpoint: Path, output: Path) -> None:
    episodes = 30 if read_run(checkpoint.parent, "eval").env.startswith("ALE/") else 100
    words = [f"--ckpt_path={checkpoint}", f"--data.eval_episodes={episodes}", f"--output={output}"]
    if status := command(["validate", *words]):
        sys.exit(status)
    scores: dict[str, Any] = json.loads(output.read_text())
    del scores["lengths"]
    scores["rewards"] = np.round(scores["rewards"], 1).tolist()
    output.write_text(json.dumps(scores) + "\n")


def _preset(runs: list[Run]) -> str:
    return runs[0].path.parent.name


def _steps(runs: list[Run]) -> str:
    thousands = round(runs[0].steps[-1] / 1000)
    return f"{thousands}k" if thousands < 1000 else f"{round(thousands / 1000, 1):g}M"


def _with_interval(values: np.ndarray) -> str:
    low, high = interval(values)
    return f"{values.mean():,.0f}" + (f" ({low:,.0f} to {high:,.0f})" if len(values) > 1 else "")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        keep(Path(folder))
    redraw()
