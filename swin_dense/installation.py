"""Checks that a needed package can be used. Each error gives the command that fixes it."""

from importlib import import_module, metadata
from importlib.util import find_spec

from .errors import InstallationError

# The desktop builds of OpenCV link to these, and servers and slim containers lack them.
_DESKTOP_LIBRARIES = ("libGL", "libglib", "libgthread", "libxcb", "libX11", "libXext", "libSM")


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def require_packages(purpose: str, *packages: str) -> None:
    """For optional packages whose name on PyPI is also their import name."""
    if missing := [name for name in packages if find_spec(name) is None]:
        raise InstallationError(
            f"{purpose} needs {' and '.join(missing)}: pip install {' '.join(missing)}"
        )


def require_opencv() -> None:
    """Imports `cv2`. mmengine and mmcv make pip install its desktop build, which needs libGL."""
    try:
        import_module("cv2")
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        if any(library in cause for library in _DESKTOP_LIBRARIES):
            cause = f"its desktop build needs a library that this machine lacks ({cause})"
        raise InstallationError(
            f"OpenCV cannot be imported: {cause}. To fix it, run:\n"
            f"  pip install --force-reinstall --no-deps {_headless_opencv()}"
        ) from error


def _headless_opencv() -> str:
    """The build that overwrites the installed one's files.

    The same version suits the installed NumPy. The desktop build stays on pip's list, or pip would
    put it back with the next package that requires it.
    """
    for name in ("opencv-contrib-python", "opencv-python"):
        if version := installed_version(name):
            return f"{name}-headless=={version}"
    return "opencv-python-headless"
