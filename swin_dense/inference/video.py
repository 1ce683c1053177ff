"""Reading and writing videos with PyAV."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from heapq import heappop, heappush
from inspect import GEN_CLOSED, getgeneratorstate
from pathlib import Path
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from ..errors import DataError
from ..images.reading import naming_faults
from ..installation import require_packages
from .stream import ahead

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".flv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
)
_TICK = Fraction(1, 90_000)  # MPEG's clock
_BT601 = 6  # FFmpeg's code for the colour matrix that it converts with by default
_PQ, _HLG, _BT2020 = 16, 18, 9  # its codes for HDR's two transfer functions, and their primaries
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
_BT2020_LUMA = np.array([0.2627, 0.678, 0.0593], np.float32)
_KNEE = 0.75


class Frame(NamedTuple):
    number: int  # from 0; damaged frames count too
    time: float  # seconds since the first frame
    pixels: np.ndarray  # RGB


class DamagedFrame(DataError):
    def __init__(self, path: Path, frame: int, time: float) -> None:
        super().__init__(f"{path}: frame {frame}, at {time:.2f} s, is damaged.")
        self.frame = frame


def is_video(path: str | Path) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def frames_of(path: Path) -> Iterator[Frame | DamagedFrame]:
    """Yield each frame as a player shows it, or an error in its place. A thread decodes ahead.

    Raises a DataError after the last frame if the video ends before its stated length.
    """
    frames = _decode(path)
    until_the_end = iter(lambda: getgeneratorstate(frames), GEN_CLOSED)
    return filter(None, ahead(lambda _: next(frames, None), until_the_end, 1))


def _decode(path: Path) -> Generator[Frame | DamagedFrame, None, None]:
    with _video_stream(path) as stream:
        from av.video.reformatter import VideoReformatter

        # The one that frames share outlives the video. A process forked by another thread, such as
        # a loader's worker, then frees it, and waits for its threads for ever.
        converter = VideoReformatter()
        start, rate, matrix, good = None, _rate(stream), None, 0
        for number, (time, frame) in enumerate(_frames_in_order(path, stream)):
            time = float(number / rate) if time is None else time
            start = time if start is None else start
            if frame is None or frame.is_corrupt:
                yield DamagedFrame(path, number, time - start)
                continue
            matrix = matrix if good else frame.side_data.get("DISPLAYMATRIX")
            width = round(frame.width * (stream.sample_aspect_ratio or 1))
            is_hdr = frame.color_trc in (_PQ, _HLG)
            rgb = converter.reformat(frame, width, format="rgb48le" if is_hdr else "rgb24")
            pixels = rgb.to_ndarray()
            if is_hdr:
                pixels = _tone_map(pixels, frame.color_trc, frame.color_primaries == _BT2020)
            yield Frame(number, time - start, np.ascontiguousarray(_turn(pixels, matrix)))
            good += 1
        if not good:
            raise DataError(f"{path} holds no frame that can be read. Replace or remove it.")


def _frames_in_order(path: Path, stream: Any) -> Iterator[tuple[float | None, Any]]:
    """Yield each frame's time and the frame, or None for a frame that cannot be decoded."""
    import av

    # Not the codec's frame threads: they report a fault some packets late, and lose good frames.
    stream.thread_type = "SLICE"
    lost: list[float] = []  # a heap of times, since packets are not in the order of display
    ends: dict[int, float] = defaultdict(float)  # of each stream, in seconds
    packets = 0
    for packet in stream.container.demux():
        stamp = packet.dts if packet.pts is None else packet.pts
        time = ends[packet.stream.index] if stamp is None else float(stamp * packet.time_base)
        end = time + float((packet.duration or 0) * (packet.time_base or 0))
        ends[packet.stream.index] = max(ends[packet.stream.index], end)
        if packet.stream.index != stream.index:
            continue
        packets += packet.size > 0
        try:
            frames = packet.decode()
        except av.FFmpegError:
            heappush(lost, time)
            continue
        for frame in frames:
            while lost and (frame.time is None or lost[0] < frame.time):
                yield heappop(lost), None
            yield frame.time, frame
    yield from ((time, None) for time in sorted(lost))
    _require_whole(path, stream, packets, ends)


def _require_whole(path: Path, stream: Any, packets: int, ends: dict[int, float]) -> None:
    """Compare where the packets end with the length that the file states."""
    if not stream.frames:  # the file's length is that of its longest stream, which may be sound
        stated, end = (stream.container.duration or 0) / 1e6, max(ends.values(), default=0)
        slack = 2.5
    elif packets < stream.frames:  # which is no proof yet: an edit list may leave frames out
        is_avi = stream.container.format.name == "avi"  # whose duration FFmpeg fits to a cut file
        stated = float((stream.frames if is_avi else stream.duration or 0) * stream.time_base)
        end, slack = ends[stream.index], 0.5
    else:
        return
    if 0 < end < stated - slack / _rate(stream):
        raise DataError(
            f"{path} is cut off: it ends after {end:.2f} of its {stated:.2f} seconds. "
            "Copy it again."
        )


def _tone_map(pixels: np.ndarray, transfer: int, wide_gamut: bool) -> np.ndarray:
    """Convert 16-bit HDR to 8-bit BT.709, with reference white (203 nits, BT.2408) near the top.

    Light below the knee is kept as it is. Brighter light is compressed into what is left.
    """
    light = _light_table(transfer)[pixels]  # 1 is reference white
    if transfer == _HLG:  # it encodes the scene's light; this is a 1,000-nit display's response
        light *= (light @ _BT2020_LUMA)[..., None] ** 0.2 * (1000 / 203)
    if wide_gamut:
        light = cv2.transform(light, _BT2020_TO_BT709).clip(0)
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(_KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= ((_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak)[..., None]
    return (light ** (1 / 2.4) * 255 + 0.5).astype(np.uint8)


@cache
def _light_table(transfer: int) -> np.ndarray:
    """The light of each 16-bit signal, by BT.2100's formulas."""
    signal = np.linspace(0, 1, 1 << 16, dtype=np.float32)
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    root = signal ** (1 / 78.84375)
    ratio = (root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)
    return ratio ** (1 / 0.1593017578125) * (10_000 / 203)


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
    require_packages(f"Reading {path}", "av")
    import av

    # A playlist under a video's name must not make FFmpeg open the addresses in it.
    options = {"protocol_whitelist": "file"}
    with naming_faults(path), av.open(str(path.absolute()), options=options) as container:
        if not container.streams.video:
            raise DataError(f"{path} holds no video. Replace or remove it.")
        yield container.streams.best("video")


def _turn(pixels: np.ndarray, matrix: Any) -> np.ndarray:
    """Turn and mirror by FFmpeg's display matrix, which shows x, y at ax + cy, bx + dy."""
    if matrix is None:
        return pixels
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _rate(stream: Any) -> Fraction:
    return stream.average_rate or stream.guessed_rate or Fraction(25)
