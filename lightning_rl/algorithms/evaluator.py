"""The part of a LightningModule that scores its policy."""

import contextlib
import random
import types
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_rl.algorithms.trainer_protocol import host_of
from lightning_rl.data.data_module import EnvDataModule
from lightning_rl.envs.environments import Environments
from lightning_rl.errors import InputError, notice
from lightning_rl.experience.evaluation import Scores, cut_notice, play_episodes, stream_seed
from lightning_rl.experience.games.matches import AbandonedError, Matches
from lightning_rl.experience.rule_policy import Rule
from lightning_rl.policy.policy import Policy


class Evaluator(LightningModule):
    """A policy under Lightning's validation loop. It needs no learner.

    Attributes:
        scores: The latest evaluation, or None if a signal cut it short.
        baseline: A rule that is scored in place of a policy.
        scenario_scores: Those of each of `data.eval_scenarios`, and against each opponent.
        rating: The latest among the run's earlier selves, in self-play.
        teammates: In a game with several policies, the modules that hold the further ones.
    """

    policy: Policy

    def __init__(self, policy: Policy | None = None) -> None:
        super().__init__()
        if policy is not None:
            self.policy = policy
        self.scores: Scores | None = None
        self.baseline: Rule | None = None
        self.scenario_scores: dict[str, Scores] = {}
        self.rating: float | None = None
        self.teammates: list[Self] = []
        self._said_cut = self._said_even = False

    @property
    def team(self) -> list[Self]:
        """This module, and its teammates."""
        return [self, *self.teammates]

    def matches(self, envs: Environments, data: EnvDataModule, *options: Any) -> Matches:
        """The games of its team. `options` are the episodes, the seed, the cap and `on_step`."""
        team, (episodes, seed, *rest) = self.baseline or [one.policy for one in self.team], options
        return Matches(team, envs, data.game, episodes, seed, data.eval_deterministic, *rest)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning notes its hook's name some twenty times in a batch, and a module's way is slow.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        elif isinstance(value, nn.Module) and _would_hide(type(self), name):
            raise InputError(
                f"self.{name}: belongs to the base class. Give the module another name."
            )
        else:
            super().__setattr__(name, value)

    def validation_step(self, episodes: int, batch_idx: int) -> None:
        """Play the evaluation's episodes, and then the same ones in each scenario."""
        host = host_of(self.trainer)
        found: dict[str | None, Scores] = {}
        self.scores, self.scenario_scores, self.rating = None, {}, None
        for scenario in (None, *host.datamodule.scenarios):
            if (scores := self._play(episodes, scenario)) is None:
                return host.abandon_evaluation()
            found |= scores if scenario is None else {scenario: scores[None]}
        self.scores = found.pop(None)
        self.scenario_scores = {str(name): scores for name, scores in found.items()}
        return self.log_dict(self.eval_metrics())

    def eval_metrics(self) -> dict[str, float]:
        """The latest evaluation's figures, by their tags."""
        named = {f"eval/{name}": scores for name, scores in self.scenario_scores.items()}
        return ({} if self.rating is None else {"eval/rating": self.rating}) | {
            f"{prefix}/{name}": value
            for prefix, scores in {"eval": self.scores, **named}.items()
            for name, value in (scores.summary() if scores else {}).items()
        }

    def _play(self, episodes: int, scenario: str | None) -> dict[str | None, Scores] | None:
        """Each rank plays its share. Training's random streams are left alone."""
        trainer, host = self.trainer, host_of(self.trainer)
        data = host.datamodule
        seed = host.seed if data.eval_seed is None else data.eval_seed
        seed = stream_seed("evaluation" if trainer.state.fn == "fit" else "validation", seed)
        rank, ranks = trainer.global_rank, trainer.world_size
        share = range(episodes * rank // ranks, episodes * (rank + 1) // ranks)
        afterwards = stream_seed("training", host.seed, rank, trainer.global_step)
        with (
            own_random_streams(seed),
            torch.autocast(self.device.type, enabled=False),
            data.evaluating(afterwards, scenario) as envs,
        ):
            if envs.roster is not None:
                matches = self.matches(
                    envs, data, share, seed, data.eval_cap, host.on_evaluation_step
                )
                return self._play_games(matches, scenario == [None, *data.scenarios][-1])
            acting, greedy = self.baseline or self.policy, data.eval_deterministic
            mine = play_episodes(
                acting, envs, share, seed, greedy, data.eval_cap, host.on_evaluation_step
            )
        whole = [share for share in host.ranks.gather(mine) if share is not None]
        if len(whole) < ranks:
            return None
        scores = sum(whole, Scores())
        self._say_if_cut(scores)
        return {None: scores}

    def _play_games(self, matches: Matches, is_last: bool) -> dict[str | None, Scores] | None:
        """The rating comes last, so that an abandoned evaluation leaves the ladder as it was."""
        data = host_of(self.trainer).datamodule
        try:
            found = matches.all_scores()
            if is_last and self.trainer.state.fn == "fit" and data.league is not None:
                self.rating = replace(matches, envs=data.open_evaluation()).rating(data.league)
        except AbandonedError:
            return None
        self._say_if_cut(main := found[None])
        spread = any(np.any(returns) for returns in main.agents.values())
        if spread and not np.any(main.rewards) and not (data.game.rivals or self._said_even):
            self._said_even = True
            notice(
                "The agents' returns cancel, so their mean cannot tell a good policy from a bad "
                "one. Set data.self_play: true, which scores it against random moves and its past."
            )
        return found

    def _say_if_cut(self, scores: Scores) -> None:
        if scores.cut and not self._said_cut and self.trainer.is_global_zero:
            notice(cut_notice(scores, "data.eval_max_steps"))
            self._said_cut = True

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning's `log`. It cannot infer a batch size from a rollout, so that is 1."""
        super().log(name, value, *args, **{**kwargs, "batch_size": kwargs.get("batch_size") or 1})


def _would_hide(cls: type, name: str) -> bool:
    """Whether a method or a property would be found in place of a module of that name."""
    return isinstance(getattr(cls, name, None), property | types.FunctionType)


@contextlib.contextmanager
def own_random_streams(seed: int) -> Iterator[None]:
    """Seed the global generators for a block and put them back, as an environment may use them."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
