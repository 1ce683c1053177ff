"""The demo's dataset: balls, crates and cones among grey clutter, in COCO's format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from pycocotools import mask as coco_mask

# Each class's number of corners and typical colour.
_SHAPES = {"ball": (48, (215, 70, 60)), "crate": (4, (60, 110, 215)), "cone": (3, (235, 195, 55))}
CLASSES = list(_SHAPES)
_SMALLEST_VISIBLE_SHARE = 0.7


def write_shapes(root: Path, *, train: int = 240, val: int = 24, side: int = 128) -> Path:
    """The same images every time, `side` pixels high and a quarter wider."""
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(CLASSES)]
    for seed, (split, count) in enumerate({"train": train, "val": val}.items()):
        (root / split).mkdir(exist_ok=True)
        random = np.random.default_rng(seed)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            picture, objects = _scene(random, width=side * 5 // 4, height=side)
            name = f"{split}_{number:03d}.png"
            picture.save(root / split / name)
            images.append(dict(id=number, file_name=name, width=picture.width, height=side))
            for label, mask in objects:
                ids = dict(id=len(annotations) + 1, image_id=number, category_id=label + 1)
                annotations.append(ids | _geometry(mask))
        content = dict(images=images, annotations=annotations, categories=categories)
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return root


def _scene(
    random: np.random.Generator, width: int, height: int
) -> tuple[Image.Image, list[tuple[int, np.ndarray]]]:
    blotches = random.normal(150, 22, (4, 5, 1)) + random.normal(0, 7, (4, 5, 3))
    ground = Image.fromarray(blotches.clip(0, 255).astype(np.uint8))
    pixels = np.array(ground.resize((width, height), Image.Resampling.BICUBIC), np.float32)
    for _ in range(4):
        pixels[_outline(random, 6, width, height, size=0.5)] = random.uniform(90, 200)

    objects: list[tuple[int, np.ndarray]] = []
    light = np.linspace(1.1, 0.85, height)[:, None, None]
    for label in random.integers(len(CLASSES), size=random.integers(2, 6)).tolist():
        corners, colour = _SHAPES[CLASSES[label]]
        mask = _outline(random, corners, width, height)
        if any((old & ~mask).sum() < _SMALLEST_VISIBLE_SHARE * old.sum() for _, old in objects):
            continue
        pixels = np.where(mask[..., None], light * random.normal(colour, 18), pixels)
        objects = [*((kind, old & ~mask) for kind, old in objects), (label, mask)]
    pixels += random.normal(0, 4, pixels.shape)
    picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    return picture.filter(ImageFilter.GaussianBlur(0.6)), objects


def _outline(
    random: np.random.Generator, corners: int, width: int, height: int, size: float = 1.0
) -> np.ndarray:
    """A regular polygon, at a random place and angle, as a mask."""
    radius = size * height * random.uniform(0.11, 0.19) * (1 + 1 / corners)
    x, y = random.uniform(radius, (width - radius, height - radius))
    mask = Image.new("1", (width, height))
    ImageDraw.Draw(mask).regular_polygon((x, y, radius), corners, random.uniform(0, 360), fill=1)
    return np.array(mask)


def _geometry(mask: np.ndarray) -> dict[str, Any]:
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return dict(
        segmentation=dict(size=rle["size"], counts=rle["counts"].decode()),
        bbox=coco_mask.toBbox(rle).tolist(),
        area=int(mask.sum()),
        iscrowd=0,
    )
