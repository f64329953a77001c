"""Slurm, however its tasks were asked for."""

from lightning.fabric.plugins.environments import SLURMEnvironment


class AnyTaskCount(SLURMEnvironment):
    """Lightning's constructor refuses a plain `--ntasks`, and has no option that allows it."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass
