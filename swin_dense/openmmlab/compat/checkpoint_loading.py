"""mmengine's own checkpoint loading, on a torch that restricts `torch.load`."""

import os
from pathlib import Path
from typing import Any

from mmengine.logging import HistoryBuffer
from mmengine.runner import checkpoint as upstream

from ...checkpoints import find_checkpoint
from ...checkpoints.files import read_file
from ...checkpoints.unpickling import TORCH_RESTRICTS_LOADING
from . import repair


@repair
def open_upstream_checkpoints() -> None:
    """Without this, loading or resuming a file that mmengine saved ends in `UnpicklingError`.

    Such files hold `HistoryBuffer`s, numpy values and a call of `getattr`, which torch refuses
    from 2.6 on. They are let through, and nothing else is. A loader that a project has registered
    itself stays, as does the choice of a user who has switched torch's restriction off.
    """
    unrestricted = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower()
    if not TORCH_RESTRICTS_LOADING or unrestricted in ("1", "y", "yes", "true"):
        return
    loader = upstream.CheckpointLoader
    replacements = {
        upstream.load_from_local: load_from_local,
        upstream.load_from_http: load_from_http,
    }
    for prefix, function in list(loader._schemes.items()):
        if function in replacements:
            loader.register_scheme(prefix, replacements[function], force=True)


# mmengine's log takes the backend's name from these functions' names.
def load_from_local(filename: str, map_location: Any = None) -> Any:
    path = Path(filename).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"{filename} does not exist, or is not a file.")
    checkpoint = read_file(path, history_buffer=HistoryBuffer, map_location=map_location)
    if isinstance(checkpoint, dict) and isinstance(checkpoint.get("meta"), dict):
        checkpoint["meta"].pop("config", None)  # Runner.resume would run it as Python
    return checkpoint


def load_from_http(filename: str, map_location: Any = None) -> Any:
    return load_from_local(str(find_checkpoint(filename)), map_location)
