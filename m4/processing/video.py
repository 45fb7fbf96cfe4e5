"""Choosing a clip's frames, and decoding those alone."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from m4.errors import UsageError, extra, first_line, is_passing
from m4.models.vision.backend import ImageSettings
from m4.processing.images import MAX_PIXELS, ImageInput, image_size, load_image

# A file, its bytes, or frames that stand `1 / video_fps` seconds apart.
VideoInput = str | os.PathLike[str] | bytes | Sequence[ImageInput]
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ogv", ".flv", ".wmv", ".3gp")
MAX_SECONDS = 4 * 3600
# FFmpeg's other readers include playlists, which open further files and addresses.
_CONTAINERS = "mov,matroska,avi,gif,mpeg,mpegts,ogg,flv,asf"
# A frame that is further ahead than this is sought, and a nearer one is decoded up to.
_SEEK_SECONDS = 2.0
# Containers round their times, and their sound may outlast their frames.
_ROUNDING_SECONDS, _EARLY_END_SECONDS = 2e-3, 0.5


@dataclass(frozen=True)
class Clip:
    seconds: float
    # Of an upright frame.
    size: tuple[int, int]
    # When the chosen frames are on show.
    times: tuple[float, ...]
    frames_per_second: float


def sample_clip(
    source: VideoInput, settings: ImageSettings, max_pixels: int = MAX_PIXELS, max_seconds: float = MAX_SECONDS
) -> Clip:
    """Frames are spread evenly from the first to the last. No more than the first is decoded."""
    if _is_file(source):
        with _opened(source, max_pixels) as (container, stream):
            seconds = _length(container, stream)
            rate = float(stream.average_rate or stream.guessed_rate or 25)
            size = _upright(next(container.decode(stream)), stream).size
    else:
        frames: Any = source
        if not len(frames):
            raise UsageError("The video has no frames.")
        seconds, rate, size = len(frames) / settings.video_fps, settings.video_fps, image_size(frames[0], max_pixels)
    if seconds > max_seconds:
        raise UsageError(f"The video lasts {seconds:.0f} seconds, more than max_video_seconds={max_seconds:g}.")
    total = max(1, round(seconds * rate))
    count = min(total, settings.max_frames, max(2, round(seconds * settings.video_fps)))
    return Clip(seconds, size, tuple((np.linspace(0, total - 1, count, dtype=int) / rate).tolist()), rate)


def read_frames(source: Any, clip: Clip, max_pixels: int = MAX_PIXELS) -> list[Image.Image]:
    if not _is_file(source):
        return [load_image(source[round(time * clip.frames_per_second)], max_pixels) for time in clip.times]
    with _opened(source, max_pixels) as (container, stream):
        return [_upright(frame, stream) for frame in _on_show(container, stream, clip.times)]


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


def _length(container: Any, stream: Any) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if container.duration and len(container.streams) == 1:
        return container.duration / 1e6 - float((stream.start_time or 0) * stream.time_base)
    # A recording may not say how long it is.
    ends = [packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None]
    container.seek(0)
    return float((max(ends, default=0) - (stream.start_time or 0)) * stream.time_base)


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


def _upright(frame: Any, stream: Any) -> Image.Image:
    width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
    # PyAV's shared scaler has threads, which a forked worker would wait for without end.
    scaler = extra("av.video.reformatter", "video").VideoReformatter()
    image = Image.fromarray(scaler.reformat(frame, width, frame.height, "rgb24", threads=1).to_ndarray())
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image
