"""Reading and writing Minari's datasets (minari.farama.org)."""

import contextlib
import functools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec as Registration

from lightning_rl.datasets.source import DatasetSource, Rows
from lightning_rl.envs.masks import MASK_KEY
from lightning_rl.envs.spaces import MASK, Layout, Leaves, nest
from lightning_rl.envs.spec import PREPROCESSING, EnvSpec
from lightning_rl.errors import InputError, first_line, require
from lightning_rl.storage.atomic import writing

_METADATA = "metadata.json"
_OWN_KEY, _ID_KEY = "lightning_rl_preprocessing", "lightning_rl_env_id"
_PARTIAL = ".*.partial"


class RecordedEpisode(NamedTuple):
    """One episode. The observations have one row more than the rest."""

    seed: int
    obs: Leaves
    action: Leaves
    reward: np.ndarray
    terminated: bool


class MinariSource(DatasetSource):
    """Its environment is never built, because that would import what the dataset names."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        folder = path if (path / _METADATA).is_file() else path / "data"
        if not (folder / _METADATA).is_file():
            raise self.refusal(f"is no Minari dataset, since it has no data/{_METADATA}.")
        storage = _storage_class()
        with self._reading("its description"):
            metadata = storage.read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise ValueError("it does not state its spaces")
            self._storage = storage.read(folder)
            self.steps, self._episodes = int(metadata["total_steps"]), metadata["total_episodes"]
            if recorded := metadata.get(_OWN_KEY):  # no other setting may come from a dataset
                self.preprocessing = {
                    key: recorded[key] for key in PREPROCESSING if key in recorded
                }
            named = metadata.get(_ID_KEY) or json.loads(metadata.get("env_spec") or "{}").get("id")
        self.env_id = named and str(named)
        self._kept: Collection[str] | None = None

    @functools.cached_property
    def _layouts(self) -> tuple[Layout, Layout]:
        observed, actions = self.spaces()
        return Layout(observed, self._kept), Layout(actions)

    def keep(self, names: Collection[str]) -> None:
        self._kept = names
        vars(self).pop("_layouts", None)

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self._storage.observation_space, self._storage.action_space

    def shapes(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        obs, action = ({leaf.name: leaf.shape for leaf in one.leaves} for one in self._layouts)
        return obs, action

    def has_masks(self) -> bool:
        return MASK in next(self.rows(needs_ends=False)).obs

    def rows(self, needs_ends: bool) -> Iterator[Rows]:
        episodes, steps, any_ends = self._storage.get_episodes(range(self._episodes)), 0, False
        for number in range(self._episodes):
            with self._reading(f"episode {number}"):
                rows = self._checked(number, episode := next(episodes))
            any_ends |= bool(rows.terminated.any() or np.any(episode["truncations"]))
            if (steps := steps + len(rows.reward)) > self.steps:
                break
            yield rows
        if steps != self.steps:
            raise self.refusal(f"its episodes do not hold the {self.steps:,} steps that it states.")
        if needs_ends and not any_ends:
            raise self.no_ends()

    def _checked(self, number: int, episode: dict[str, Any]) -> Rows:
        obs, action = (
            {leaf.name: np.asarray(leaf.find(episode[key])) for leaf in layout.leaves}
            for key, layout in zip(("observations", "actions"), self._layouts, strict=True)
        )
        if (masks := (episode.get("infos") or {}).get(MASK_KEY)) is not None:
            obs[MASK] = np.asarray(masks)
        reward, terminated, truncated = (
            np.ravel(episode[key]) for key in ("rewards", "terminations", "truncations")
        )
        steps = len(reward)
        lengths = [("observations", len(x), steps + 1) for x in obs.values()]
        lengths += [("actions", len(x), steps) for x in action.values()]
        lengths += [
            ("terminations", len(terminated), steps),
            ("truncations", len(truncated), steps),
        ]
        for name, length, wanted in lengths:
            if length != wanted:
                raise self.refusal(
                    f"episode {number}: the columns differ in length. Its {steps:,} rewards need "
                    f"{wanted:,} {name}, but it has {length:,}."
                )
        done = (terminated != 0) | (truncated != 0)
        done[-1] = True
        place = np.stack([np.full(steps, number), np.arange(steps)], 1)
        before, after = ({n: x[i : steps + i] for n, x in obs.items()} for i in (0, 1))
        return Rows(before, action, reward, after, terminated != 0, done, place)

    @contextlib.contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error) is InputError:
                raise
            advice = "" if isinstance(error, ImportError) else " It is cut short or damaged."
            raise self.refusal(f"{part} cannot be read ({first_line(error)}).{advice}") from error


def local_dataset(name: str) -> Path | None:
    """The folder in which Minari keeps the dataset with this id, if it has one."""
    if not re.search(r"-v\d+$", name):
        return None
    folder: Path = _minari("minari.storage.datasets_root_dir").get_dataset_path(name)
    return folder if folder.is_dir() else None


@contextlib.contextmanager
def minari_writer(
    folder: Path,
    spaces: tuple[Space[Any], Space[Any]],
    registration: Registration | None,
    spec: EnvSpec,
) -> Iterator[Callable[[Sequence[RecordedEpisode]], None]]:
    """A function that appends episodes. The dataset appears in `folder` once it is whole."""
    if folder.exists() and (folder.is_file() or {*folder.iterdir()} - {*folder.glob(_PARTIAL)}):
        raise InputError(f"--output: {folder} exists already. Choose a new folder, or delete it.")
    for key in (name for space in spaces for name in Layout(space).spaces if "/" in name):
        raise InputError(f"data.env: Minari cannot store the key {key!r}. Rename it without a /.")
    storage_class, name = _storage_class(), re.sub(r"[^\w-]", "_", folder.resolve().name)
    buffer = _minari("minari.data_collector").EpisodeBuffer

    def require_free() -> None:
        if (folder / "data").exists():
            raise InputError(f"--output: another recording has filled {folder}. Choose a new one.")

    def append(episodes: Sequence[RecordedEpisode]) -> None:
        require_free()
        with writing(folder):
            storage.update_episodes([buffer(**_fields(one, *spaces)) for one in episodes])

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(".partial", ".", folder.absolute()))  # Minari needs that
    try:
        with writing(folder):
            storage = storage_class.new(
                partial / "data", *spaces, registration, jpeg_encoding=False
            )
            storage.update_metadata(
                {
                    "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
                    "minari_version": _minari().__version__,
                    _OWN_KEY: spec.preprocessing,
                    _ID_KEY: spec.env_id,
                }
            )
        yield append
        require_free()
        with writing(folder):
            (partial / "data").rename(folder / "data")
        for left in folder.glob(_PARTIAL):  # by a recording that was killed, too
            shutil.rmtree(left, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.rmdir()  # if it is empty, after a failure


def _fields(episode: RecordedEpisode, *spaces: Space[Any]) -> dict[str, Any]:
    obs, action = (
        nest(space, (found[one.name].astype(one.space.dtype) for one in Layout(space).leaves))
        for space, found in zip(spaces, (episode.obs, episode.action), strict=True)
    )
    is_last = np.arange(len(episode.reward)) == len(episode.reward) - 1
    return {
        "observations": obs,
        "actions": action,
        "rewards": episode.reward,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
        "infos": {MASK_KEY: episode.obs[MASK]} if MASK in episode.obs else {},
        "seed": episode.seed,
    }


def _minari(module: str = "minari") -> Any:
    return require(module, "A Minari dataset", "offline", "minari[hdf5]")


def _storage_class() -> Any:
    require("h5py", "A Minari dataset", "offline")
    return _minari("minari.dataset.minari_storage").MinariStorage
