"""usage: lightning-rl presets

List the bundled configs, with their measured returns. Games have other measures, in the manual.
"""

from lightning_rl.cli.flags import parse_flags
from lightning_rl.config import merging, presets
from lightning_rl.config.config_file import read_config


def run(words: list[str]) -> None:
    """The `presets` command."""
    parse_flags(words, {})
    scores = read_config(presets.FOLDER / "scores.json")
    rows = [("preset", "environment", "steps", "score")]
    layered = []
    for path in sorted(presets.FOLDER.glob("*.yaml")):
        settings = merging.merge(merging.from_file(path))
        if env := settings["data"].get("env"):
            steps = f"{settings['trainer']['max_steps']:,}"
            rows.append((path.name, env, steps, scores.get(path.stem, "-")))
        else:
            layered.append(path.name)
    for name, env, steps, score in rows:
        print(f"{name:30}{env:18}{steps:>11}  {score}")
    print(f"\nLayers, to give as a second --config: {', '.join(layered)}")
