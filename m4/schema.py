"""The base of every group of settings: typed, closed to unknown keys, with readable errors."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from m4.errors import UsageError, suggestion


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UsageError("\n".join(cls._explain(problem) for problem in error.errors()[:20])) from None

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        for name, field in cls.model_fields.items():
            yield name
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Settings):
                    yield from (f"{name}.{key}" for key in kind.dotted_keys())

    @classmethod
    def takes(cls, dotted: str) -> Callable[[Any], bool]:
        """Whether a value has a type that a key takes. Below a free-form key, any has."""
        name, _, rest = re.sub(r"\.\d+(?=\.|$)", "", dotted).partition(".")
        field = cls.model_fields.get(name)
        if field is None:
            return lambda _: True
        if rest:
            kinds = (field.annotation, *get_args(field.annotation))
            inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)]
            return inner[0].takes(rest) if inner else lambda _: True

        def fits(value: Any) -> bool:
            try:
                TypeAdapter(field.rebuild_annotation()).validate_python(value)
            except ValueError:
                return False
            return True

        return fits

    @classmethod
    def _explain(cls, problem: Any) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            unnumbered = ".".join(part for part in problem["loc"] if isinstance(part, str))
            elsewhere = [known for known in cls.dotted_keys() if known.split(".")[-1] == problem["loc"][-1]]
            hint = suggestion(unnumbered, elsewhere or cls.dotted_keys())
            if elsewhere and not hint:
                hint = f" Did you mean {elsewhere[0]!r}?"
            return f"Unknown setting {key!r}.{hint}"
        if problem["type"] == "missing":
            return f"The setting {key!r} is required."
        if problem["type"] == "value_error":
            return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        return f"{key or 'settings'}: {problem['msg']}, not {problem['input']!r:.200}."
