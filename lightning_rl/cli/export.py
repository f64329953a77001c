"""usage: lightning-rl export --ckpt_path PATH --output FILE

Write a policy as one file that runs without this package, and check it against predict.

  --ckpt_path PATH      A checkpoint, or a run folder for its best.ckpt
  --output FILE         A .onnx file, or a .pt2 file for torch.export
  --model.encoder NAME  The custom encoder, named again
  --config FILE         Settings, such as the run's config.yaml
  --trust_checkpoint    Import the code that the checkpoint names.
"""

from lightning_rl.cli.flags import parse_flags
from lightning_rl.settings import layers


def run(words: list[str]) -> None:
    """The `export` command."""
    options = {"ckpt_path": None, "output": None, "trust_checkpoint": False}
    flags = parse_flags(words, options, ("config", "model"))
    source, output = flags.required("ckpt_path"), flags.required("output")
    model = layers.merge(flags.assignments())["model"]["init_args"]

    from lightning_rl import export, load_policy

    trusted = flags.options["trust_checkpoint"]
    policy = load_policy(source, "cpu", trusted, model.get("encoder"), model.get("activation"))
    print(f"Wrote {output}. It matches predict within {export(policy, output):.1g}.")
