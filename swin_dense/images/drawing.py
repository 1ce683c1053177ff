"""Pictures of objects, label maps and captions, on images of any size, depth and channels.

A picture has its image's size, with a legend or caption added below, except that a tiny image is
enlarged until text fits on it and one above `max_side` is reduced. Images are never changed.
"""

from collections.abc import Mapping, Sequence
from math import ceil, sqrt
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from .colours import Colour, colour_of, ink_on, palette, strips, to_picture
from .fonts import line_height, set_text
from .rle import Patch

MIN_SIDE = 256
MAX_SIDE = 16384
MIN_TEXT = 11
LEGEND_ENTRIES = 48
_PAPER: Colour = (255, 255, 255)


def draw_instances(
    image: np.ndarray,
    boxes_xyxy: Any,
    labels: Any,
    names: Sequence[str],
    *,
    scores: Any = None,
    masks: Sequence[Mapping[str, Any] | None] | None = None,
    colours: Sequence[Colour] | None = None,
    max_side: int = MAX_SIDE,
) -> Image.Image:
    """Boxes, names and COCO RLE masks. An object whose name is empty gets no tag.

    Unless they are given, colours follow classes, or objects if there is one class.
    """
    picture = _canvas(image, max_side)
    scale = np.array(picture.size) / image.shape[1::-1]
    boxes = np.asarray(boxes_xyxy, np.float64).reshape(-1, 4) * np.tile(scale, 2)
    boxes = np.nan_to_num(boxes).clip(0, np.tile(picture.size, 2))
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    # Small objects on a huge image are looked at close up, so their marks stay small too.
    text_sizes = np.clip(sides / 6, MIN_TEXT, _text_size(picture)).round().astype(int).tolist()
    if colours is None:
        colours = [colour_of(int(label) if len(names) > 1 else i) for i, label in enumerate(labels)]

    line_widths = [max(1, round(size / 8)) for size in text_sizes]
    smallest_first = np.argsort(sides, kind="stable")
    if masks is not None:
        tinted = np.zeros(picture.size[::-1], bool)
        for i in smallest_first:
            if (mask := masks[i]) is not None:
                _paint_mask(picture, mask, colours[i], line_widths[i], tinted)
    draw = ImageDraw.Draw(picture)
    for i in smallest_first[::-1]:
        x0, y0, x1, y1 = boxes[i].round().astype(int).tolist()
        corners = (x0, y0, max(x0, x1 - 1), max(y0, y1 - 1))
        draw.rectangle(corners, outline=colours[i], width=line_widths[i])

    tags = _Tags(picture)
    for i in range(len(boxes)) if scores is None else np.argsort(-np.asarray(scores)):
        text = names[int(labels[i])] + ("" if scores is None else f" {float(scores[i]):.2f}")
        if not text:
            continue
        line = set_text(text, text_sizes[i], picture.width)
        x0, y0, x1, y1 = boxes[i]
        heights = (y0 - line.height, y0, y1, y1 - line.height, (y0 + y1) / 2)
        tags.add(line, colours[i], [(x, y) for x in (x0, x1 - line.width) for y in heights])
    tags.draw()
    return picture


def draw_label_map(
    image: np.ndarray,
    label_map: np.ndarray,
    names: Sequence[str],
    *,
    objects: np.ndarray | None = None,
    max_side: int = MAX_SIDE,
) -> Image.Image:
    """Class colours, names on large regions, and a legend. Values with no name stay unpainted.

    `objects` is a map of the same size, whose regions get white borders.
    """
    picture = _canvas(image, max_side)
    rows_of = _nearest(label_map.shape[0], picture.height)
    columns_of = _nearest(label_map.shape[1], picture.width)
    for rows in strips(picture.height, picture.width):
        strip = np.ix_(np.append(rows_of[max(rows.start - 1, 0)], rows_of[rows]), columns_of)
        labels, edge = _with_edges(label_map[strip])
        opacity = np.where(edge, np.uint8(230), np.uint8(120))
        opacity[(labels < 0) | (labels >= len(names))] = 0
        paint = palette().take(labels.astype(np.uint8), axis=0)
        picture.paste(Image.fromarray(paint), (0, rows.start), Image.fromarray(opacity))
        if objects is not None:
            picture.paste(_PAPER, (0, rows.start), Image.fromarray(_with_edges(objects[strip])[1]))

    shares = class_pixel_counts(label_map, len(names)) / label_map.size
    present = [int(label) for label in np.argsort(-shares, kind="stable") if shares[label] > 0]
    shown = present[:LEGEND_ENTRIES]
    _name_regions(picture, label_map, {label: names[label] for label in shown})
    entries = [(colour_of(label), f"{names[label]} {_percent(shares[label])}") for label in shown]
    if len(present) > len(shown):
        entries.append((_PAPER, f"and {len(present) - len(shown)} more"))
    return _with_legend(picture, entries)


def draw_caption(
    image: np.ndarray | Image.Image, lines: Sequence[str], *, max_side: int = MAX_SIDE
) -> Image.Image:
    """Lines of text below an image, or below a picture drawn by one of the functions above."""
    picture = image if isinstance(image, Image.Image) else _canvas(image, max_side)
    size = _text_size(picture)
    sheet = _extended(picture, len(lines) * line_height(size) + size // 2)
    for row, text in enumerate(lines):
        top = picture.height + size // 4 + row * line_height(size)
        sheet.paste(ink_on(_PAPER), (0, top), set_text(text, size, sheet.width))
    return sheet


def class_pixel_counts(label_map: np.ndarray, classes: int) -> np.ndarray:
    """Pixels of each class. In strips, since `bincount` copies its input to 64 bits."""
    counts = np.zeros(classes, np.int64)
    for rows in strips(*label_map.shape):
        labels = label_map[rows]
        counts += np.bincount(labels[(labels >= 0) & (labels < classes)], minlength=classes)
    return counts


class _Tags:
    """Names on coloured ground, each in the first of its places that covers no earlier one."""

    CELL = 4

    def __init__(self, picture: Image.Image) -> None:
        self.picture = picture
        self.taken = np.zeros(np.array(picture.size[::-1]) // self.CELL + 1, bool)
        self.placed: list[tuple[Image.Image, Colour, int, int]] = []

    def add(self, line: Image.Image, colour: Colour, places: list[tuple[float, float]]) -> None:
        right, bottom = self.picture.width - line.width, self.picture.height - line.height
        inside = [(round(max(0, min(x, right))), round(max(0, min(y, bottom)))) for x, y in places]
        x, y = min(inside, key=lambda place: np.count_nonzero(self._cells(line, *place)))
        self._cells(line, x, y)[...] = True
        self.placed.append((line, colour, x, y))

    def draw(self) -> None:
        for line, colour, x, y in reversed(self.placed):
            self.picture.paste(colour, (x, y, x + line.width, y + line.height))
            self.picture.paste(ink_on(colour), (x, y), line)

    def _cells(self, line: Image.Image, x: int, y: int) -> np.ndarray:
        x0, y0, x1, y1 = (edge // self.CELL for edge in (x, y, x + line.width, y + line.height))
        return self.taken[y0:y1, x0:x1]


def _canvas(image: np.ndarray, max_side: int) -> Image.Image:
    picture = to_picture(image)
    side = max(picture.size)
    scale = min(ceil(MIN_SIDE / side), max_side / side)
    if scale == 1:
        return picture
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    return picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)


def _text_size(picture: Image.Image) -> int:
    return max(MIN_TEXT + 1, round(sqrt(picture.width * picture.height) / 50))


def _nearest(source: int, target: int) -> np.ndarray:
    return (2 * np.arange(target) + 1) * source // (2 * target)


def _with_edges(strip: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All rows but the first, and where they differ from the pixel above or on the left."""
    values, edge = strip[1:], strip[1:] != strip[:-1]
    edge[:, 1:] |= values[:, 1:] != values[:, :-1]
    return values, edge


def _paint_mask(
    picture: Image.Image, rle: Mapping[str, Any], colour: Colour, line: int, tinted: np.ndarray
) -> None:
    """Outline a mask, and tint those of its pixels that no other mask has, so the photo shows."""
    patch = Patch.from_rle(rle)
    scale = np.array(picture.size) / rle["size"][::-1]
    x0, y0, x1, y1 = (np.tile(scale, 2) * patch.box).round().astype(int).tolist()
    if x0 == x1 or y0 == y1:
        return
    inside: Any = np.ascontiguousarray(patch.pixels).view(np.uint8)
    if inside.shape != (y1 - y0, x1 - x0):
        inside = cv2.resize(inside, (x1 - x0, y1 - y0), interpolation=cv2.INTER_NEAREST_EXACT)
    kernel = np.ones((2 * line + 1, 2 * line + 1), np.uint8)
    core = cv2.erode(inside, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
    opacity = (inside - core) * np.uint8(235)
    opacity += core * ~tinted[y0:y1, x0:x1] * np.uint8(100)
    tinted[y0:y1, x0:x1] |= inside.view(bool)
    picture.paste(colour, (x0, y0), Image.fromarray(opacity))


def _name_regions(picture: Image.Image, label_map: np.ndarray, names: dict[int, str]) -> None:
    """Writes each name at the point deepest inside its class, if there is room for it."""
    step = ceil(max(label_map.shape) / 256)
    coarse = np.pad(label_map[::step, ::step].astype(np.int32), 1, constant_values=-1)
    scale = step * picture.width / label_map.shape[1]
    size, tags = _text_size(picture), _Tags(picture)
    for label, name in names.items():
        depth = cv2.distanceTransform((coarse == label).view(np.uint8), cv2.DIST_L2, 3)
        if depth.max() * scale >= 0.7 * size:
            row, column = divmod(int(depth.argmax()), depth.shape[1])
            line = set_text(name, size, picture.width)
            x, y = (column - 0.5) * scale - line.width / 2, (row - 0.5) * scale - line.height / 2
            tags.add(line, colour_of(label), [(x, y), (x, y + line.height), (x, y - line.height)])
    tags.draw()


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else "<1%"


def _with_legend(picture: Image.Image, entries: list[tuple[Colour, str]]) -> Image.Image:
    size = _text_size(picture)
    margin, pitch, width = size // 2, line_height(size), max(picture.width, MIN_SIDE)
    placed, x, y = [], margin, picture.height + margin
    for colour, text in entries:
        line = set_text(text, size, width - size - 2 * margin)
        if x + size + line.width > width:
            x, y = margin, y + pitch
        placed.append((colour, line, x, y))
        x += size + line.width + margin
    sheet = _extended(picture, y + pitch + margin - picture.height)
    for colour, line, x, y in placed:
        top = y + (pitch - size) // 2
        sheet.paste(colour, (x, top, x + size, top + size))
        sheet.paste(ink_on(_PAPER), (x + size, y), line)
    return sheet


def _extended(picture: Image.Image, extra_height: int) -> Image.Image:
    sheet = Image.new("RGB", (max(picture.width, MIN_SIDE), picture.height + extra_height), _PAPER)
    sheet.paste(picture)
    return sheet
