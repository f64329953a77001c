"""The cheapest run that has episodes, evaluations and checkpoints."""

import json
from pathlib import Path

from tests.runs import small, train
from tests.toys import Toy


class Reach(Toy):
    """Pays the action itself, so that every policy has a score of its own."""

    def pay(self, action):
        return float(action.sum())


def fit(steps, *callbacks, data=None, name="A2C", **options):
    """A2C learns from 5 steps at a time, and is evaluated after every 10."""
    options = {"val_check_interval": 10, "run_dir": "run", "callbacks": list(callbacks), **options}
    data = {"eval_episodes": 1, "resume_env": "replay", **(data or {})}
    return train(small(name, learning_rate=0.01), Reach, steps, data, **options)


def record(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())


def saved_in(folder):
    return sorted(path.name for path in Path(folder).glob("*.ckpt"))
