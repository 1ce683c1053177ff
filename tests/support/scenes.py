"""A panoptic dataset in COCO's format: balls and crates, before a sky, grass and a road."""

import json

import numpy as np
from PIL import Image, ImageDraw

THINGS, STUFF = ("ball", "crate"), ("sky", "grass", "road")
_COLOURS = [(215, 70, 60), (235, 195, 55), (120, 170, 230), (70, 150, 70), (110, 110, 115)]


def scene(random, height, width):
    """The pixels, each pixel's segment from 1 or 0 for void, and each segment's kind, 0 to 4."""
    rows, columns = np.mgrid[:height, :width]
    horizon = height * random.uniform(0.3, 0.6) + random.uniform(-0.2, 0.2) * (columns - width / 2)
    numbers, kinds = np.where(rows < horizon, 1, 2), [2, 3, 4]
    road = abs(columns - width * random.uniform(0.2, 0.8)) < 0.1 * width + 0.5 * (rows - horizon)
    numbers[road & (rows >= horizon)] = 3
    for kind in random.integers(2, size=random.integers(1, 4)).tolist():
        radius = height * random.uniform(0.13, 0.22)
        x, y = random.uniform(radius, (width - radius, height - radius))
        mask = Image.new("1", (width, height))
        ImageDraw.Draw(mask).regular_polygon((x, y, radius), (32, 4)[kind], x * 99, fill=1)
        if (numbers[np.array(mask)] > 3).mean() < 0.2:
            kinds.append(kind)
            numbers[np.array(mask)] = len(kinds)
    shades = random.normal([_COLOURS[kind] for kind in kinds], 12)
    pixels = random.normal(shades[numbers - 1], 6).clip(0, 255).astype(np.uint8)
    numbers[:2, :8] = 0
    return pixels, numbers, kinds


def write_scenes(root, splits, *, side=48, things=THINGS, stuff=STUFF):
    """`splits` has the number of images by name. Other names for the classes may be given."""
    labels = [0, 1, *range(len(things), len(things) + 3)]
    categories = [
        dict(id=label + 1, name=name, isthing=int(name in things))
        for label, name in enumerate([*things, *stuff])
    ]
    for seed, (split, count) in enumerate(splits.items()):
        maps = root / f"annotations/panoptic_{split}"
        maps.mkdir(parents=True)
        (root / split).mkdir(exist_ok=True)
        random, images, annotations = np.random.default_rng(seed), [], []
        for number in range(1, count + 1):
            pixels, numbers, kinds = scene(random, side, side * 5 // 4)
            name, ids, segments = f"scene{seed}{number:03d}", numbers * 70_001, []
            Image.fromarray(pixels).save(root / split / f"{name}.jpg", quality=95)
            colours = (ids[..., None] >> [0, 8, 16]).astype(np.uint8)
            Image.fromarray(colours).save(maps / f"{name}.png")
            for segment in np.unique(numbers[numbers > 0]).tolist():
                x0, y0, x1, y1 = Image.fromarray(numbers == segment).getbbox()
                shape = dict(bbox=[x0, y0, x1 - x0, y1 - y0], area=int((numbers == segment).sum()))
                category = labels[kinds[segment - 1]] + 1
                segments.append(dict(id=segment * 70_001, category_id=category, iscrowd=0, **shape))
            size = dict(height=side, width=pixels.shape[1])
            images.append(dict(id=number, file_name=f"{name}.jpg", **size))
            annotations.append(
                dict(image_id=number, file_name=f"{name}.png", segments_info=segments)
            )
        content = dict(images=images, annotations=annotations, categories=categories)
        maps.with_suffix(".json").write_text(json.dumps(content))
    return root
