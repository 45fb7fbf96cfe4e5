"""`builtin:shapes` and `builtin:shapes/test`: coloured shapes with captions, drawn on demand."""

import math
import random

from PIL import Image, ImageDraw

from m4.data.dataset import Dataset, Shard
from m4.data.document import Document, Picture, Text
from m4.errors import UsageError

SIZES = {"builtin:shapes": 10_000, "builtin:shapes/test": 200}
COLOURS = {"red": (220, 40, 40), "green": (40, 160, 60), "blue": (40, 80, 220), "yellow": (235, 200, 30)}
SHAPES = ("circle", "square", "triangle", "star")
SIDE = 128


class Shapes(Shard):
    def __init__(self, name: str) -> None:
        self.name = name

    def __len__(self) -> int:
        return SIZES[self.name]

    def origin(self, index: int) -> str:
        return f"{self.name}:{index + 1}"

    def read(self, index: int) -> Document:
        chance = random.Random(self.origin(index))
        colour, shape = chance.choice(list(COLOURS)), chance.choice(SHAPES)
        fill = tuple(channel + chance.randint(-20, 20) for channel in COLOURS[colour])
        x, y, radius = chance.uniform(50, 78), chance.uniform(50, 78), chance.uniform(26, 42)
        tilt = chance.uniform(-15, 15)
        image = Image.new("RGB", (SIDE, SIDE), (chance.randint(225, 255),) * 3)
        draw = ImageDraw.Draw(image)
        if shape == "circle":
            draw.circle((x, y), radius, fill)
        elif shape == "star":
            corners = [(math.radians(36 * step + tilt), radius * (0.42 if step % 2 else 1)) for step in range(10)]
            draw.polygon([(x + reach * math.sin(turn), y - reach * math.cos(turn)) for turn, reach in corners], fill)
        else:
            draw.regular_polygon((x, y, radius), 4 if shape == "square" else 3, tilt, fill)
        return Document((Picture(image), Text(f"A {colour} {shape}.")))


def open_shapes(name: str) -> Dataset:
    if name not in SIZES:
        raise UsageError(f"There is no {name!r}. The built-in data sets are {' and '.join(SIZES)}.")
    return Dataset("shapes", [lambda: Shapes(name)], lambda: name)
