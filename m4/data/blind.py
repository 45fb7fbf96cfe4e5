"""Documents with each other's pictures. A model that scores as well on those is not looking."""

from itertools import cycle

import numpy as np

from m4.data.document import Document


def swap_pictures(documents: list[Document], seed: int = 0) -> list[Document] | None:
    """None if fewer than two have pictures. No document keeps its own."""
    having = np.random.default_rng([seed, 1]).permutation([n for n, d in enumerate(documents) if d.pictures]).tolist()
    if len(having) < 2:
        return None
    swapped = list(documents)
    for taker, giver in zip(having, [*having[1:], having[0]], strict=True):
        swapped[taker] = documents[taker].with_pictures(cycle(documents[giver].pictures))
    return swapped
