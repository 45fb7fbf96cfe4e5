"""Which class a config stands for. One that only a file names is loaded only when the caller trusts that file."""

from typing import Any

from transformers import PreTrainedConfig

from m4.code import Code
from m4.errors import UsageError
from m4.models.config import CODE_KEYS, VLOOMConfig
from m4.models.loading.sources import Source
from m4.models.parts import is_own

KEY = "model.architecture"


def class_for(asked: type, base: type, config: PreTrainedConfig, origin: Source | None, trusted: bool) -> Any:
    """The subclass of `base` to build when `asked` is called. The config is left with code that may be loaded."""
    if not isinstance(config, VLOOMConfig):
        return asked
    if is_own(asked):
        name_architecture(config, asked)
    trust_code(config, origin, trusted)
    if config.architecture is not None:
        chosen = config.architecture.load(KEY, base)
        if not issubclass(chosen.config_class, VLOOMConfig):
            raise UsageError(f"{KEY}: the config_class of {chosen.__name__} must be VLOOMConfig or a subclass of it.")
        if chosen is asked and not is_own(chosen):
            config.architecture = None
        return chosen
    if origin and (saved := (config.architectures or [asked.__name__])[0]) != asked.__name__:
        raise UsageError(
            f"{origin.name!r} was saved by the class {saved}, and does not say where its code is, so "
            f"--trust-remote-code cannot find it. Load it with {saved}.from_pretrained, or name the class in {KEY}."
        )
    return asked


def trust_code(config: VLOOMConfig, origin: Source | None, trusted: bool) -> None:
    """Turn the names that came from files into code that may be loaded, or refuse. Nothing is imported yet."""
    for key in CODE_KEYS:
        if isinstance(name := getattr(config, key), str) and not isinstance(name, Code):
            setattr(config, key, _from_files(key, name, config.code_files or [], origin, trusted))
        elif name is not None:
            setattr(config, key, Code.of(name))


def name_architecture(config: VLOOMConfig, model_class: type) -> None:
    """Keeps the name by which the user knows the class, if the config has it."""
    if not (isinstance(config.architecture, Code) and config.architecture.load(KEY) is model_class):
        config.architecture = Code.of(model_class)


def _from_files(key: str, name: str, files: list[str], origin: Source | None, trusted: bool) -> Code:
    place, _, attribute = name.rpartition(":")
    where = repr(origin.name) if origin else "The config"
    if not trusted:
        raise UsageError(
            f"{where} has its own {key}, {name}, and loading it runs that code. If you trust it, pass "
            f"--trust-remote-code (trust_remote_code=True in Python), or name the class yourself in model.{key}."
        )
    if not place.endswith(".py"):
        return Code.of(name)
    # From a hub, this fetches the files that it imports as well.
    found = {file: origin and origin.file(file) for file in (place, *files)}
    if not found[place]:
        raise UsageError(f"{where} lacks {place}, which holds its {key}. Name the class yourself in model.{key}.")
    return Code.of(f"{found[place]}:{attribute}")
