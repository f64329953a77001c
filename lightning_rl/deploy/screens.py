"""Where frames go: a window, an MP4 file or a GIF."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lightning_rl.envs.rendering import has_display, prepare_rendering
from lightning_rl.errors import InputError, RunError, require
from lightning_rl.storage.atomic import atomic_write, writing

Screen = Callable[[np.ndarray], bool]
"""Takes a `[height, width, 3]` frame, and returns true when the viewer has had enough."""


def check_output(output: Path | None) -> None:
    """Refuse an output that cannot be written or shown here."""
    if output is None and not has_display():
        raise InputError("There is no display for a window. Give --output a .mp4 or .gif file.")
    if output is None:
        prepare_rendering()
        require("pygame", "A window", "video", "pygame-ce")
    elif output.suffix.lower() == ".mp4":
        require("imageio_ffmpeg", "MP4", "video", "imageio-ffmpeg")
    elif output.suffix.lower() != ".gif":
        raise InputError(f"--output: name a .mp4 or a .gif file, not {output}.")


def open_screen(output: Path | None, fps: float) -> contextlib.AbstractContextManager[Screen]:
    """A file appears only once it is whole."""
    if output is None:
        return _window(fps)
    return _mp4(output, fps) if output.suffix.lower() == ".mp4" else _gif(output, fps)


@contextlib.contextmanager
def _window(fps: float) -> Iterator[Screen]:
    import pygame

    pygame.display.init()
    pygame.display.set_caption("lightning_rl")
    clock = pygame.time.Clock()

    def show(frame: np.ndarray) -> bool:
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        window = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        window.blit(picture, (0, 0))
        pygame.display.flip()
        clock.tick(fps)
        return any(event.type == pygame.QUIT for event in pygame.event.get())

    try:
        yield show
    finally:
        pygame.display.quit()


@contextlib.contextmanager
def _mp4(path: Path, fps: float) -> Iterator[Screen]:
    import imageio.v2
    from imageio_ffmpeg import count_frames_and_secs

    frames = 0

    def write(frame: np.ndarray) -> bool:
        nonlocal frames
        with writing(path):
            writer.append_data(frame)
        frames += 1
        return False

    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder) / "draft.mp4"
        writer: Any = imageio.v2.get_writer(
            draft, fps=fps, macro_block_size=2, ffmpeg_log_level="error"
        )
        with writer:
            yield write
        held = 0
        with contextlib.suppress(RuntimeError):  # the writer does not say when ffmpeg has failed
            held = count_frames_and_secs(draft)[0]
        if held != frames:
            raise RunError(
                f"Cannot write {path}: ffmpeg kept {held:,} of its {frames:,} frames. Is there "
                f"room in {tempfile.gettempdir()}, where it is made?"
            )
        with atomic_write(path) as file:
            file.write(draft.read_bytes())


@contextlib.contextmanager
def _gif(path: Path, fps: float) -> Iterator[Screen]:
    frames: list[Image.Image] = []

    def keep(frame: np.ndarray) -> bool:
        frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
        return False

    yield keep
    with atomic_write(path) as file:
        pause = 10 * round(100 / fps)  # a GIF counts in hundredths of a second
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=pause, loop=0)
