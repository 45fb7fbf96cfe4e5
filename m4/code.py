"""A user's own class or function, named as `package.module:name` or `path/to/file.py:name`."""

import ast
import hashlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Self
from weakref import WeakValueDictionary

from pydantic import PlainValidator, WithJsonSchema

from m4.errors import UsageError, first_line

# The classes that this process has met, by their portable names and the content of their files.
_KNOWN: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()


class Code(str):
    """A name that the user gave, and that may therefore be imported. One read from a model's files is a plain `str`."""

    _target: Any = None

    @classmethod
    def of(cls, value: Any) -> "Code":
        """From a name, or from the class or function itself."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            if not all(value.rpartition(":")):
                raise UsageError(f"Name code as package.module:name or path/to/file.py:name, not {value!r}.")
            return cls(value)
        if not callable(value):
            raise UsageError(f"Give a class or a function, or its name, not a {type(value).__name__}.")
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", f"<{type(value).__name__}>")
        file = _lone_file(sys.modules[str(module)]) if _has_name(value) else None
        code = cls(f"{file or module}:{name}")
        code._target = value
        return code

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return Code, (str(self),)

    @property
    def own_name(self) -> str:
        return own_name_of(self)

    @property
    def is_loaded(self) -> bool:
        return self._target is not None

    def load(self, key: str, kind: type | None = None) -> Any:
        """The subclass of `kind`, or without one anything that can be called. Errors name the setting `key`."""
        if self._target is None:
            place, _, name = self.rpartition(":")
            with blamed(key, f"cannot import {self}"):
                self._target = (_KNOWN.get((self, _digest({}))) if "<" in name else None) or _imported(place, name)
        if kind and not (isinstance(self._target, type) and issubclass(self._target, kind)):
            raise UsageError(f"{key}: {self} is not a subclass of {kind.__name__}.")
        if not callable(self._target):
            raise UsageError(f"{key}: {self} is a {type(self._target).__name__}, not a function.")
        if isinstance(self._target, type):
            _KNOWN[self.portable, _digest(self.files)] = self._target
        return self._target

    @cached_property
    def files(self) -> dict[str, bytes]:
        """If it lies outside any package: its file, and then those beside it that it imports. Load it first."""
        place = self.rpartition(":")[0]
        file = Path(place).expanduser() if place.endswith(".py") else _lone_file(sys.modules.get(place))
        if file is None or (not place.endswith(".py") and not _has_name(self._target)):
            return {}
        return _sources(file)

    @property
    def portable(self) -> str:
        """What it is called in a folder that holds its `files`."""
        return f"{next(iter(self.files))}:{self.rpartition(':')[2]}" if self.files else str(self)

    @property
    def is_stranded(self) -> bool:
        """Whether no other process can import it."""
        return self.startswith("__main__:") or (
            self._target is not None and not self.files and not _has_name(self._target)
        )


# For settings.
NamedCode = Annotated[Any, PlainValidator(Code.of), WithJsonSchema({"type": "string"})]


def own_name_of(name: str) -> str:
    """A class's or a function's own name, which stays the same when its file moves."""
    return name.rpartition(":")[2].rpartition(".")[2]


def files_of(codes: dict[str, Code]) -> dict[str, bytes]:
    """The files of several pieces of code, by the settings that name them."""
    found: dict[str, bytes] = {}
    for key, code in codes.items():
        code.load(key)
        for name, content in code.files.items():
            if found.setdefault(name, content) != content:
                raise UsageError(f"{key}: two different files are called {name}, and are saved together. Rename one.")
    return found


def write_files(contents: dict[str, bytes], folder: Path) -> None:
    for name, content in contents.items():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@contextmanager
def blamed(key: str, what: str) -> Iterator[None]:
    """Turn a failure in a user's code into one line, which names the setting and the line that failed."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = ("site-packages", "<frozen", str(Path(__file__).parent), str(Path(os.__file__).parent))
        theirs = [frame for frame in frames if not any(place in frame.filename for place in ours)]
        where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        raise UsageError(f"{key}: {what}: {type(error).__name__}: {first_line(error)}{where}") from error


def _has_name(value: Any) -> bool:
    """Whether its module holds it under its own name."""
    module, names = sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__qualname__", "?").split(".")
    return reduce(lambda holder, name: getattr(holder, name, None), names, module) is value


def _lone_file(module: ModuleType | None) -> Path | None:
    """The file of a module that belongs to no package. Not a script's, since importing that would run it again."""
    file = getattr(module, "__file__", None)
    if not module or not file or module.__package__ or module.__name__ == "__main__" or "site-packages" in file:
        return None
    return Path(file) if file.endswith(".py") and Path(file).is_file() else None


def _sources(file: Path) -> dict[str, bytes]:
    """A file, and then those beside it that it imports, however indirectly."""
    found, waiting = {}, [file]
    while waiting:
        path = waiting.pop()
        found[path.name] = path.read_bytes()
        for node in ast.walk(ast.parse(found[path.name], path)):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
            beside = (path.with_name(f"{module}.py") for module in modules)
            waiting += [other for other in beside if other.name not in found and other.is_file()]
    return found


def _digest(sources: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sources).encode()).hexdigest()


def _imported(place: str, name: str) -> Any:
    if not place.endswith(".py"):
        with _searching([*sys.path, str(Path.cwd())]):
            return reduce(getattr, name.split("."), importlib.import_module(place))
    file = Path(place).expanduser().absolute()
    sources = _sources(file)
    if known := _KNOWN.get((f"{file.name}:{name}", _digest(sources))):
        return known
    # Named by its content too, so that a notebook gets an edited file anew.
    module_name = f"{file.stem.replace('.', '_')}_{_digest(sources | {'': bytes(file)})[:8]}"
    if module_name not in sys.modules:
        module = sys.modules[module_name] = ModuleType(module_name)
        module.__file__ = str(file)
        try:
            with _searching([str(file.parent), *sys.path, str(Path.cwd())]), _neighbours_read_anew(list(sources)[1:]):
                exec(compile(sources[file.name], file, "exec"), vars(module))
        except BaseException:
            del sys.modules[module_name]
            raise
    return reduce(getattr, name.split("."), sys.modules[module_name])


@contextmanager
def _searching(folders: list[str]) -> Iterator[None]:
    """Imports look in these, and leave no bytecode in what may be a model's folder."""
    importlib.invalidate_caches()
    before = sys.path, sys.dont_write_bytecode
    sys.path, sys.dont_write_bytecode = folders, True
    try:
        yield
    finally:
        sys.path, sys.dont_write_bytecode = before


@contextmanager
def _neighbours_read_anew(files: list[str]) -> Iterator[None]:
    """Two models may each have a `utils.py`. The program keeps the one that it had."""
    earlier = {name: sys.modules.pop(name) for name in (Path(file).stem for file in files) if name in sys.modules}
    try:
        yield
    finally:
        sys.modules.update(earlier)
