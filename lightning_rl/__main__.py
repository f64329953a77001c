"""`python -m lightning_rl`."""

import sys

from lightning_rl.process_state import forget_working_folder

if __name__ == "__main__":
    forget_working_folder()
    from lightning_rl.cli.main import main

    sys.exit(main())
