"""Learning from recorded Hopper episodes: `python -m benchmarks.offline FOLDER [PART ...]`.

The parts are `cloning`, `rebrac`, `demonstrations` and `finetuning`. Each prints its figures for
seeds 0 to 2. Run again, it goes on where it was.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lightning_rl.cli.main import main
from lightning_rl.storage.tables import EVALUATIONS, read_columns

TEACHER = Path(__file__).with_name("teacher.ckpt")
"""A policy of `ppo_hopper`. It stays as it is when the pretrained ones are replaced."""

SEEDS = (0, 1, 2)
RECORDING_SEED = 100
"""Another than those of the runs, so that no score is taken on the recorded episodes."""

GOAL = 2_500
_SAMPLED = "--data.eval_deterministic=false"
_OFFLINE = ("--data.env=Hopper-v5", "--data.eval_episodes=5")
_SMALL_REBRAC = (
    *("--model=ReBRAC", "--model.net_arch=[128, 128]", "--model.batch_size=256"),
    *("--model.tau=0.02", "--data.normalize_reward=false", "--trainer.max_steps=30_000"),
)
_RAW_BC = ("--model=BC", "--data.normalize_obs=false", "--trainer.max_steps=10_000")
_UNTIL_GOAL = {
    "class_path": "EarlyStopping",
    "init_args": {
        "monitor": "eval/mean_reward",
        "mode": "max",
        "patience": 1_000,
        "stopping_threshold": GOAL,
    },
}


def command(*words: object) -> None:
    """Run a command, and end with it if it fails."""
    if status := main([str(word) for word in words]):
        sys.exit(status)


def fit(folder: Path, seed: int, *settings: str) -> Path:
    """One run on one thread."""
    run = folder / f"seed_{seed}"
    command(
        "fit", *settings, f"--run_dir={run}", f"--seed_everything={seed}", "--trainer.threads=1"
    )
    return run


def recorded(folder: Path, policy: Path, episodes: int, *settings: str) -> str:
    """The flag that names a dataset, which is recorded first if it is not there."""
    if not folder.exists():
        chosen = (f"--episodes={episodes}", f"--seed_everything={RECORDING_SEED}")
        command("record", f"--ckpt_path={policy}", *chosen, *settings, f"--output={folder}")
    return f"--data.dataset={folder}"


def score(checkpoint: Path, output: Path, *settings: str) -> int:
    """The mean return of `validate` over 30 episodes."""
    if not output.exists():
        words = (f"--ckpt_path={checkpoint}", "--data.eval_episodes=30", *settings)
        command("validate", *words, f"--output={output}")
    return round(json.loads(output.read_text())["mean_reward"])


def final_scores(folder: Path, *settings: str) -> list[int]:
    """Of each seed's last policy, since offline learning has no environment to choose one in."""
    runs = [fit(folder, seed, *_OFFLINE, *settings) for seed in SEEDS]
    return [score(run / "last.ckpt", run / "score.json") for run in runs]


def cloning(out: Path) -> dict[str, object]:
    """BC with its defaults, from 50 episodes of the teacher."""
    demos = recorded(out / "expert", TEACHER, 50)
    clones = final_scores(out / "bc_expert", "--model=BC", demos, "--trainer.max_steps=20_000")
    return {"teacher": score(TEACHER, out / "teacher.json"), "BC": clones}


def rebrac(out: Path) -> dict[str, object]:
    """ReBRAC and BC, from the sampled actions of a PPO that is stopped early."""
    early = ("--config=ppo_hopper.yaml", "--trainer.max_steps=200_000")
    policy = fit(out / "mediocre", RECORDING_SEED, *early) / "last.ckpt"
    data = recorded(out / "noisy", policy, 300, _SAMPLED)
    return {
        "as recorded": score(policy, out / "noisy.json", _SAMPLED, "--seed_everything=0"),
        "without its noise": score(policy, out / "mediocre.json", "--seed_everything=0"),
        "ReBRAC": final_scores(out / "rebrac", *_SMALL_REBRAC, data),
        "BC": final_scores(out / "bc_noisy", *_RAW_BC, data),
    }


def demonstrations(out: Path) -> dict[str, object]:
    """The steps after which an evaluation of `small_sac.yaml` first reaches the goal."""
    shared: tuple[str, ...] = (
        f"--config={Path(__file__).with_name('small_sac.yaml')}",
        "--trainer.val_check_interval=5_000",
    )
    shared += (f"--trainer.callbacks+={json.dumps(_UNTIL_GOAL)}",)
    variants = {"with": [recorded(out / "sampled", TEACHER, 50, _SAMPLED)], "without": []}
    return {
        name: [
            int(
                read_columns(fit(out / f"sac_{name}", seed, *shared, *own) / EVALUATIONS)["step"][
                    -1
                ]
            )
            for seed in SEEDS
        ]
        for name, own in variants.items()
    }


def finetuning(out: Path) -> dict[str, object]:
    """The first, the lowest and the last evaluation of PPO from a clone, in 100k steps."""
    demos, found = recorded(out / "sampled", TEACHER, 50, _SAMPLED), {}
    for seed in SEEDS:
        cloned = ("--model=BC", *_OFFLINE, demos)
        clone = fit(out / "bc_sampled", seed, *cloned, "--trainer.max_steps=10_000")
        configs = ("--config=ppo_hopper.yaml", "--config=finetune_ppo.yaml", f"--init_from={clone}")
        length = ("--trainer.max_steps=100_000", "--trainer.val_check_interval=8_192")
        run = fit(out / "ppo", seed, *configs, *length, "--data.eval_episodes=5")
        scores = read_columns(run / EVALUATIONS)["mean_reward"]
        found[f"seed {seed}"] = np.round([scores[0], scores.min(), scores[-1]]).tolist()
    return dict(found)


PARTS: dict[str, Callable[[Path], dict[str, object]]] = {
    part.__name__: part for part in (cloning, rebrac, demonstrations, finetuning)
}

if __name__ == "__main__":
    for name in sys.argv[2:] or PARTS:
        print(f"{name}: {PARTS[name](Path(sys.argv[1]))}", flush=True)
