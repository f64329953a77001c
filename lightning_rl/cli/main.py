"""Dispatch, and the exit status: 0 done, 1 failed, 2 bad input, 128 + N saved after signal N."""

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from lightning_rl import __version__
from lightning_rl.cli.printing import print_any_text
from lightning_rl.errors import InputError, RunError, summary
from lightning_rl.validation import suggestion

COMMANDS = {
    "fit": "Train, or resume a run",
    "check": "Try an environment, and say what would keep a policy from learning",
    "validate": "Score a checkpoint on new episodes",
    "play": "Watch a policy, in a window or as a video",
    "record": "Write the episodes of a policy or a rule as a dataset",
    "convert": "Bring in a Stable-Baselines3 model, or settings from the RL Zoo",
    "export": "Write a policy as ONNX or a torch.export program",
    "study": "Run seeds, grids and variants",
    "tune": "Search for settings with Optuna",
    "report": "Draw learning curves and tabulate results",
    "presets": "List the bundled configs",
}


def usage() -> str:
    """The top-level help."""
    listing = "".join(f"  {name:10}{summary}\n" for name, summary in COMMANDS.items())
    return (
        f"usage: lightning-rl COMMAND [options]\n\n{listing}\n"
        "Try: lightning-rl fit --config sac_pendulum.yaml\n"
        "`lightning-rl COMMAND --help` describes a command."
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    print_any_text()
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or words[0] in ("-h", "--help", "--version"):
        print(f"lightning_rl {__version__}" if words == ["--version"] else usage())
        return 0 if words else 2
    try:
        if words[0] not in COMMANDS:
            advice = suggestion(words[0], COMMANDS) or f" Use one of {', '.join(COMMANDS)}."
            raise InputError(f"{words[0]} is not a command.{advice}")
        command = importlib.import_module(f"lightning_rl.cli.{words[0]}")
        # With a model named, `fit` describes that model's settings.
        if {"-h", "--help"} & set(words) and (words[0] != "fit" or len(words) == 2):
            print(command.__doc__)
            return 0
        status: int | None = command.run(words[1:])
        return status or 0
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except InputError as error:
        status, message = 2, f"error: {error}"
    except KeyboardInterrupt:
        status, message = 128 + signal.SIGINT, ""
    except SystemExit as error:
        status, message = error.code if isinstance(error.code, int) else 1, ""
    except BrokenPipeError as error:  # the command was cut short, whoever closed the pipe
        with contextlib.suppress(BrokenPipeError):
            print(f"error: {summary(error)}", file=sys.stderr, flush=True)
        for stream in (sys.stdout, sys.stderr):  # Python's last flush would fail again
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 1
    # All ranks reach these endings together. The first speaks for them, because Lightning's
    # launcher kills it as soon as another exits with a failure.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return 0
    if message:
        print(message, file=sys.stderr)
    return status
