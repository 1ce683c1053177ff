"""Models that read their answer from the image's colours, so that the right one is known."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from swin_dense.images import rle
from swin_dense.tasks.base import Prepared
from swin_dense.tasks.detection.result import Detections
from swin_dense.tasks.segmentation.stitching import ClassScores

CLASSES = ("cat", "7 собак", "<b>&: 'x'")


def detections_in(ids, with_masks=True, labels=None, scores=None):
    """One object for each value in `ids` but 0, the highest first."""
    masks = [ids == number for number in np.unique(ids)[::-1] if number]
    spans = [np.nonzero(mask) for mask in masks]
    boxes = [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] for ys, xs in spans]
    return Detections(
        boxes=np.array(boxes, np.float32).reshape(-1, 4),
        scores=np.array([0.9 if scores is None else scores[m][0] for m in masks], np.float32),
        labels=np.array([0 if labels is None else labels[m][0] for m in masks], np.int64),
        masks=[rle.encode(mask) for mask in masks] if with_masks else None,
        class_names=CLASSES,
        height=ids.shape[0],
        width=ids.shape[1],
    )


@dataclass
class PerfectModel:
    """Red is an object's score in 255ths, and green a class in hundreds."""

    task: str = "detection"
    with_masks: bool = True
    path: Path = Path("perfect.pth")
    class_names: tuple = CLASSES
    channels: int = 3
    pixel_type: str = "uint8"
    tile: int | None = None
    score_thr: float = 0.0
    max_dets: int | None = None
    validation: dict = field(default_factory=dict)
    description: str = "cpu, exact"
    thresholds: list = field(default_factory=list)  # that each run was given
    batches: list = field(default_factory=list)  # the sizes of the images in each

    def prepare(self, pixels, *, native_size):
        return Prepared(pixels.copy(), pixels.shape, pixels.shape[:2])

    def configure(self, **settings):
        pass

    def run(self, batch, score_thr=0):
        self.thresholds.append(score_thr)
        self.batches.append([each.size for each in batch])
        return [self._output(each.data[..., 0], (each.data[..., 1] + 25) // 100) for each in batch]

    def _output(self, red, labels):
        if self.task == "detection":
            return detections_in(red, self.with_masks, labels, red / 255)
        return ClassScores(2 * np.float32(labels == np.arange(3)[:, None, None]))


def scene(height=120, width=160):
    """A ring with score 0.94, a thing in two parts (0.78), a disc (0.59) and a square (0.2)."""
    pixels = np.zeros((height, width, 3), np.uint8)
    ys, xs = np.mgrid[:height, :width]
    pixels[abs(np.hypot(xs - 40, ys - 35) - 20) < 7] = 240, 100, 0
    pixels[15:40, 90:110] = pixels[30:55, 120:150] = 200, 200, 0
    pixels[np.hypot(xs - 110, ys - 90) < 22] = 150, 0, 0
    pixels[85:105, 20:45] = 50, 100, 0
    return pixels


def write_video(path, frames, ticks=None, rotation=0, mirrored=False, pixel_aspect=None):
    """Without loss, at ten ticks a second."""
    import av

    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264rgb", 10, options={"qp": "0", "preset": "ultrafast"})
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], "rgb24"
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for tick, pixels in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = tick
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
