"""A batch of prompts' images and clips, in the order in which the prompts name them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from m4.errors import UsageError
from m4.models.image_inputs import STILL
from m4.models.language.tokens import IMAGE
from m4.processing.images import image_size, load_image, pages_of
from m4.processing.pixels import ImageProcessor, flattened
from m4.processing.prompts import VIDEO, ImageMarkup
from m4.processing.video import Clip, each_frame, sample_clip


@dataclass
class Media:
    fitter: ImageProcessor
    markup: ImageMarkup
    # What stands in the text for each image or clip.
    written: list[str] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def gather(self, prompts: list[str], images: Any, videos: Any, metadata: Any) -> None:
        """Without videos, `<video>` is only text."""
        ordered = iter(_in_prompt_order(images, [prompt.count(IMAGE) for prompt in prompts]))
        clips, described = _clips(videos, sum(prompt.count(VIDEO) for prompt in prompts)), flattened(metadata or [])
        for tag in re.findall(f"{IMAGE}|{VIDEO}" if clips else IMAGE, "\n".join(prompts)):
            if tag == IMAGE:
                self._add_image(next(ordered))
            else:
                self._add_clip(clips.pop(0), described.pop(0) if described else None)

    def inputs(self) -> dict[str, Any]:
        timed = {"frame_times": self.times} if self.markup.joins_frames and set(self.times) != {STILL} else {}
        return self.fitter.inputs(self.views) | timed if self.views else {}

    def _add_image(self, source: Any) -> None:
        """As in training, all of a TIFF's pages stand where the file does."""
        written = []
        for image in map(load_image, pages_of(source) or [source]):
            written.append(self.markup.of(self.fitter.grid(image.size)))
            self.views += self.fitter.fit(image)
            self.times.append(STILL)
        self.written.append("".join(written))

    def _add_clip(self, source: Any, metadata: Any) -> None:
        if metadata is None or isinstance(source, str | bytes) or not hasattr(source, "__len__"):
            clip = sample_clip(source, self.fitter.settings)
            frames = each_frame(source, clip)
        else:
            clip, frames = _as_described(source, metadata), map(load_image, source)
        self.written.append(self.markup.of_clip(clip, self.fitter.grid(clip.size)))
        self.views += self.fitter.fit_frames(frames)
        self.times += [time - clip.times[0] for time in clip.times]


def _as_described(frames: Any, metadata: Any) -> Clip:
    """Frames that are chosen already, with transformers' `video_metadata`."""
    given = metadata if isinstance(metadata, Mapping) else vars(metadata)
    numbers = range(len(frames)) if given.get("frames_indices") is None else given["frames_indices"]
    if not given.get("fps") or len(numbers) != len(frames) or sorted(set(numbers)) != list(numbers):
        raise UsageError("video_metadata needs an fps, and rising frames_indices with one for each frame.")
    times = tuple(float(number / given["fps"]) for number in numbers)
    return Clip(given.get("duration") or times[-1], image_size(frames[0]), times, given["fps"])


def _clips(videos: Any, count: int) -> list[Any]:
    """A list holds clips, or is itself one if it holds frames."""

    def is_frame(value: Any) -> bool:
        is_named = isinstance(value, str | Path) and str(value).lower().endswith((".png", ".jpg", ".jpeg", ".webp"))
        return is_named or isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3

    def found(value: Any) -> list[Any]:
        if isinstance(value, list | tuple) and not (value and is_frame(value[0])):
            return [clip for entry in value for clip in found(entry)]
        return [] if value is None else [value]

    if (clips := found(videos)) and len(clips) != count:
        raise UsageError(f"The text has {count} {VIDEO} placeholders for {len(clips)} videos.")
    return clips


def _in_prompt_order(images: Any, counts: list[int]) -> list[Any]:
    listed = [] if images is None else list(images) if isinstance(images, list | tuple) else [images]
    if not any(entry is None or isinstance(entry, list | tuple) for entry in listed):
        if len(listed) != sum(counts):
            raise UsageError(f"The text has {sum(counts)} {IMAGE} placeholders for {len(listed)} images.")
        return listed
    if len(listed) != len(counts):
        raise UsageError(f"There are {len(counts)} prompts but {len(listed)} lists of images.")
    groups = [[] if entry is None else entry if isinstance(entry, list | tuple) else [entry] for entry in listed]
    for index, (group, count) in enumerate(zip(groups, counts, strict=True)):
        if len(group) != count:
            raise UsageError(f"Prompt {index} has {count} {IMAGE} placeholders for {len(group)} images.")
    return [image for group in groups for image in group]
