"""Finding the wanted split and subset: in a README, in the names of folders and files, or in a column."""

import re
from collections import defaultdict
from fnmatch import fnmatchcase

import numpy as np
import yaml

from m4 import safe_yaml
from m4.data.readers.tables.table import SPLITS, Options, is_split
from m4.data.storage.places import Place
from m4.errors import UsageError

_NAMES = "|".join(name for names in SPLITS.values() for name in names if name != "restval") + "|eval"
# A word of a table's path, perhaps with a year or a number after it.
_WORD = re.compile(rf"(?<![a-z0-9])({_NAMES})(?![a-z])", re.IGNORECASE)
# An image may well be called train_station.jpg, so of those only the folders count.
_FOLDER = re.compile(
    rf"(?:^|/)(?:\w+[_-](?=\w+/))??({_NAMES})(?:\d*|[_-](?:data|set|images?))(?=/)|(?:^|/)({_NAMES})-\d", re.IGNORECASE
)
_PLAIN_NAME = re.compile(r"(?:^|/)(train|validation|valid|val|dev|test)(?=[/.]|-\d)")


def declared_files(folder: Place, names: list[str], options: Options) -> list[str] | None:
    """The files that a data set's README gives for the wanted subset and split, if it gives any."""
    text = (folder / "README.md").read().decode(errors="replace") if "README.md" in names else ""
    header = re.match(r"---\s*\n(.*?)\n---", text, re.DOTALL)
    try:
        listed = safe_yaml.load(header[1], str(folder / "README.md"))["configs"] if header else []
        configs = {each["config_name"]: each for each in listed}
    except (yaml.YAMLError, KeyError, TypeError):
        configs = {}
    if not configs:
        return None
    default = [name for name, each in configs.items() if each.get("default") or name == "default" or len(configs) == 1]
    wanted = options.source.subset or next(iter(default), None)
    if wanted not in configs:
        if wanted is None and not folder.is_remote:
            return None
        raise UsageError(f"{folder} has the subsets {list(configs)}. Set the source's subset to one of them.")
    given, root = configs[wanted].get("data_files") or "**", configs[wanted].get("data_dir")
    entries = given if isinstance(given, list) else [given]
    by_split = {entry["split"]: entry["path"] for entry in entries if isinstance(entry, dict)}
    chosen = [by_split[split] for split in options.choose_splits(folder, by_split)] if by_split else entries
    patterns = [f"{root}/{each}" if root else each for entry in chosen for each in np.atleast_1d(entry).tolist()]
    found = [name for name in names if any(fnmatchcase(name, each.replace("**/", "*")) for each in patterns)]
    if not found:
        raise UsageError(f"{folder} has no files {patterns}, which its README names.")
    return found if by_split else of_split(folder, found, options, are_tables=True)[0]


def of_subset(folder: Place, names: list[str], subset: str | None) -> list[str]:
    if subset is None or folder.name == subset:
        return names
    found = [name for name in names if subset in name.split("/")[:-1]]
    found = found or [name for name in names if re.match(rf"{re.escape(subset)}[._-]", name.rpartition("/")[2])]
    if not found:
        others = sorted({name.partition("/")[0] for name in names})[:20]
        raise UsageError(f"{folder} has no subset {subset!r}, as a folder or as files' names. It holds {others}.")
    return found


def of_split(folder: Place, names: list[str], options: Options, *, are_tables: bool) -> tuple[list[str], bool]:
    """The wanted split's files, and whether their names say so. Files that name no split are for training."""
    own = options.source.split
    by_split: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if own and _WORD.fullmatch(own) is None and re.search(rf"(^|[/._-]){re.escape(own)}[/._-]", name):
            by_split[own].append(name)
        else:
            by_split[_last(_WORD.findall(name)) if are_tables else split_of_folder(name)].append(name)
    if by_split.keys() <= {""}:
        return names, False
    by_split["train"] += by_split.pop("", [])
    present = [split for split in sorted(by_split) if by_split[split]]
    chosen = {name for split in options.choose_splits(folder, present) for name in by_split[split]}
    return [name for name in names if name in chosen], True


def split_of_folder(path: str) -> str:
    """The split in whose folder an image lies, or nothing."""
    return _last([max(found) for found in _FOLDER.findall(path)])


def _last(words: list[str]) -> str:
    return words[-1].lower().replace("eval", "val") if words else ""


def is_named_for(place: Place, split: str) -> bool:
    """Whether a path that holds one split says that it is this one."""
    folders = [max(found) for found in _FOLDER.findall(f"{place.parent.name}/")]
    return any(is_split(word, split) for word in folders + _WORD.findall(place.name)) or split in place.name


def of_split_by_plain_names(folder: Place, names: list[str], options: Options) -> list[str]:
    """For a run without `DataRules.chooses_files`."""
    by_split: dict[str, list[str]] = defaultdict(list)
    for name in names:
        match = _PLAIN_NAME.search(name)
        by_split[match[1] if match else ""].append(name)
    shared = by_split.pop("", [])
    if len(by_split) < 2:
        return names
    return sorted(shared + [name for split in options.choose_splits(folder, by_split) for name in by_split[split]])
