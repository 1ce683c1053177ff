"""The same labels, written as each tool writes them."""

import json
from dataclasses import dataclass, field
from urllib.parse import quote
from xml.sax.saxutils import escape

import numpy as np
import yaml
from PIL import Image

from swin_dense.data.inspection import inspect_datasets

CLASSES = ["cat", "no", "猫 <&> 1"]


@dataclass
class Photo:
    name: str
    split: str = "train"
    size: tuple = (40, 30)
    objects: list = field(default_factory=list)  # (class name, flat polygon)


def box_of(polygon):
    xs, ys = polygon[0::2], polygon[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_image(path, size=(40, 30)):
    """Noise that depends on the path, so that no two images are the same."""
    random = np.random.default_rng(list("".join(path.parts[-3:]).encode()))
    return write(path, random.integers(0, 255, (size[1], size[0], 3), np.uint8))


def coco_content(photos, masks=True):
    images, annotations = [], []
    for number, photo in enumerate(photos):
        width, height = photo.size
        images.append(dict(id=number, file_name=f"{photo.name}.png", width=width, height=height))
        for name, polygon in photo.objects:
            ids = dict(id=len(annotations), image_id=number, category_id=CLASSES.index(name))
            annotations.append(dict(ids, bbox=box_of(polygon), segmentation=[polygon] * masks))
    categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES)]
    return dict(images=images, annotations=annotations, categories=categories)


def as_coco(root, photos, masks=True):
    for photo in photos:
        write_image(root / photo.split / f"{photo.name}.png", photo.size)
    for split in {photo.split for photo in photos}:
        content = coco_content([photo for photo in photos if photo.split == split], masks)
        write(root / f"annotations/instances_{split}.json", content)
    return root


def as_labelme(root, photos, masks=True):
    write(root / "labels.txt", "\n".join(["__ignore__", "_background_", *CLASSES]))
    for photo in photos:
        write_image(root / photo.split / f"{photo.name}.png", photo.size)
        shapes = []
        for name, polygon in photo.objects:
            x, y, width, height = box_of(polygon)
            points = np.reshape(polygon if masks else [x + width, y + height, x, y], (-1, 2))
            kind = "polygon" if masks else "rectangle"
            shapes.append(dict(label=name, points=points.tolist(), shape_type=kind, group_id=None))
        width, height = photo.size
        content = dict(imagePath=f"..\\{photo.name}.png", imageWidth=width, imageHeight=height)
        write(root / photo.split / f"{photo.name}.json", dict(content, shapes=shapes))
    return root


def as_yolo(root, photos, masks=True):
    places = dict(train="C:\\Users\\me\\set\\images\\a", val="../images/b")
    write(root / "data.yaml", yaml.safe_dump(places) + f"names: [{', '.join(CLASSES)}]")
    for photo in photos:
        folder = "a" if photo.split == "train" else "b"
        write_image(root / "images" / folder / f"{photo.name}.png", photo.size)
        lines = []
        for name, polygon in photo.objects:
            x, y, width, height = box_of(polygon)
            values = polygon if masks else [x + width / 2, y + height / 2, width, height]
            fractions = (np.reshape(values, (-1, 2)) / photo.size).ravel()
            lines.append(" ".join(map(str, [CLASSES.index(name), *fractions])))
        write(root / "labels" / folder / f"{photo.name}.txt", "\r\n".join(lines))
    return root


def as_voc(root, photos, masks=True):
    write(root / "classes.txt", "\n".join(CLASSES))
    for split in {photo.split for photo in photos}:
        names = [photo.name for photo in photos if photo.split == split]
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(names))
    for photo in photos:
        write_image(root / "JPEGImages" / f"{photo.name}.png", photo.size)
        text = "<size><width>{}</width><height>{}</height></size>".format(*photo.size)
        for name, polygon in photo.objects:
            x, y, width, height = box_of(polygon)
            corners = dict(xmin=x, ymin=y, xmax=x + width, ymax=y + height)
            points = {f"{'xy'[i % 2]}{i // 2 + 1}": value for i, value in enumerate(polygon)}
            text += f"<object><name>{escape(name)}</name><bndbox>{_tags(corners)}</bndbox>"
            text += f"<polygon>{_tags(points)}</polygon>" * masks + "</object>"
        stale = "<filename>before_renaming.jpg</filename>"
        write(root / f"Annotations/{photo.name}.xml", f"<annotation>{stale}{text}</annotation>")
    return root


def _tags(values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def _by_split(root, photos):
    write(root / "classes.txt", "\n".join(CLASSES))
    for photo in photos:
        write_image(root / photo.split / f"{photo.name}.png", photo.size)
    return {p.split: [other for other in photos if other.split == p.split] for p in photos}.items()


def as_cvat(root, photos, masks=True):
    text = "".join(f"<label><name>{escape(name)}</name></label>" for name in CLASSES)
    text = f"<meta><project><labels>{text}</labels></project></meta>"
    for photo in photos:
        write_image(root / "images" / photo.split / f"{photo.name}.png", photo.size)
        size = 'width="{}" height="{}"'.format(*photo.size)
        text += f'<image name="{photo.name}.png" subset="{photo.split}" {size}>'
        for name, polygon in photo.objects:
            x, y, width, height = box_of(polygon)
            points = ";".join(f"{x},{y}" for x, y in np.reshape(polygon, (-1, 2)))
            box = f'box xtl="{x}" ytl="{y}" xbr="{x + width}" ybr="{y + height}"'
            shape = f'polygon points="{points}"' if masks else box
            text += f'<{shape} label="{escape(name)}"/>'
        text += "</image>"
    write(root / "annotations.xml", f"<annotations>{text}</annotations>")
    return root


def as_label_studio(root, photos, masks=True):
    def task(photo):
        results = []
        for name, polygon in photo.objects:
            points = (100 * np.reshape(polygon, (-1, 2)) / photo.size).tolist()
            box = zip(("x", "y", "width", "height"), box_of(np.ravel(points)), strict=True)
            value = dict(points=points) if masks else dict(box)
            value["polygonlabels" if masks else "rectanglelabels"] = [name]
            width, height = photo.size
            results.append(dict(value=value, original_width=width, original_height=height))
        image = f"/data/upload/3/5f0c2a9e-{quote(photo.name)}.png"
        return dict(data=dict(image=image), annotations=[dict(result=results)], predictions=[])

    for split, own in _by_split(root, photos):
        write(root / f"{split}.json", [task(photo) for photo in own])
    return root


def as_via(root, photos, masks=True):
    def region(name, polygon):
        box = dict(zip(("x", "y", "width", "height"), box_of(polygon), strict=True), name="rect")
        outline = dict(name="polygon", all_points_x=polygon[0::2], all_points_y=polygon[1::2])
        return dict(shape_attributes=outline if masks else box, region_attributes=dict(is_a=name))

    for split, own in _by_split(root, photos):
        entries = [
            dict(filename=f"{photo.name}.png", regions=[region(*each) for each in photo.objects])
            for photo in own
        ]
        write(root / split / "via_region_data.json", {e["filename"] + "1": e for e in entries})
    return root


WRITERS = [as_coco, as_labelme, as_yolo, as_voc, as_cvat, as_label_studio, as_via]
TRIANGLE = [2, 3, 22, 3, 2, 23]
PHOTOS = [
    Photo("a", "train", objects=[("cat", TRIANGLE), ("no", [10, 10, 30, 10, 30, 20, 10, 20])]),
    Photo("b", "train", objects=[(CLASSES[2], TRIANGLE)]),
    Photo("c", "val", objects=[(name, TRIANGLE) for name in CLASSES]),
]


def read(root, **choices):
    """The dataset, and its problems as one text."""
    found = inspect_datasets([root], root.parent / "scratch", everything=True, **choices)
    return found.dataset, "\n".join(f"{each.severity}: {each.message}" for each in found.problems)


def objects_in(dataset):
    return {
        (sample.split, sample.image.stem): [
            (each.name, np.round(each.box, 6).tolist(), round(each.area, 6))
            for each in sample.instances
        ]
        for sample in dataset.samples
    }


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    write(path, content)
