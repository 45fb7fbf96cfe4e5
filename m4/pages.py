"""Self-contained HTML pages, in which users' text is always escaped."""

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

THUMBNAIL = 128


def render(template: str, **values: Any) -> str:
    """`template` is a path inside the package."""
    loader = PackageLoader("m4", ".")
    environment = Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    return environment.get_template(template).render(**values)


def thumbnail(image: Image.Image) -> str:
    """A data URL."""
    small, encoded = image.copy(), io.BytesIO()
    small.thumbnail((THUMBNAIL, THUMBNAIL))
    small.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
