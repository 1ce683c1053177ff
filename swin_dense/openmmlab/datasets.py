"""The dataset over the files that `swin_dense.data` prepares, and any dataset as tiles."""

import hashlib
import json
import pickle
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset, Compose
from mmengine.dist import get_dist_info
from mmengine.registry import DATASETS
from torch.utils.data import Dataset

from .. import tiles
from ..errors import DataError
from ..outputs import atomic_file
from ..tiles import Tiling, Window

_ARRAYS = ("img", "gt_seg_map")
_IGNORED = 255
_MIXED = -1
_TRIES = 100

Arrays = dict[str, np.ndarray]


@DATASETS.register_module()
class PreparedDataset(BaseDataset):
    """The files are already checked and cleaned, so nothing is dropped here unless asked."""

    def load_data_list(self) -> list[dict[str, Any]]:
        content = json.loads(Path(self.ann_file).read_bytes())
        return _instance_items(content) if "images" in content else _sample_items(content)

    def get_cat_ids(self, idx: int) -> list[int]:
        """What `ClassBalancedDataset` asks for, to repeat the images of rare classes."""
        item = self.get_data_info(idx)
        labels = [each["bbox_label"] for each in item.get("instances", ())]
        return [item["gt_label"]] if "gt_label" in item else labels

    def filter_data(self) -> list[dict[str, Any]]:
        rules = {} if self.test_mode else self.filter_cfg or {}
        return [
            item
            for item in self.data_list
            if min(item["width"], item["height"]) >= rules.get("min_size", 0)
            and (item.get("instances") != [] or not rules.get("filter_empty_gt"))
        ]


def empty_mask(height: int, width: int) -> dict[str, Any]:
    """The mask of an object that is labelled with a box alone, as an RLE."""
    return dict(size=[height, width], counts=[height * width])


def _instance_items(coco: dict[str, Any]) -> list[dict[str, Any]]:
    no_outline = {each["id"]: empty_mask(each["height"], each["width"]) for each in coco["images"]}
    labels = {category["id"]: label for label, category in enumerate(coco["categories"])}
    instances = defaultdict(list)
    for annotation in coco["annotations"]:
        x, y, width, height = annotation["bbox"]
        instances[annotation["image_id"]].append(
            dict(
                bbox=[x, y, x + width, y + height],
                bbox_label=labels[annotation["category_id"]],
                ignore_flag=annotation["iscrowd"],
                mask=annotation.get("segmentation") or no_outline[annotation["image_id"]],
            )
        )
    return [
        dict(
            img_id=image["id"],
            img_path=image["file_name"],
            width=image["width"],
            height=image["height"],
            seg_map_path=image.get("stuff_map"),
            instances=instances[image["id"]],
        )
        for image in coco["images"]
    ]


def _sample_items(content: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        dict(
            img_path=sample["image"],
            width=sample["width"],
            height=sample["height"],
            sample=sample,
            seg_fields=[],
            **({"gt_label": sample["label"]} if "label" in sample else {}),
        )
        for sample in content["samples"]
    ]


@dataclass
class _Image:
    info: dict[str, Any]  # without the objects
    boxes: np.ndarray
    objects: list[bytes]  # pickled one by one, so that a tile pays only for its own
    size: tuple[int, int] = (0, 0)
    cached: Path | None = None  # None: one tile holds it all, so it is read from its own file


@DATASETS.register_module()
class TiledDataset(Dataset):
    """Samples are tiles of `dataset`'s images; `tiles.py` says which.

    The steps of its pipeline that load pixels run once for each image, into memory-mapped files in
    `cache_dir`. The others run on each tile. The only state is NumPy's random generator, which
    the training loop seeds for each sample.
    """

    def __init__(self, dataset: dict[str, Any], tile: int, cache_dir: str) -> None:
        from ..progress import tracked  # on use: registering needs only mmengine

        whole = DATASETS.build({**dataset, "pipeline": []})
        self.metainfo, self._test_mode = whole.metainfo, whole.test_mode
        self._tiling, self._folder = Tiling.of(tile), Path(cache_dir)
        self._images = [_index_objects(whole.get_data_info(i)) for i in range(len(whole))]
        self._of_objects = any("instances" in image.info for image in self._images)

        loading = [step for step in dataset["pipeline"] if _name(step).startswith("Load")]
        self._load, self._load_settings = Compose(loading), repr(loading)
        # Objects are cut to the tile before their own loading step makes them masks.
        done = loading[:1] if self._of_objects else loading
        self.pipeline: Callable = Compose([s for s in dataset["pipeline"] if s not in done])

        # Each process starts elsewhere and skips what the others have done.
        rank, processes = get_dist_info()
        start = len(self._images) * rank // processes
        order = self._images[start:] + self._images[:start]
        for image in tracked(order, "Decoding images for tiles", len(order)):
            self._decode_once(image)
        self._samples = tiles.epoch_of(*self._full_and_empty_cells())

    def __len__(self) -> int:
        return len(self._samples)

    def full_init(self) -> None:
        """mmengine's dataset wrappers call this."""

    def get_data_info(self, index: int) -> dict[str, Any]:
        """What batch samplers ask for."""
        height, width = (min(side, self._tiling.size) for side in self._samples[index][0][0].size)
        return dict(height=height, width=width)

    def __getitem__(self, index: int) -> Any:
        for _ in range(_TRIES):
            choice, *place = (0.0, 0.5, 0.5) if self._test_mode else np.random.random(3)
            image, cell = self._samples[index][int(choice * len(self._samples[index]))]
            window = tiles.tile_around(cell, image.size, self._tiling.size, place)
            if (sample := self.pipeline(self._tile(image, window))) is not None:
                return sample
            index = np.random.randint(len(self))
        raise DataError(f"The training pipeline rejected {_TRIES} tiles in a row. Check its steps.")

    def _tile(self, image: _Image, window: Window) -> dict[str, Any]:
        arrays = {key: np.array(values[window]) for key, values in self._arrays(image).items()}
        height, width = shape = arrays["img"].shape[:2]
        tile = dict(image.info, **arrays, height=height, width=width, scale_factor=(1.0, 1.0))
        tile.update(img_shape=shape, ori_shape=shape)
        tile.update(seg_fields=[key for key in arrays if key != "img"], ignore_index=_IGNORED)
        if self._of_objects:
            near = np.flatnonzero(tiles.touching(image.boxes, window))
            objects = (pickle.loads(image.objects[i]) for i in near)
            parts = (tiles.part_in_tile(o, window, image.size, self._tiling) for o in objects)
            instances = [{"mask": empty_mask(height, width), **part} for part in parts if part]
            tile.update(instances=instances, seg_map_path=None)
        return tile

    def _full_and_empty_cells(self) -> tuple[list, list]:
        """An empty cell has no object, or only the class that fills the most cells."""
        cells, contents = [], []
        for image in self._images:
            mapped = image.cached and not self._of_objects
            labels = self._arrays(image)["gt_seg_map"] if mapped else None
            for cell in tiles.cells_of(image.size, self._tiling):
                if labels is not None:
                    content = _only_class(labels[cell])
                elif self._of_objects and not tiles.touching(image.boxes, cell).any():
                    content = 0
                else:
                    content = _MIXED
                if content != _IGNORED:
                    cells.append((image, cell))
                    contents.append(content)
        plain = Counter(content for content in contents if content != _MIXED)
        background = max(plain, key=plain.__getitem__, default=None)
        groups: tuple[list, list] = ([], [])
        for place, content in zip(cells, contents, strict=True):
            groups[content == background].append(place)
        return groups

    def _arrays(self, image: _Image) -> Arrays:
        if image.cached is None:
            loaded: Any = self._load(pickle.loads(pickle.dumps(image.info)))
            return {key: loaded[key] for key in _ARRAYS if key in loaded}
        files = {key: image.cached.with_suffix(f".{key}.npy") for key in _ARRAYS}
        return {key: np.load(file, mmap_mode="r") for key, file in files.items() if file.exists()}

    def _decode_once(self, image: _Image) -> None:
        image.size = image.info.get("height", 0), image.info.get("width", 0)
        if 0 < max(image.size) <= self._tiling.size:
            return
        stem = self._folder / _fingerprint(image.info, self._load_settings)
        if not stem.with_suffix(".img.npy").exists():
            for key, values in reversed(self._arrays(image).items()):  # the image comes last
                own = stem.with_suffix(f".{uuid.uuid4().hex}")  # processes may meet at one image
                with atomic_file(own) as file:
                    np.save(file, values)
                own.replace(stem.with_suffix(f".{key}.npy"))
        image.cached = stem
        image.size = self._arrays(image)["img"].shape[:2]


def _index_objects(info: dict[str, Any]) -> _Image:
    # An object without an outline is cut by its box. Its empty mask would miss every tile.
    no_outline = (None, empty_mask(info.get("height", 0), info.get("width", 0)))
    objects = [
        {key: value for key, value in each.items() if key != "mask" or value not in no_outline}
        for each in info.get("instances") or []
    ]
    info = {**info, "instances": []} if "instances" in info else dict(info)
    info.pop("sample_idx", None)
    boxes = np.array([each["bbox"] for each in objects], np.float64).reshape(-1, 4)
    return _Image(info, boxes, [pickle.dumps(each) for each in objects])


def _name(step: dict[str, Any]) -> str:
    return str(getattr(step["type"], "__name__", step["type"])).rpartition(".")[2]


def _only_class(labels: np.ndarray) -> int:
    labelled = labels[labels != _IGNORED]
    if not labelled.size:
        return _IGNORED
    return int(labelled[0]) if (labelled == labelled[0]).all() else _MIXED


def _fingerprint(info: dict[str, Any], settings: str) -> str:
    """Changes with an image's files, and with how they are read."""
    named = (*info.values(), *info.get("sample", {}).values())
    paths = (Path(value) for value in named if isinstance(value, str))
    files = [path.stat() for path in paths if path.is_file()]
    state = (info, settings, [(file.st_size, file.st_mtime_ns) for file in files])
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:24]
