"""The configs that ship with the package, as starting points."""

import json
import re
from importlib.resources import files

from m4.errors import UsageError, suggestion

DEFAULT = "starter"


def recipe_names() -> list[str]:
    return sorted(
        file.name.removesuffix(".yaml") for file in (files("m4") / "recipes").iterdir() if file.name.endswith(".yaml")
    )


def recipe_text(name: str, data: str | None = None) -> str:
    """With its comments. `data` replaces its sources, those for validation included."""
    name, names = name.removesuffix(".yaml"), recipe_names()
    if name not in names:
        raise UsageError(f"There is no recipe {name!r}.{suggestion(name, names)} They are {', '.join(names)}.")
    text = (files("m4") / "recipes" / f"{name}.yaml").read_text("utf-8")
    if data is None:
        return text
    text = re.sub(r"^  validation:\n(    - .*\n)+", "", text, flags=re.MULTILINE)
    source = f"  train:\n    - path: {json.dumps(data, ensure_ascii=False)}\n"
    return re.sub(r"^  train:\n(    - .*\n)+", lambda _: source, text, flags=re.MULTILINE)
