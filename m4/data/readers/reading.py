"""The steps from a record's fields to its document, for a new run and for one that an earlier release began."""

from collections.abc import Callable
from functools import partial

from m4.data.document import Document
from m4.data.readers.finder import PictureFinder
from m4.data.readers.prompts import read_prompt
from m4.data.readers.record import Fields
from m4.data.readers.schemas import SCHEMAS
from m4.data.readers.sharing import sharing
from m4.data.readers.table import Record


def reading(schema: str, first: list[Record], finder: PictureFinder) -> Callable[[Fields], Document]:
    """`first` are some of the source's records, and `finder` is that of their table."""
    options = finder.options
    if options.prompts:
        return partial(read_prompt, schema)
    return sharing(schema, options.source.path) if options.source.share_pictures else SCHEMAS[schema]
