"""How pictures are written among the text: one rule for training and for prompts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from m4.models.language.tokens import BOUNDARY, GLOBAL_VIEW, IMAGE, TILE

_PICTURES = re.compile(f"(?:{BOUNDARY})?((?:{IMAGE}(?:{BOUNDARY})?)+)")


@dataclass(frozen=True)
class PictureMarkup:
    image_seq_len: int
    # Idefics3's markup. In IDEFICS', neighbouring pictures share the boundary between them.
    tiled: bool
    # False for LLaVA's, in which nothing stands around a picture.
    bounded: bool = True

    @property
    def shares_boundary(self) -> bool:
        return self.bounded and not self.tiled

    def of(self, grid: tuple[int, int]) -> str:
        """One picture, with so many rows and columns of tiles."""
        view = IMAGE * self.image_seq_len
        if not self.tiled:
            return BOUNDARY + view + BOUNDARY if self.bounded else view
        rows, columns = (range(1, count + 1) for count in grid)
        lines = ["".join(BOUNDARY + TILE.format(row, column) + view for column in columns) + "\n" for row in rows]
        return "".join(lines) + ("\n" if lines else "") + BOUNDARY + GLOBAL_VIEW + view + BOUNDARY

    def expand(self, text: str, grids: Iterator[tuple[int, int]]) -> str:
        """Replace each `<image>`, with or without boundaries around it, by the markup for the next of `grids`."""

        def neighbours(run: re.Match[str]) -> str:
            joined = "".join(self.of(next(grids)) for _ in range(run[1].count(IMAGE)))
            return joined.replace(BOUNDARY * 2, BOUNDARY) if self.shares_boundary else joined

        return _PICTURES.sub(neighbours, text)
