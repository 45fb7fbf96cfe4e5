"""Idefics3's way with large images: tiles in rows, then the whole. Its roundings are kept, to get its token ids."""

from m4.models.vision.backend import ImageSettings

LARGEST_EDGE = 4096


def scaled(size: tuple[int, int], settings: ImageSettings) -> tuple[int, int]:
    edge = settings.longest_edge or settings.size
    short = _short_side(size, edge)
    size = _oriented(size, edge, max(1, short + short % 2))
    if edge > LARGEST_EDGE:
        size = _oriented(size, LARGEST_EDGE, max(1, _short_side(size, LARGEST_EDGE)))
    return size


def _short_side(size: tuple[int, int], long: int) -> int:
    ratio = size[0] / size[1]
    return int(long / ratio) if size[0] >= size[1] else int(long * ratio)


def _oriented(size: tuple[int, int], long: int, short: int) -> tuple[int, int]:
    return (long, short) if size[0] >= size[1] else (short, long)


def grid(size: tuple[int, int], settings: ImageSettings) -> tuple[int, int]:
    """Rows and columns; (0, 0) for an image that stays whole."""
    size = scaled(size, settings)
    along = -(-max(size) // settings.size)
    across = max(1, -(-_short_side(size, along * settings.size) // settings.size))
    columns, rows = _oriented(size, along, across)
    return (rows, columns) if settings.split and rows * columns > 1 else (0, 0)
