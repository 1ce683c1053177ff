"""Reading and writing videos with PyAV."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from ..errors import DataError
from ..images.reading import naming_faults
from ..messages import require_extra

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".flv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
)
_TICK = Fraction(1, 90_000)  # MPEG's clock
_BT601 = 6  # FFmpeg's code for the colour matrix that it converts with by default

_log = logging.getLogger("swin_dense")


def is_video(path: str | Path) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def frames_of(path: Path) -> Iterator[tuple[float, np.ndarray]]:
    """Each frame's time in seconds from the first, and its RGB pixels as a player shows them."""
    with _video_stream(path) as stream:
        from av.video.reformatter import VideoReformatter

        # The one that frames share outlives the video. A process forked by another thread, such as
        # a loader's worker, then frees it, and waits for its threads for ever.
        converter = VideoReformatter()
        stream.thread_type = "AUTO"  # the codec's threads decode ahead
        packets = count = 0
        start, rate = None, _rate(stream)
        for packet in stream.container.demux(stream):
            packets += packet.size > 0
            for frame in packet.decode():
                time = float(count / rate) if frame.pts is None else frame.time
                if start is None:
                    start, matrix = time, frame.side_data.get("DISPLAYMATRIX")
                width = round(frame.width * (stream.sample_aspect_ratio or 1))
                pixels = converter.reformat(frame, width, format="rgb24").to_ndarray()
                yield time - start, np.ascontiguousarray(_displayed(pixels, matrix))
                count += 1
        if count == 0:
            raise DataError(f"{path} holds no frame that can be read. Replace or remove it.")
        if packets < stream.frames:
            _log.warning(f"{path} may be cut off: it has {count:,} of {stream.frames:,} frames.")


def rate_and_length(path: Path) -> tuple[Fraction, int]:
    """Frames per second, and their number: an estimate, or 0, where the file does not say."""
    with _video_stream(path) as stream:
        seconds = (stream.container.duration or 0) / 1e6
        return _rate(stream), stream.frames or round(seconds * _rate(stream))


@contextmanager
def video_writer(file: IO[bytes], rate: Fraction) -> Iterator[Callable[[Image.Image, float], None]]:
    """Gives `write(picture, seconds)`, for H.264 in MP4 at the size of the first picture."""
    import av

    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("h264", rate, options={"preset": "veryfast"})
        stream.codec_context.time_base, stream.codec_context.colorspace = _TICK, _BT601
        last = -1

        def write(picture: Image.Image, seconds: float) -> None:
            nonlocal last
            if last < 0:  # players need even sides
                stream.width, stream.height = (side + side % 2 for side in picture.size)
            if abs(picture.width - stream.width) > 1:  # the source has changed its size
                picture = picture.resize(
                    (stream.width, picture.height * stream.width // picture.width)
                )
            canvas = Image.new("RGB", (stream.width, stream.height), "white")
            canvas.paste(picture)
            frame = av.VideoFrame.from_image(canvas)
            last = max(last + 1, round(seconds / _TICK))
            frame.pts, frame.time_base = last, _TICK
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())


@contextmanager
def _video_stream(path: Path) -> Iterator[Any]:
    require_extra("video", f"Reading {path}", "av")
    import av

    # A playlist under a video's name must not make FFmpeg open the addresses in it.
    options = {"protocol_whitelist": "file"}
    with naming_faults(path), av.open(str(path.absolute()), options=options) as container:
        if not container.streams.video:
            raise DataError(f"{path} holds no video. Replace or remove it.")
        yield container.streams.best("video")


def _displayed(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """Turned and mirrored by FFmpeg's display matrix, which shows x, y at ax + cy, bx + dy."""
    if matrix is None:
        return pixels
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _rate(stream: Any) -> Fraction:
    return stream.average_rate or stream.guessed_rate or Fraction(25)
