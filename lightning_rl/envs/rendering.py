"""Rendering without a display."""

import contextlib
import ctypes.util
import importlib
import os
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.errors import InputError, first_line, require

_NO_OPENGL = (
    "Rendering MuJoCo without a display needs OpenGL. Install it with: apt-get install libosmesa6 "
    "(or libegl1 on a machine with a GPU). MUJOCO_GL=osmesa or egl chooses between them."
)
_BACK_END_MODULES = (
    "mujoco.rendering.classic.gl_context",
    "mujoco.gl_context",
    "dm_control._render",
)


def has_display() -> bool:
    """Whether a window can open."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def prepare_rendering() -> None:
    """Choose back ends that work headless."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    if has_display():
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if "MUJOCO_GL" not in os.environ:
        gpu = Path("/dev/nvidiactl").exists() or Path("/dev/dri").exists()
        for library in ("EGL", "OSMesa") if gpu else ("OSMesa", "EGL"):
            if ctypes.util.find_library(library):
                os.environ["MUJOCO_GL"] = library.lower()
                _choose_again()
                break


def _choose_again() -> None:
    """MuJoCo and dm_control read `MUJOCO_GL` at their import, which may have come earlier."""
    for name in _BACK_END_MODULES:
        if name in sys.modules:
            with contextlib.suppress(Exception):  # the first frame will report what is missing
                module = importlib.reload(sys.modules[name])
                if hasattr(module, "GLContext"):
                    vars(sys.modules["mujoco"])["GLContext"] = module.GLContext


def render_frame(env: gym.Env[Any, Any]) -> np.ndarray:
    """One `[height, width, 3]` frame, or an error that says what to install."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer is not None and renderer.viewer is not None:
        renderer.viewer.make_context_current()  # another environment may have rendered since
    elif renderer is not None and not has_display() and "MUJOCO_GL" not in os.environ:
        raise InputError(_NO_OPENGL)
    try:
        frame: Any = env.render()
    except gym.error.DependencyNotInstalled as error:
        if "pygame" in str(error):
            require("pygame", "Rendering this environment", "pixels", "pygame-ce")
        raise InputError(f"data.env: cannot render: {first_line(error)}") from error
    except NotImplementedError:
        frame = None
    except Exception as error:
        if renderer is None or renderer.viewer is not None:
            raise
        raise InputError(f"{_NO_OPENGL} ({first_line(error)})") from error
    if not isinstance(frame, np.ndarray) or frame.ndim != 3 or frame.shape[2] not in (3, 4):
        raise InputError(
            "data.env: render() must return a [height, width, 3] array when render_mode is "
            f"'rgb_array', got {getattr(frame, 'shape', frame)!r}."
        )
    return np.ascontiguousarray(frame[..., :3], np.uint8)


def simplify_scene(env: gym.Env[Any, Any], size: int) -> None:
    """Draw MuJoCo at `size`, without the effects that dominate software rendering."""
    simulator: Any = env.unwrapped
    if hasattr(simulator, "mujoco_renderer"):
        simulator.mujoco_renderer.width = simulator.mujoco_renderer.height = size
        visual = simulator.model.vis
        visual.global_.offwidth = visual.global_.offheight = size
        visual.quality.offsamples = visual.quality.shadowsize = 0
        simulator.model.light_castshadow[:] = 0
        simulator.model.mat_reflectance[:] = 0


class MujocoView(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the body in the picture, and lets several environments render in one process."""

    is_unseen = True

    def __init__(self, env: gym.Env[Any, Any], follow: bool) -> None:
        super().__init__(env)
        simulator: Any = env.unwrapped
        self._renderer, model = simulator.mujoco_renderer, simulator.model
        cameras = [model.camera(index).name for index in range(model.ncam)]
        if follow and "track" in cameras:  # Gymnasium's default camera stays at the start line
            self._renderer.camera_id = cameras.index("track")

    def close(self) -> None:
        # Left to the garbage collector, these would be freed in another environment's context.
        viewer, self._renderer.viewer = self._renderer.viewer, None
        if viewer is not None:
            viewer.make_context_current()
            viewer.con.free()
            viewer.free()
            self._renderer._viewers.clear()
        super().close()
