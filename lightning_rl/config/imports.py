"""Between Python objects and the names that configs give them."""

import glob
import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_rl.config.placeholders import PLACEHOLDER, placeholder_for
from lightning_rl.config.trust import permit_import
from lightning_rl.errors import InputError, summary
from lightning_rl.paths import user_path
from lightning_rl.validation import completed, suggestion

ComponentLike = str | dict[str, Any] | type
"""A name, a class, or `{class_path, init_args}`."""

_FROM_FILE = "__lightning_rl_file__"


def resolve(setting: str, name: str, home: str | None = None) -> Any:
    """Import `package.module:Name`, `path/to/file.py:Name` or `package.module.Name`.

    A bare name is looked up in the module `home`, in any letter case.
    """
    if PLACEHOLDER.fullmatch(name):
        raise InputError(
            f"{setting}: the run was given a Python object here, which a file cannot hold. "
            "Name it again, as package.module:Name or path/to/file.py:Name."
        )
    source, _, attribute = name.rpartition(":" if ":" in name else ".")
    if not source and home:
        permit_import(setting, name)
        module = importlib.import_module(home)
        known = [entry for entry in dir(module) if entry[0].isupper()]
        attribute = next((entry for entry in known if entry.lower() == name.lower()), name)
    elif not source or attribute == "py":
        raise InputError(
            f"{setting}: expected package.module:Name or path/to/file.py:Name, got {name!r}."
        )
    else:
        module = import_source(setting, name)
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise InputError(
                f"{setting}: {source or home} has no {attribute}." + suggestion(part, dir(found))
            )
        found = getattr(found, part)
    return found


def import_source(setting: str, name: str) -> ModuleType:
    """Import the module or the file in front of a name. Every setting's import passes here."""
    permit_import(setting, name)
    source = name.rpartition(":" if ":" in name else ".")[0]
    if source.endswith(".py") and not user_path(source).is_file():
        raise InputError(f"{setting}: there is no file {source}.")
    try:
        if source.endswith(".py"):
            return _import_file(user_path(source).resolve())
        # The working folder may be a stranger's run, so it is searched only for what lies in it.
        top = source.partition(".")[0]
        if top not in sys.modules and importlib.util.find_spec(top) is None:
            importlib.invalidate_caches()
            if PathFinder.find_spec(top, [str(Path.cwd())]) is not None:
                _search_also(Path.cwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{setting}: cannot import {source}: {summary(error)}") from error


def component(setting: str, value: Any, home: str | None = None) -> tuple[Any, dict[str, Any]]:
    """The callable and the arguments that a `ComponentLike` setting stands for."""
    arguments: Any = {}
    if isinstance(value, Mapping):
        fields = completed(setting, value, {"class_path": None, "init_args": None})
        value, arguments = fields["class_path"], fields["init_args"] or {}
        if not isinstance(arguments, Mapping):
            raise InputError(f"{setting}.init_args: expected a mapping, got {arguments!r}.")
    target = resolve(setting, value, home) if isinstance(value, str) else value
    if not callable(target):
        raise InputError(
            f"{setting}: expected a class, its name or {{class_path, init_args}}, got {value!r}."
        )
    check_arguments(f"{setting}.init_args", target, arguments)
    return target, dict(arguments)


def check_arguments(setting: str, target: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse a keyword argument that `target` does not take."""
    try:
        parameters = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    except (TypeError, ValueError):
        return
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.parameters.values()):
        known = [name for name in parameters.parameters if name != "self"]
        completed(setting, arguments, dict.fromkeys(known))


def name_of(target: Any) -> str:
    """The name under which `resolve` finds a class or function, or else a placeholder."""
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    name = getattr(target, "__qualname__", "<")
    if module is None or "<" in name or not (inspect.isclass(target) or inspect.isfunction(target)):
        return placeholder_for(target)
    # Stock parts go by their public name, which outlives the file that defines them.
    for home in ("lightning_rl", "torch.optim", "torch.nn", "gymnasium.wrappers"):
        if module.__name__.startswith(f"{home}.") and getattr(sys.modules[home], name, 0) is target:
            return f"{home}.{name}"
    return f"{getattr(module, _FROM_FILE, module.__name__)}:{name}"


def anchored(name: str, folder: Path) -> str:
    """Make a `file.py:Name` absolute: relative to `folder`, or else to the working folder."""
    source, _, attribute = name.rpartition(":")
    if source.isidentifier() and (folder / f"{source}.py").is_file():
        source += ".py"
    if not source.endswith(".py"):
        return name
    path = user_path(source)
    found = next((base / path for base in (folder, Path.cwd()) if (base / path).is_file()), None)
    return f"{found.resolve()}:{attribute}" if found else name


def anchored_path(name: str, folder: Path) -> str:
    """Make a path or a pattern absolute in the same way. One that leads nowhere stays as it is."""
    places = (base / user_path(name) for base in (folder, Path.cwd()))
    return next(
        (os.path.abspath(place) for place in places if place.exists() or glob.glob(str(place))),
        name,
    )


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    _search_also(path.parent)  # for the file's own imports
    importlib.invalidate_caches()
    name = path.stem
    taken = sys.modules.get(name)
    spec = importlib.util.find_spec(name) if name.isidentifier() and taken is None else None
    origin = getattr(taken, "__file__", None) or (spec and spec.origin)
    if origin and Path(origin).resolve() == path:
        module = importlib.import_module(name)
    else:
        name = f"user_code_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        module = sys.modules.get(name) or _execute(name, path)
    setattr(module, _FROM_FILE, str(path))
    return module


def _execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
