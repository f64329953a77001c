"""A dataset in tables. A row holds readings, and the action that was taken on them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from lightning_rl.datasets.npz_files import inferred_action_space, nested_space
from lightning_rl.datasets.source import DatasetSource, Rows
from lightning_rl.datasets.table_options import TableOptions
from lightning_rl.envs.spaces import SINGLE, Leaves
from lightning_rl.errors import InputError, summary
from lightning_rl.limits import Need, require_memory
from lightning_rl.storage.delimited import row_refusal
from lightning_rl.storage.spreadsheet import ROW, Columns, Kind, Spreadsheet

_ROWS_AT_ONCE = 2**17
_UNEVEN = 0.5
"""The share of the usual time between rows by which one may be early or late."""

_STAND_INS = (-999, -999.25, -999.9, -9999, -9999.9, -32767, -32768, -99999, -999999)
"""What loggers write for a reading that failed."""


class _Log(NamedTuple):
    """One file's rows, in order. Not every row begins a step."""

    path: Path
    columns: Columns
    is_step: np.ndarray
    terminated: np.ndarray


class TableSource(DatasetSource):
    """Opening it reads the files, since only their rows tell how many steps they hold."""

    declares_spaces = False

    def __init__(self, options: TableOptions, costs: Sequence[str] = ()) -> None:
        super().__init__((files := options.files())[0])
        self._options, self._observed, self._cuts = options, options.observations, Counter[str]()
        self.costs, self.action_bounds = list(costs), options.action_bounds
        self._blanks = Counter[str]()
        self.missing = ("reward",) * (options.reward is None)
        try:
            self._logs = [self._log(path) for path in files]
        except InputError as error:
            raise InputError(f"data.dataset: {error}") from error
        self.steps = sum(int(log.is_step.sum()) for log in self._logs)
        cuts = " and ".join(f"{count:,} {what}" for what, count in self._cuts.items() if count)
        self.remarks = f" Episodes are cut at {cuts}." * bool(cuts)
        for name, _ in (+self._blanks).most_common(1):
            self.remarks += f" The most values are missing from {name}."
        self.remarks += " Without `time`, the rows count as evenly spaced and in order." * (
            not options.time
        )
        if not self.steps:
            raise self.refusal(
                f"no two complete rows follow each other in one episode.{self.remarks}"
            )

    @property
    def column_names(self) -> dict[str, Any]:
        parts = {"observations": self._observed, "actions": self._options.actions}
        return {
            key: names.get(SINGLE, names) if len(names) == 1 else names
            for key, names in parts.items()
        }

    def shapes(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        both = (self._observed, self._options.actions)
        observed, taken = ({leaf: (len(names),) for leaf, names in one.items()} for one in both)
        return {**observed}, {**taken}

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        observed = {n: spaces.Box(-np.inf, np.inf, shape) for n, shape in self.shapes()[0].items()}
        taken, first = {}, 0
        for leaf, names in self._options.actions.items():
            if self.action_bounds is None:
                columns = ([log.columns[name][log.is_step] for log in self._logs] for name in names)
                taken[leaf] = inferred_action_space(np.stack([*map(np.concatenate, columns)], 1))
            else:
                taken[leaf] = spaces.Box(
                    *self.action_bounds[:, first : (first := first + len(names))]
                )
        return nested_space({**observed}), nested_space(taken)

    def keep(self, names: Collection[str]) -> None:
        self._observed = {leaf: x for leaf, x in self._observed.items() if leaf in names}

    def has_masks(self) -> bool:
        return False

    def rows(self, needs_ends: bool) -> Iterator[Rows]:
        episodes = 0
        while self._logs:  # each is freed once it has been read
            self._reading, columns, is_step, terminated = self._logs.pop(0)
            for first in range(0, len(is_step), _ROWS_AT_ONCE):
                if not len(at := first + np.flatnonzero(is_step[first : first + _ROWS_AT_ONCE])):
                    continue
                later = at + ~terminated[at]
                obs, next_obs = (_gathered(columns, self._observed, x) for x in (at, later))
                action = _gathered(columns, self._options.actions, at)
                done = terminated[at] | ~is_step[later]
                place = np.stack([episodes + done.cumsum() - done, columns[ROW][at]], 1)
                episodes += int(done.sum())
                reward = self._reward(columns, at, obs, action, next_obs)
                cost = np.stack([columns[key][at] for key in self.costs], 1) if self.costs else None
                yield Rows(obs, action, reward, next_obs, terminated[at], done, place, cost)

    def refusal_at(
        self, place: np.ndarray, what: str, entry: tuple[Any, ...], cause: str
    ) -> InputError:
        leaf, index = entry[0], entry[-1]
        names = (self._options.actions if "action" in what else self._observed).get(leaf)
        column = f" in {names[index if len(entry) > 1 else 0]}" if names else ""
        return InputError(f"data.dataset: {self._reading}, row {place[1]}: {what}{column} {cause}")

    def _reward(self, columns: Columns, at: np.ndarray, *batches: Leaves) -> np.ndarray:
        if not callable(function := self._options.reward):
            return np.zeros(len(at)) if function is None else columns[function][at]
        copies = ({leaf: x.copy() for leaf, x in one.items()} for one in batches)
        try:
            reward = np.asarray(
                function(*(x[SINGLE] if [*x] == [SINGLE] else x for x in copies)), float
            )
        except Exception as error:
            raise InputError(
                f"data.dataset.reward: failed on batches of (obs, action, next_obs), each [step, "
                f"column]: {summary(error)}"
            ) from error
        if reward.shape not in ((len(at),), (len(at), 1)):
            raise InputError(
                f"data.dataset.reward: gave the shape {reward.shape} for {len(at):,} steps. It "
                "takes batches, so read a column as obs[:, 0], and return one number for each step."
            )
        return reward.ravel()

    def _log(self, path: Path) -> _Log:
        # With a space it is the same column under another key, as it may be a reading too.
        options, episode = self._options, self._options.episode and f"{self._options.episode} "
        observed, acted = ([n for names in x.values() for n in names] for x in options[1:3])
        acted += [name for name in (options.reward, options.terminated) if isinstance(name, str)]
        kinds: dict[str, Kind] = dict.fromkeys((*observed, *acted), "reading")
        time, *clock = options.time or [None]
        if time:
            kinds[time] = "time"
        if episode:
            kinds[episode] = "label"
        sheet = Spreadsheet(path, [*kinds, *clock])
        self.costs = [key for key in self.costs if sheet.has(key)]
        kinds.update(dict.fromkeys(self.costs, "reading"))
        size, what = 4 * sheet.rows * (1 + len(kinds)), f"reading {sheet.rows:,} rows"
        require_memory([Need(str(path), what, size, advice="Use fewer rows or columns.")])
        columns = sheet.read(kinds, {time: clock[0]} if clock else {})
        for name in (*observed, *(n for names in options.actions.values() for n in names)):
            _blank_stand_ins(columns[name])
        if options.terminated:  # people mark only the ends
            np.nan_to_num(columns[options.terminated], copy=False)
        self._blanks.update({name.strip(): int(np.isnan(columns[name]).sum()) for name in kinds})
        if time:
            self._put_in_order(sheet, columns, time, episode)
        is_seen, is_whole = _are_known(columns, observed), _are_known(columns, kinds)
        self._cuts["row(s) with a missing value"] += int((~is_whole).sum())
        follows = is_seen[1:].copy()
        if episode:
            follows &= (is_same := np.diff(columns[episode]) == 0)
        if time and len(between := np.diff(columns[time]).astype(np.float32)):
            inside = is_same if episode else np.ones_like(follows)
            usual = np.median(between[inside], overwrite_input=True) if inside.any() else 0
            is_gap = inside & (abs(between - usual) > _UNEVEN * usual)
            self._cuts["gap(s) in time"] += int(is_gap.sum())
            follows &= ~is_gap
        flags = columns.get(options.terminated, np.zeros(len(is_whole), bool))
        for i in np.flatnonzero((flags != 0) & (flags != 1) & is_whole)[:1]:
            cause = f"{options.terminated} should be true or false, but is {flags[i]:g}"
            raise row_refusal(sheet.path, columns[ROW][i], cause)
        is_step = is_whole & ((flags == 1) | np.append(follows, False))
        kept = {name: columns[name] for name in (ROW, *observed, *acted, *self.costs)}
        return _Log(path, kept, is_step, flags == 1)

    def _put_in_order(
        self, sheet: Spreadsheet, columns: Columns, time: str, episode: str | None
    ) -> None:
        """By episode and time, without the rows that lack either, or that repeat another."""
        keys = [time, *filter(None, [episode])]
        if not (is_placed := _are_known(columns, keys)).all():
            self._cuts["row(s) with a missing value"] += int((~is_placed).sum())
            _select(columns, is_placed)
        if (columns[time][1:] > columns[time][:-1]).all() and len(keys) == 1:
            return
        _select(columns, np.argsort(columns[time], kind="stable"))
        if len(keys) > 1:  # episodes go by their beginnings
            _, firsts, which = np.unique(columns[keys[1]], True, True)
            _select(columns, np.argsort(firsts[which], kind="stable"))
        twice = np.flatnonzero(np.all([np.diff(columns[key]) == 0 for key in keys], 0))
        for name, x in columns.items():
            for i in twice[(abs(x[twice] - x[twice + 1]) > 0) & (name != ROW)][:1]:
                raise row_refusal(
                    sheet.path,
                    columns[ROW][i + 1],
                    f"{time} is that of row {columns[ROW][i]}, but {name} differs. Save times with "
                    "their seconds, and in UTC, since summer time repeats an hour. Where the table "
                    "holds several runs, name their column as data.dataset.episode",
                )
            x[twice + 1] = np.fmax(x[twice], x[twice + 1])  # one of them may lack the value
        _select(columns, np.delete(np.arange(len(columns[ROW])), twice))


def _blank_stand_ins(values: np.ndarray) -> None:
    """They are missing values, unless the column's other readings come halfway to them."""
    found = np.isin(values, np.array(_STAND_INS, values.dtype))
    if found.any() and not (values[~found] < values[found].max() / 2).any():
        values[found] = np.nan


def _are_known(columns: Columns, names: Collection[str]) -> np.ndarray:
    known = np.ones(len(columns[ROW]), bool)
    for name in names:
        known &= ~np.isnan(columns[name])
    return known


def _select(columns: Columns, rows: np.ndarray) -> None:
    for name in columns:
        columns[name] = columns[name][rows]


def _gathered(columns: Columns, leaves: dict[str, list[str]], rows: np.ndarray) -> Leaves:
    return {leaf: np.stack([columns[n][rows] for n in names], 1) for leaf, names in leaves.items()}
