"""Self-contained HTML pages, in which users' text is always escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from m4.files import encodable
from m4.ownership import sealed


def render(template: str, **values: Any) -> str:
    loader = PackageLoader("m4.pages", ".")
    environment = Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    return sealed(encodable(environment.get_template(template).render(**values)))
