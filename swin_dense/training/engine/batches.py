"""The training batches, step by step, from any step on, without loading those before it.

Random draws follow from the seed and their place in the run, so there is no state to save.
"""

import copy
import ctypes
import math
import platform
import random
from collections.abc import Callable, Iterator
from itertools import count, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_dist_info
from mmengine.registry import DefaultScope
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader, Dataset

from ...config.walk import nodes
from .signals import obey_only_the_parent

SAMPLE, STEP, VALIDATION = range(3)  # the purposes of random draws
Key = tuple[int, int, int]  # index in the dataset, epoch, position among all processes' samples

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_SETTINGS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


def reseed(seed: int, purpose: int, *place: int) -> None:
    (derived,) = np.random.SeedSequence([seed, purpose, *place]).generate_state(1).tolist()
    random.seed(derived)
    np.random.seed(derived)
    # Loader workers must not touch CUDA.
    (torch.default_generator if purpose == SAMPLE else torch).manual_seed(derived)


def keep_freed_memory(megabytes: int = 1024) -> None:
    """glibc returns freed arrays to the kernel, and the next step faults each page in again.

    By itself, glibc keeps at most 64 MB, and only of blocks under 32 MB.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, megabytes * 2**20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


def start_worker(upstream_init: Callable[[int], None] | None, worker_id: int) -> None:
    obey_only_the_parent()
    keep_freed_memory()
    ForkingPickler.register(torch.Tensor, _send_small_tensors_by_value)
    if upstream_init:
        upstream_init(worker_id)


def _send_small_tensors_by_value(tensor: torch.Tensor) -> tuple:
    """torch opens a file of shared memory and a socket for each tensor, even for one label."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    if is_plain and tensor.dtype in (torch.float32, torch.int64) and tensor.numel() < 10_000:
        return torch.tensor, (tensor.numpy(),)
    return reduce_tensor(tensor)


def with_faster_steps(loader: dict) -> dict:
    """A copy of a loader's settings, with our forms of mmdet's slow steps in its pipelines."""
    scope = DefaultScope.get_current_instance()
    if scope is None or scope.scope_name != "mmdet":
        return loader
    from mmdet.datasets import transforms
    from mmdet.registry import TRANSFORMS

    from ...openmmlab.det.loading import FASTER_STEPS

    loader = copy.deepcopy(loader)
    for step in nodes(loader["dataset"]):
        name = step.get("type", "")
        # A user may have registered a step of their own under upstream's name.
        if name in FASTER_STEPS and TRANSFORMS.get(name) is getattr(transforms, name):
            step["type"] = FASTER_STEPS[name]
    return loader


class _SeededDataset(Dataset):
    """A sample's augmentation depends on its position, not on the worker that loads it."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed

    def __getitem__(self, key: Key) -> Any:
        index, *place = key
        reseed(self._seed, SAMPLE, *place)
        return self._dataset[index]


class _KeySampler:
    """The batch sampler's output from batch `start` on: of `epoch`, or else without end."""

    def __init__(self, loader: DataLoader) -> None:
        self._batches: Any = loader.batch_sampler
        self._sampler = getattr(self._batches, "sampler", loader.sampler)
        self.epoch: int | None = None
        self.start = 0

    def __iter__(self) -> Iterator[list[Key]]:
        epochs = count() if self.epoch is None else [self.epoch]
        yield from islice(
            (keys for epoch in epochs for keys in self._batches_of(epoch)), self.start, None
        )

    def _batches_of(self, epoch: int) -> Iterator[list[Key]]:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        positions = count(*get_dist_info())
        for batch in self._batches:
            yield [(index, epoch, next(positions)) for index in batch]


class StepBatches:
    """Stands in for the training loader. Each item is the list of batches of one optimizer step."""

    def __init__(self, loader: DataLoader, seed: int, accumulate: int) -> None:
        self.dataset, self.sampler = loader.dataset, loader.sampler
        self.batch_sampler, self.batch_size = loader.batch_sampler, loader.batch_size
        self._accumulate = accumulate
        self._steps = math.ceil(len(loader) / accumulate)
        self._keys = _KeySampler(loader)
        self.loader = DataLoader(
            _SeededDataset(loader.dataset, seed),
            batch_sampler=self._keys,
            generator=torch.Generator(),
            pin_memory=loader.pin_memory,
            **{name: getattr(loader, name) for name in _SETTINGS},
        )

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[list[Any]]:
        return self.from_step(0, epoch=0)

    def from_step(self, step: int, epoch: int | None = None) -> Iterator[list[Any]]:
        self._keys.epoch, self._keys.start = epoch, step * self._accumulate
        batches = iter(self.loader)
        while group := list(islice(batches, self._accumulate)):
            yield group
