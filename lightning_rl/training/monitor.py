"""The metric that chooses `best.ckpt`."""

from typing import Any, NamedTuple

from lightning_rl import checks
from lightning_rl.data.module import EnvDataModule
from lightning_rl.errors import InputError
from lightning_rl.runs.tables import EPISODE_TAGS


class Monitor(NamedTuple):
    """The `trainer.monitor` setting.

    Attributes:
        metric: A tag. None stands for the mean return of evaluation, or without it of training.
        mode: `max` or `min`.
    """

    metric: str | None = None
    mode: str = "max"

    @classmethod
    def from_setting(cls, setting: Any) -> "Monitor":
        """From a tag, or `{metric, mode}`."""
        given = {"metric": setting} if isinstance(setting, str | None) else setting
        fields = checks.options("trainer.monitor", given, cls()._asdict())
        mode = checks.choice("trainer.monitor.mode", fields["mode"], ("max", "min"))
        return cls(None if fields["metric"] is None else str(fields["metric"]), mode)

    def check(self, data: EnvDataModule) -> None:
        """Refuse a metric that this run can never log."""
        known = [*EPISODE_TAGS, *(f"info/{key}" for key in data.log_info)]
        known += data.eval_tags if data.eval_envs is not None else []
        if self.metric is not None and self.metric not in known:
            is_off = self.metric in data.eval_tags
            advice = " Evaluation is off." if is_off else checks.suggestion(self.metric, known)
            raise InputError(
                f"trainer.monitor: {self.metric} is never logged.{advice} It can be one of "
                f"{', '.join(known)}, and data.log_info adds more."
            )

    def beats(self, score: float, best: float) -> bool:
        """Whether `score` is the better one."""
        return score > best if self.mode == "max" else score < best

    def shown(self, score: float) -> str:
        """A score with its name."""
        return f"mean return: {score:.1f}" if self.metric is None else f"{self.metric}: {score:.4g}"
