"""The metric that chooses `best.ckpt`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.errors import InputError
from lightning_rl.storage.tables import EPISODE_TAGS, HELD_OUT_LOSS
from lightning_rl.text import shown_score
from lightning_rl.validation import Mode, checked, completed, suggestion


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
        fields = completed("trainer.monitor", given, dict.fromkeys(cls._fields))
        usual = "min" if fields["metric"] == HELD_OUT_LOSS else "max"
        mode = checked("trainer.monitor.mode", fields["mode"] or usual, Mode)
        return cls(None if fields["metric"] is None else str(fields["metric"]), mode)

    def for_run(self, data: EnvDataModule, held_out_tags: Sequence[str]) -> "Monitor":
        """The one that counts in a run. A metric that the run can never log is refused."""
        known = [*EPISODE_TAGS, *(f"info/{key}" for key in data.log_info)] if data.envs else []
        known += held_out_tags
        known += data.eval_tags if data.eval_envs is not None else []
        if self.metric is not None and self.metric not in known:
            is_off = self.metric in data.eval_tags
            advice = " Evaluation is off." if is_off else suggestion(self.metric, known)
            raise InputError(
                f"trainer.monitor: {self.metric} is never logged.{advice} It can be one of "
                f"{', '.join(known)}, and data.log_info adds more."
            )
        if self.metric is None and "eval/rating" in known:
            return Monitor("eval/rating")
        has_only_loss = self.metric is None and known == [HELD_OUT_LOSS]
        return Monitor(HELD_OUT_LOSS, "min") if has_only_loss else self

    def beats(self, score: float, best: float) -> bool:
        """Whether a later `score` is at least as good. Of equals, the most trained is kept."""
        return score >= best if self.mode == "max" else score <= best

    def shown(self, score: float) -> str:
        """A score with its name."""
        return (
            f"mean return: {shown_score(score)}"
            if self.metric is None
            else f"{self.metric}: {score:.4g}"
        )
