"""A page of rows as the model gets them: pictures in place, learned tokens highlighted."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from PIL import Image

from m4.data.encoding import DocumentEncoder
from m4.data.packing import Row, Segment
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
    return render("rows.html.jinja", title=title, rows=shown, seq_len=encoder.settings.seq_len)


def _stretches(segment: Segment, encoder: DocumentEncoder) -> Iterator[tuple[str, str]]:
    processor, views = encoder.processor, iter([] if segment.pixels is None else segment.pixels)
    kinds = np.select([segment.ids == processor.image_token_id, segment.learned], ["picture", "learned"], "context")
    for kind, group in groupby(zip(kinds.tolist(), segment.ids.tolist(), strict=True), key=lambda token: token[0]):
        ids = [token for _, token in group]
        if kind == "picture":
            yield kind, thumbnail(Image.fromarray(next(views).transpose(1, 2, 0)))
        else:
            yield kind, processor.decode(ids)
