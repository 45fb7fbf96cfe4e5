"""How pictures are written among the text: one rule for training and for prompts."""

import re

from m4.models.tokens import BOUNDARY, IMAGE

_PICTURES = re.compile(f"(?:{BOUNDARY})?((?:{IMAGE}(?:{BOUNDARY})?)+)")


def picture_markup(count: int, image_seq_len: int) -> str:
    """`count` pictures in a row. Each stands between two boundaries, and neighbours share one."""
    return BOUNDARY + (IMAGE * image_seq_len + BOUNDARY) * count


def expand_pictures(text: str, image_seq_len: int) -> str:
    """Replace each `<image>`, with or without boundaries around it, by the tokens that stand for a picture."""
    return _PICTURES.sub(lambda run: picture_markup(run[1].count(IMAGE), image_seq_len), text)
