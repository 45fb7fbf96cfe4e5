"""Documents with each other's pictures. A model that scores as well on those is not looking."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from m4.data.document import Document, Picture


def swap_pictures(documents: list[Document], seed: int = 0) -> list[Document] | None:
    """None if fewer than two have pictures. No document keeps its own."""
    having = np.random.default_rng([seed, 1]).permutation([n for n, d in enumerate(documents) if d.pictures]).tolist()
    if len(having) < 2:
        return None
    swapped = list(documents)
    for taker, giver in zip(having, [*having[1:], having[0]], strict=True):
        others, document = cycle(documents[giver].pictures), documents[taker]
        swapped[taker] = replace(
            document, parts=tuple(next(others) if isinstance(p, Picture) else p for p in document.parts)
        )
    return swapped
