"""Choosing a clip's frames, and decoding those alone."""

import io
import math
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from PIL import Image

from m4.errors import UsageError, extra, first_line, is_passing
from m4.models.vision.backend import ImageSettings
from m4.processing.images import MAX_PIXELS, ImageInput, image_size, load_image

# A file, its bytes, or frames that stand `1 / video_fps` seconds apart.
VideoInput = str | os.PathLike[str] | bytes | Sequence[ImageInput]
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ogv", ".flv", ".wmv", ".3gp")
MAX_SECONDS = 4 * 3600
# The seconds at which a part of a video begins and ends.
Span = tuple[float, float]
WHOLE: Span = (0.0, math.inf)
# FFmpeg's other readers include playlists, which open further files and addresses.
_CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,ogg,flv,asf"
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
# A frame that is further ahead than this is sought, and a nearer one is decoded up to.
_SEEK_SECONDS = 2.0
# Containers round their times, and their sound may outlast their frames.
_ROUNDING_SECONDS, _EARLY_END_SECONDS = 2e-3, 0.5


@dataclass(frozen=True)
class Clip:
    seconds: float
    # Of an upright frame.
    size: tuple[int, int]
    # When the chosen frames are on show, from `start`.
    times: tuple[float, ...]
    frames_per_second: float
    # Where in its file the clip begins.
    start: float = 0.0


def sample_clip(
    source: VideoInput,
    settings: ImageSettings,
    max_pixels: int = MAX_PIXELS,
    max_seconds: float = MAX_SECONDS,
    span: Span = WHOLE,
) -> Clip:
    """Frames are spread evenly from the span's first to its last. No more than the file's first is decoded."""
    if _is_file(source):
        with _opened(source, max_pixels) as (container, stream):
            seconds = _length(container, stream)
        # Measuring may read to the end, and not every container can seek back.
        with _opened(source, max_pixels) as (container, stream):
            rate = float(stream.average_rate or stream.guessed_rate or 25)
            first = next(container.decode(stream))
            size = _upright(first, stream, _mirrored_turn(first)).size
    else:
        frames: Any = source
        if not len(frames):
            raise UsageError("The video has no frames.")
        if span != WHOLE:
            raise UsageError(
                "A list of frames has no times to cut by. If it is cut already, set ignore: [video_start, video_end]."
            )
        seconds, rate, size = len(frames) / settings.video_fps, settings.video_fps, image_size(frames[0], max_pixels)
    start, end = (math.ceil((min(time, seconds) - _ROUNDING_SECONDS) * rate) / rate for time in span)
    if span != WHOLE:
        if span[0] >= seconds:
            raise UsageError(f"The video lasts {seconds:.1f} seconds, so it has nothing from {span[0]:g} seconds on.")
        # A span between two frames' starts shows the earlier frame.
        start = min(start, end - 1 / rate) if end > 0 else 0.0
        seconds = end - start
    if seconds > max_seconds:
        raise UsageError(f"The video lasts {seconds:.0f} seconds, more than max_video_seconds={max_seconds:g}.")
    return Clip(seconds, size, tuple((settings.frame_numbers(seconds, rate) / rate).tolist()), rate, start)


def each_frame(source: Any, clip: Clip, max_pixels: int = MAX_PIXELS) -> Iterator[Image.Image]:
    """One at a time, so that a caller who reduces them never holds more than one at its full size."""
    if not _is_file(source):
        yield from (load_image(source[round(time * clip.frames_per_second)], max_pixels) for time in clip.times)
        return
    with _opened(source, max_pixels) as (container, stream):
        for number, frame in enumerate(_on_show(container, stream, [clip.start + time for time in clip.times])):
            # Asked once, since PyAV then keeps the frame until the next garbage collection.
            if not number:
                mirrored_turn = _mirrored_turn(frame)
            yield _upright(frame, stream, mirrored_turn)


def _is_file(source: VideoInput) -> bool:
    return isinstance(source, str | os.PathLike | bytes)


@contextmanager
def _opened(source: Any, max_pixels: int) -> Iterator[tuple[Any, Any]]:
    av, name = extra("av", "video"), "the video" if isinstance(source, bytes) else os.fspath(source)
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file,
            av.open(file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="replace") as container,
        ):
            if container.format.name == "asf" and _is_cut_short(file):
                raise EOFError("it breaks off before its end")
            if (stream := container.streams.best("video")) is None:
                raise UsageError(f"Cannot decode {name}: it has no frames.")
            if stream.width * stream.height > max_pixels:
                raise UsageError(f"Too many pixels in a frame of {name}: the limit (max_pixels) is {max_pixels}.")
            stream.thread_count = 1
            yield container, stream
    except FileNotFoundError:
        raise UsageError(f"{name} does not exist.") from None
    except (av.FFmpegError, EOFError, OSError, StopIteration) as error:
        if is_passing(error) and not isinstance(error, av.FFmpegError):
            raise
        raise UsageError(f"Cannot decode {name}: {getattr(error, 'strerror', None) or first_line(error)}.") from error


def _is_cut_short(file: IO[bytes]) -> bool:
    """Whether an ASF file is smaller than its header says. FFmpeg would take it for a shorter video."""
    place, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(0)
    properties = file.read(2**16).partition(_ASF_PROPERTIES)[2]
    file.seek(place)
    # A broadcast, which the lowest bit of the flags marks, does not know its size.
    return len(properties) > 72 and not properties[72] & 1 and int.from_bytes(properties[24:32], "little") > size


def _length(container: Any, stream: Any) -> float:
    """Of the frames, which the sound may outlast."""
    is_alone, first = len(container.streams) == 1, float((stream.start_time or 0) * stream.time_base)
    # ASF gives each stream the length of the whole file.
    if stream.duration and (is_alone or container.format.name != "asf"):
        return float(stream.duration * stream.time_base)
    if container.duration and is_alone:
        return container.duration / 1e6 - first
    # A recording may not say how long it is.
    ends = dict.fromkeys((each.index for each in container.streams), 0.0)
    for packet in container.demux():
        if (time := packet.dts if packet.pts is None else packet.pts) is not None:
            end = float((time + (packet.duration or 0)) * packet.time_base)
            ends[packet.stream_index] = max(ends.get(packet.stream_index, 0.0), end)
    if (container.duration or 0) / 1e6 > max(ends.values()) + _EARLY_END_SECONDS:
        raise EOFError(f"it breaks off after {max(ends.values()):.1f} seconds")
    return max(0.0, ends[stream.index] - first)


def _on_show(container: Any, stream: Any, times: Sequence[float]) -> Iterator[Any]:
    """For each time, the last frame that starts by then. That holds whatever the frame rate does."""
    first = stream.start_time or 0

    def start(frame: Any) -> float:
        return float(((first if frame.pts is None else frame.pts) - first) * stream.time_base)

    decoded = container.decode(stream)
    shown = following = next(decoded)
    for time in times:
        if following is not None and time - start(following) > _SEEK_SECONDS:
            # Some containers land after the time that is asked for.
            for earlier in (0, 1, 15, time):
                container.seek(first + int(max(0, time - earlier) / stream.time_base), stream=stream)
                decoded = container.decode(stream)
                if (following := next(decoded, None)) is not None and start(following) <= time + _ROUNDING_SECONDS:
                    break
        while following is not None and start(following) <= time + _ROUNDING_SECONDS:
            if following.is_corrupt:
                raise EOFError(f"its frame at {start(following):.1f} seconds is damaged")
            shown, following = following, next(decoded, None)
        end = start(shown) + float((shown.duration or 0) * stream.time_base)
        if following is None and time > end + _EARLY_END_SECONDS:
            raise EOFError(f"it breaks off before {time:.1f} seconds")
        yield shown


def _mirrored_turn(frame: Any) -> int | None:
    """If the display matrix mirrors the frame, the degrees by which it then turns it to the left."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    return round(math.degrees(math.atan2(b, -a))) if a * d < b * c else None


def _upright(frame: Any, stream: Any, mirrored_turn: int | None) -> Image.Image:
    width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    # PyAV's shared scaler has threads, which a forked worker would wait for without end.
    scaler = extra("av.video.reformatter", "video").VideoReformatter()
    image = Image.fromarray(scaler.reformat(frame, width, frame.height, "rgb24", threads=1).to_ndarray())
    if mirrored_turn is not None:
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).rotate(mirrored_turn, expand=True)
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
