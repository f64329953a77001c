"""The bundled configs."""

from pathlib import Path

from lightning_rl.errors import InputError
from lightning_rl.paths import user_path
from lightning_rl.validation import suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folder inside the package. A clone has it at the top.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
STUDIES = FOLDER / "studies"


def find_config(name: str | Path, beside: Path = Path(), presets: Path = FOLDER) -> Path:
    """The file `name`, relative to `beside` or the working folder, or else that preset."""
    path = user_path(name)
    candidates = [beside / path, path]
    if len(path.parts) == 1:
        candidates.append(presets / f"{path.name.lower().removesuffix('.yaml')}.yaml")
    for candidate in candidates:
        if candidate.exists() and not candidate.is_dir():
            return candidate
    names = [file.name for folder in (presets, path.parent) for file in folder.glob("*.y*ml")]
    advice = suggestion(path.name, names) or " `lightning-rl presets` lists the presets."
    raise InputError(f"There is no config file or preset named {name}.{advice}")
