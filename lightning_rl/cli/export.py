"""usage: lightning-rl export --ckpt_path PATH --output FILE

Write a policy as one file that runs without this package. It takes one step of the environment's
own observation, and gives the environment's own action.

  --ckpt_path PATH      A checkpoint, or a run folder for its best.ckpt
  --output FILE         A .onnx file, or a .pt2 file for torch.export
  --agent NAME          In a game, whose policy
  --model.encoder NAME  The custom encoder, named again; likewise actor_network and memory
  --config FILE         Settings, such as the run's config.yaml
  --trust_checkpoint    Import the code that the checkpoint names.
"""

from lightning_rl.cli.flags import parse_flags
from lightning_rl.config import merging, unknown_names


def run(words: list[str]) -> None:
    """The `export` command."""
    options = {"ckpt_path": None, "output": None, "agent": None, "trust_checkpoint": False}
    flags = parse_flags(words, options, ("config", "model"))
    source, output = flags.required("ckpt_path"), flags.required("output")
    assignments = flags.assignments()

    from lightning_rl.deploy.exporting import export_saved
    from lightning_rl.policy.loading import agents_policy
    from lightning_rl.storage.checkpoint import SECTION, locate, read_checkpoint

    checkpoint = read_checkpoint(path := locate(source))
    model = merging.merge(assignments)["model"]
    named = {"class_path": model["class_path"], **model["init_args"]}
    policy = agents_policy(
        checkpoint, path, flags.options["trust_checkpoint"], named, flags.options["agent"]
    )
    unknown_names.say_unused(checkpoint[SECTION], assignments)
    difference = export_saved(policy, output, checkpoint[SECTION]["settings"]["data"], path)
    print(f"Wrote {output}. It matches predict within {difference:.1g}.")
