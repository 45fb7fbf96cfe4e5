"""Reading YAML that anyone may have written."""

from typing import Any

import yaml

from m4.errors import UsageError

# Written out without aliases, a document may be so many times its own size, and so many characters more.
MOST_GROWTH, SPARE_CHARACTERS = 20, 1_000_000
# What a value counts for, apart from its text.
NODE_CHARACTERS = 10


def load(text: str | bytes, origin: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """As `yaml.safe_load`, but each use of an anchor is a copy, and a few lines cannot stand for billions of values."""
    reader = loader(text)
    try:
        root = reader.get_single_node()
        if root is None:
            return None
        if _written_out_size(root, {}) > MOST_GROWTH * len(text) + SPARE_CHARACTERS:
            raise UsageError(f"{origin}: its YAML aliases (*name) repeat each other too often to be written out.")
        return _unshared(reader.construct_document(root))
    except RecursionError:
        raise UsageError(f"{origin} is nested too deeply to be read, or has an alias inside its own anchor.") from None


def _written_out_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return NODE_CHARACTERS + len(node.value)
    if node not in known:
        inner = node.value if isinstance(node, yaml.SequenceNode) else (each for pair in node.value for each in pair)
        known[node] = NODE_CHARACTERS + sum(_written_out_size(each, known) for each in inner)
    return known[node]


def _unshared(value: Any) -> Any:
    """Or a change to one use of an anchor would change them all."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value
