"""Files from the Hugging Face hub or a URL: fetched once, and kept only if they are whole."""

import contextlib
import hashlib
import http.client
import logging
import os
import re
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import torch

from ..errors import WeightsError
from ..outputs import atomic_path
from ..progress import Progress
from .files import read_file

logger = logging.getLogger("swin_dense")

HUB_FILES = ("model.safetensors", "pytorch_model.bin")
VOCABULARY_FILES = ("vocab.txt", "tokenizer.json")  # either will do

_MEGABYTE = 10**6
_SECONDS_OF_SILENCE = 30


def is_offline() -> bool:
    """The hub's switch also stops our downloads from other hosts."""
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def from_hub(repository: str, revision: str | None = None, sha256: str = "") -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError

    failures: list[Exception] = []
    for filename in HUB_FILES:
        try:
            path = Path(hf_hub_download(repository, filename, revision=revision))
            if not path.with_name("config.json").exists():  # it holds the class names
                with contextlib.suppress(EntryNotFoundError):
                    hf_hub_download(repository, "config.json", revision=revision)
            for name in VOCABULARY_FILES:
                if _lacks_vocabulary(path):
                    with contextlib.suppress(EntryNotFoundError):
                        hf_hub_download(repository, name, revision=revision)
        except Exception as error:  # the classes differ between the hub client's HTTP libraries
            failures.append(error)
            if not isinstance(error, EntryNotFoundError):
                break
        else:
            _check_hash(path, sha256, f"{path}, from https://huggingface.co/{repository},")
            return path
    cause = str(failures[0]).strip().partition("\n")[0]
    raise WeightsError(
        f"{repository} is not a path on this machine, and downloading it from "
        f"https://huggingface.co/{repository} failed: {cause}\nCheck the name and the connection, "
        f"or fetch its {HUB_FILES[0]} and config.json, and any {VOCABULARY_FILES[0]}, into a "
        "folder, and give that folder's path."
    ) from failures[0]


def _lacks_vocabulary(weights: Path) -> bool:
    config = weights.with_name("config.json")
    reads_text = config.is_file() and b'"text_config"' in config.read_bytes()
    return reads_text and not any(weights.with_name(name).exists() for name in VOCABULARY_FILES)


def from_url(url: str, sha256: str = "") -> Path:
    from filelock import FileLock

    # Different addresses often end in the same file name.
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    name = re.sub(r"[^\w.-]", "_", url.partition("?")[0].rpartition("/")[2])[-120:]
    path = Path(torch.hub.get_dir(), "checkpoints", f"{digest}-{name}")
    if path.is_file():
        return path
    if is_offline():
        raise WeightsError(f"{url} has not been downloaded, and HF_HUB_OFFLINE is set.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.is_file():
                _download(url, path, sha256)
    except OSError as error:
        raise WeightsError(
            f"Cannot keep {url} in {path.parent}: {error.strerror or error}. "
            "Set TORCH_HOME to a folder that you can write to."
        ) from error
    return path


def _download(url: str, path: Path, sha256: str) -> None:
    logger.info("Downloading %s to %s", url, path)
    with atomic_path(path) as partial:
        with partial.open("wb") as file:
            file.writelines(_blocks_of(url))
        read_file(partial, name=url)  # an error page must not be kept
        _check_hash(partial, sha256, url)


def _blocks_of(url: str) -> Iterator[bytes]:
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "swin-dense"})
        with urllib.request.urlopen(request, timeout=_SECONDS_OF_SILENCE) as response:
            size, done = int(response.headers.get("Content-Length", 0)), 0
            with Progress("Downloading, MB", -(-size // _MEGABYTE)) as progress:
                while block := response.read(_MEGABYTE):
                    yield block
                    done += len(block)
                    progress.show(done / _MEGABYTE)
        if done < size:
            raise http.client.HTTPException(f"the connection ended after {done} of {size} bytes")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise WeightsError(
            f"Cannot download {url}: {error}.\nCheck the address and the connection, "
            "or fetch the file by hand and give its path."
        ) from error


def _check_hash(path: Path, expected: str, name: str) -> None:
    if not expected:
        return
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_MEGABYTE):
            digest.update(block)
    if (actual := digest.hexdigest()[: len(expected)]) != expected:
        raise WeightsError(
            f"{name} is not the file that was published: its SHA-256 begins {actual}, and should "
            f"begin {expected}. Fetch it from a source that you trust, and give its path."
        )
