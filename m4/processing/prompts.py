"""How images and clips are written among the text: one rule for training and for prompts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from m4.errors import extra
from m4.models.language.tokens import BOUNDARY, GLOBAL_VIEW, IMAGE, LFM2_ENDS, TILE
from m4.processing.video import Clip

# In a prompt, where a clip goes. It is no token.
VIDEO = "<video>"
_IMAGES = re.compile(f"(?:{BOUNDARY})?((?:{IMAGE}(?:{BOUNDARY})?)+)")


@dataclass(frozen=True)
class ImageMarkup:
    # 0 where an image has a token for each cell of its grid.
    image_seq_len: int
    # Idefics3's markup. In IDEFICS', neighbouring images share the boundary between them.
    tiled: bool
    # False for LLaVA's, in which nothing stands around an image.
    bounded: bool = True
    # Under cross-attention, a clip is written as one image.
    joins_frames: bool = False
    # LFM2-VL's, which has tokens of its own around an image, and none between its rows.
    as_lfm2: bool = False

    @property
    def shares_boundary(self) -> bool:
        return self.bounded and not self.tiled

    @property
    def needs_grid(self) -> bool:
        return self.tiled or not self.image_seq_len

    def of(self, grid: tuple[int, int]) -> str:
        """One image, with so many rows and columns of tiles, or of tokens."""
        if self.as_lfm2:
            return (IMAGE * (self.image_seq_len or grid[0] * grid[1])).join(LFM2_ENDS)
        view = IMAGE * self.image_seq_len or "\n".join([IMAGE * grid[1]] * grid[0])
        if not self.tiled:
            return BOUNDARY + view + BOUNDARY if self.bounded else view
        rows, columns = (range(1, count + 1) for count in grid)
        lines = ["".join(BOUNDARY + TILE.format(row, column) + view for column in columns) + "\n" for row in rows]
        return "".join(lines) + ("\n" if lines else "") + BOUNDARY + GLOBAL_VIEW + view + BOUNDARY

    def of_clip(self, clip: Clip, grid: tuple[int, int]) -> str:
        """Each frame with its time. With Idefics3's markup, the wording is the one that SmolVLM2 was trained on."""
        if self.joins_frames:
            return self.of(grid)
        if not self.tiled:
            return "".join(f"{self.of(grid)}{time:.1f}s" for time in clip.times) + "\n"
        count, length = extra("num2words", "video").num2words(len(clip.times)), timedelta(seconds=int(clip.seconds))
        frames = (f"\nFrame from {int(time // 60):02}:{int(time % 60):02}:{self.of((0, 0))}" for time in clip.times)
        opening = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        return opening + "".join(frames) + "\n\n"

    def expand(self, text: str, written: Iterator[str]) -> str:
        """Replace each `<image>`, with or without boundaries around it, by the next of `written`."""

        def neighbours(run: re.Match[str]) -> str:
            joined = "".join(next(written) for _ in range(run[1].count(IMAGE)))
            return joined.replace(BOUNDARY * 2, BOUNDARY) if self.shares_boundary else joined

        return _IMAGES.sub(neighbours, text)
