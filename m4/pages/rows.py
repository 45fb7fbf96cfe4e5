"""A page of rows as the model gets them: images in place, learned tokens highlighted."""

from collections import deque
from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
from PIL import Image

from m4.data.batching.encoding import DocumentEncoder
from m4.data.batching.packing import Row, Segment
from m4.pages.html import render
from m4.processing.images import thumbnail


def rows_page(title: str, rows: list[Row], encoder: DocumentEncoder) -> str:
    shown = [
        {
            "tokens": sum(len(segment.ids) for segment in row.segments),
            "documents": [
                vars(segment) | {"stretches": list(_stretches(segment, encoder))} for segment in row.segments
            ],
            "skips": row.skips,
        }
        for row in rows
    ]
    return render("rows.html.jinja", title=title, rows=shown, packed_row=encoder.settings.packed_row)


def _stretches(segment: Segment, encoder: DocumentEncoder) -> Iterator[tuple[str, str]]:
    # What a stock model's processor has made of an image cannot be shown, so its tokens are.
    processor, views = encoder.processor, segment.pixels if isinstance(segment.pixels, list | np.ndarray) else []
    waiting: deque[Any] = deque(zip_longest(views, segment.times, fillvalue=0))
    kinds = np.select(
        [(segment.ids == processor.image_token_id) & bool(waiting), segment.learned], ["image", "learned"], "context"
    )
    settings, left = encoder.image_processor.settings, 0
    for kind, group in groupby(zip(kinds.tolist(), segment.ids.tolist(), strict=True), key=lambda token: token[0]):
        ids = [token for _, token in group]
        if kind != "image":
            yield kind, processor.decode(ids)
            continue
        # An image's tokens may stand in several lines, and one token may stand for several frames.
        left -= len(ids)
        while left < 0 or (waiting and waiting[0][1] > 0):
            view, time = waiting.popleft()
            cells = view[0].size // (settings.patch * settings.merge) ** 2
            left += 0 if time > 0 else processor.image_seq_len or cells
            yield kind, thumbnail(Image.fromarray(view.transpose(1, 2, 0)))
