"""From a study's file to its cells."""

import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_rl.config import merging
from lightning_rl.config.merging import Assignment
from lightning_rl.config.presets import find_config
from lightning_rl.errors import InputError
from lightning_rl.storage.run_folder import safe_name, system_name
from lightning_rl.validation import Whole, checked, completed

MAX_CELLS = 10_000
_VARIANT_KEYS = {"base": None, "seeds": [0], "set": None, "grid": None}


@dataclass(frozen=True)
class Cell:
    """One run of a study.

    Attributes:
        folder: Relative to the study's output. It is named after what sets the cell apart.
        variant: The name for legends, if the study has variants.
        shared: Its settings, but for the seed.
    """

    folder: Path
    variant: str | None
    shared: tuple[Assignment, ...]
    seed: int

    @property
    def assignments(self) -> list[Assignment]:
        """All its settings."""
        return [*self.shared, Assignment("seed_everything", self.seed)]


def plan_study(config: Mapping[str, Any], path: Path) -> list[Cell]:
    """Every combination of variant, grid point and seed. `path` is the file that `config` is in."""
    top = completed("study", config, {**_VARIANT_KEYS, "variants": None})
    variants = mapping("variants", top.pop("variants")) or {None: {}}
    pieces = [
        (name, piece)
        for name, given in variants.items()
        for piece in (given if isinstance(given, list) and given else [given])
    ]
    cells: list[Cell] = []
    first_piece: dict[tuple[Any, Any], int] = {}
    for number, (name, given) in enumerate(pieces):
        own = completed(f"variants.{name}", given or {}, dict.fromkeys(_VARIANT_KEYS))
        bases = own["base"] or top["base"]
        settings = [
            one for part in (top, own) for one in assignments_in(mapping("set", part["set"]), path)
        ]
        fixed = {one.key for one in assignments_in(mapping("set", own["set"]), path)}
        inherited = {k: v for k, v in mapping("grid", top["grid"]).items() if k not in fixed}
        grid = {**inherited, **mapping("grid", own["grid"])}
        for key, values in grid.items():
            if not isinstance(values, list) or not values:
                raise InputError(f"grid.{key}: expected a list of values, got {values!r}.")
        seeds = checked_seeds(top["seeds"] if own["seeds"] is None else own["seeds"])
        count = len(seeds) * math.prod(map(len, grid.values()))
        if len(cells) + count * (len(bases) if isinstance(bases, list) else 1) > MAX_CELLS:
            raise InputError(f"grid: a study may have at most {MAX_CELLS:,} cells.")
        label = None if name is None else str(name)
        several = isinstance(bases, list) or isinstance(variants[name], list)
        bases = bases if isinstance(bases, list) else [bases]
        read = [(base, base_settings(base, path)) for base in bases]
        for (base, from_base), *values in itertools.product(read, *grid.values()):
            point = dict(zip(grid, values, strict=True))
            shared = (*from_base, *settings, *assignments_in(point, path))
            parts = [label, Path(base).stem if several and base else None]
            if first_piece.setdefault((label, parts[1]), number) != number:
                point = {**mapping("set", own["set"]), **point}  # the base alone would not tell
            parts += [
                f"{str(key).rpartition('.')[2]}={shown(value)}" for key, value in point.items()
            ]
            folder = Path(*(_folder_name(part) for part in parts if part is not None))
            cells += [Cell(folder / f"seed_{seed}", label, shared, seed) for seed in seeds]
    if not cells:
        raise InputError("base: the list is empty. Name a config file or a preset.")
    seen: set[str] = set()
    for cell in cells:
        if str(cell.folder).lower() in seen:
            raise InputError(f"grid: two cells would both be {cell.folder}. Remove the repeat.")
        seen.add(str(cell.folder).lower())
    return cells


def base_settings(base: Any, path: Path) -> list[Assignment]:
    """The settings of `base`: a file beside the study's, or a preset."""
    if base is None:
        return []
    if not isinstance(base, str):
        raise InputError(f"base: expected a config file or a preset, got {base!r}.")
    return merging.from_file(find_config(system_name(base), path.parent))


def assignments_in(settings: Mapping[str, Any], path: Path) -> list[Assignment]:
    """Settings that a study gives to its cells."""
    found = merging.from_mapping(settings, str(path), path.parent)
    for one in found:
        if one.key in ("seed_everything", "run_dir", "ckpt_path"):
            raise InputError(f"{one.key}: is chosen for each cell. Use `seeds` and --output.")
    return found


def checked_seeds(seeds: Any) -> list[int]:
    """A list of different seeds."""
    if not isinstance(seeds, list) or not seeds:
        raise InputError(f"seeds: expected a list such as [0, 1, 2], got {seeds!r}.")
    found = [checked("seeds", seed, Whole) for seed in seeds]
    if len(set(found)) < len(found):
        raise InputError(f"seeds: {seeds} repeats a seed.")
    return found


def mapping(name: str, value: Any) -> dict[Any, Any]:
    """An optional section of `key: value` lines."""
    if not isinstance(value, Mapping | None):
        raise InputError(f"{name}: expected `key: value` lines, got {value!r}.")
    return dict(value or {})


def shown(value: Any) -> str:
    """A setting's value in few characters."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False).replace('"', "")


def _folder_name(text: str) -> str:
    """A name that had to be altered gets a digest, so that two never meet."""
    name = safe_name(text)
    is_altered = name != system_name(text)
    return f"{name}-{hashlib.sha256(text.encode()).hexdigest()[:6]}" if is_altered else name
