"""From a path, a folder, a hub id, a URL or a shipped config's name to a file on this machine."""

import contextlib
import difflib
import math
import os
import re
from pathlib import Path, PureWindowsPath

from ..errors import WeightsError
from ..messages import option
from .downloads import HUB_FILES, from_hub, from_url
from .files import read_file
from .published import PUBLISHED, published_config, published_model

SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".tar")

_NUMBERED = re.compile(r"(iter|epoch)_(\d+)\.pth")
_BEST = re.compile(r"best_(?P<score>.+)_(iter|epoch)_(?P<step>\d+)\.pth")
_HUB_ID = re.compile(
    r"(?P<scheme>hf://|hf[-_]hub:|https://huggingface\.co/)?"
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?/?",
    re.ASCII,
)


def find_checkpoint(source: str | os.PathLike[str], *, latest: bool = False) -> Path:
    """The local file for a source, downloaded once if it is remote. What exists on disk wins.

    A work folder stands for its best checkpoint, or for its `latest`.
    """
    if not isinstance(source, (str, os.PathLike)):
        raise WeightsError(
            f"Weights are named by a path, a hub id or a URL, not a {type(source).__name__}."
        )
    if not os.fspath(source):
        raise WeightsError("The name of the weights is empty. Give a path, a hub id or a URL.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (Path's raises for a long URL)
        return _file_in(path, latest) if path.is_dir() else path
    if config := published_config(source):
        return _fetch_published(config.stem)
    if isinstance(source, str):
        hub_id = _HUB_ID.fullmatch(source)
        if hub_id and (hub_id["scheme"] or not _looks_local(path)):
            return from_hub(hub_id["repository"], hub_id["revision"])
        if source.lower().startswith(("http://", "https://")):
            return from_url(source)
        if "://" in source:
            raise WeightsError(
                f"Cannot fetch {source}: only http(s) URLs and hub ids are downloaded. "
                "Copy the file to this machine and give its path."
            )
    close = difflib.get_close_matches(os.fspath(source), PUBLISHED, n=1, cutoff=0.8)
    raise WeightsError(
        f"{source} does not exist. Give a weights file, a work folder, a URL, a hub id (such as "
        "microsoft/swin-tiny-patch4-window7-224), or a shipped config's name."
        + (f" Did you mean {close[0]}?" if close else "")
    )


def list_checkpoints(folder: Path) -> list[Path]:
    """A work folder's `iter_N.pth` and `epoch_N.pth`, latest first.

    Neither `last_checkpoint` nor the files' times count: moving or copying a folder spoils both.
    """
    names = {path: _NUMBERED.fullmatch(path.name) for path in folder.glob("*.pth")}
    numbers = {path: (name[1], int(name[2])) for path, name in names.items() if name}
    mixed = len({unit for unit, _ in numbers.values()}) > 1

    def progress(path: Path) -> tuple[float, float, bool]:
        unit, number = numbers[path]
        epochs, steps = _saved_place(path) if mixed else (0, number)
        return epochs, steps, unit == "epoch"

    return sorted(filter(Path.is_file, numbers), key=progress, reverse=True)


def _best_checkpoint(folder: Path) -> Path | None:
    """The best by the run's first score. A copy that the user has renamed does not count."""
    names = {path: _BEST.fullmatch(path.name) for path in folder.glob("best_*.pth")}
    found = sorted(
        ((int(name["step"]), name["score"], path) for path, name in names.items() if name),
        reverse=True,
    )
    if len({score for _, score, _ in found}) > 1:
        with contextlib.suppress(WeightsError, KeyError, TypeError, IndexError, AttributeError):
            config = read_file((list_checkpoints(folder) or [found[0][2]])[0])["swin_dense"][
                "config"
            ]
            keys = config["default_hooks"]["checkpoint"]["save_best"]
            first = (keys if isinstance(keys, str) else keys[0]).replace("/", "_")
            found = [each for each in found if each[1] == first] or found
    return found[0][2] if found else None


def _file_in(folder: Path, latest: bool) -> Path:
    if not latest and (best := _best_checkpoint(folder)):
        return best
    for path in (*list_checkpoints(folder), *_last_recorded(folder)):
        return path
    files = sorted(path for path in folder.iterdir() if path.suffix in SUFFIXES and path.is_file())
    for name in HUB_FILES:
        if folder / name in files:
            return folder / name
    if len(files) == 1:
        return files[0]
    if files:
        names = ", ".join(path.name for path in files)
        raise WeightsError(f"{folder} holds several weights files ({names}). Name one of them.")
    raise WeightsError(
        f"{folder} holds no checkpoint (iter_N.pth, epoch_N.pth or model.safetensors). "
        "Give a weights file, or the work folder of a run that has saved one."
    )


def _saved_place(path: Path) -> tuple[float, float]:
    """Epochs and steps done."""
    try:
        meta = read_file(path)["meta"]
        return int(meta.get("epoch", 0)), int(meta["iter"])
    except (WeightsError, KeyError, TypeError, AttributeError):
        return math.inf, 0  # first in line, so that the damage is reported and not passed over


def _last_recorded(folder: Path) -> list[Path]:
    """The file that `last_checkpoint` names, looked for in this folder wherever it was written."""
    pointer = folder / "last_checkpoint"
    if not pointer.is_file():
        return []
    recorded = pointer.read_text(encoding="utf-8-sig", errors="replace").strip("\0 \r\n")
    path = folder / PureWindowsPath(recorded).name  # splits at either kind of slash
    return [path] if path.is_file() else []


def _looks_local(path: Path) -> bool:
    return path.suffix in SUFFIXES or path.parent.is_dir()


def _fetch_published(name: str) -> Path:
    model = published_model(name)
    try:
        if "://" in model.source:
            return from_url(model.source, model.sha256)
        return from_hub(model.source, sha256=model.sha256)
    except WeightsError as error:
        raise WeightsError(
            f"The published weights of {name} could not be had. {error}\nThat path takes the place "
            f"of `published` or of the name; to predict or export, add {option('config', name)}."
        ) from error
