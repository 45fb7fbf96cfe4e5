"""Records whose answer is a place in the image. Read as text alone, they would teach the wrong thing."""

from m4.data.document import BadRecord
from m4.data.readers.records.record import Fields, is_empty, unquoted

_MARKS = ("<bbox>", "<ref-object>")
_PLACES = ("points", "point", "bbox", "bboxes", "boxes")


def refuse_grounding(schema: str, fields: Fields) -> None:
    record, columns = fields.record, fields.columns
    if not is_empty(unquoted(record.get("objects"))):
        texts = [str(record.get(name)) for role, name in columns.items() if role not in ("image", "images", "video")]
        if mark := next((mark for mark in _MARKS for text in texts if mark in text), None):
            raise BadRecord(
                f"Its text has {mark} for what is in `objects`, which cannot be read. Write the boxes into the text."
            )
    if schema != "pairs" or fields.finder.options.prompts:
        return
    # A label beside a box is often a class, but one beside points, and a sentence beside a box, say what to find.
    places = {"label": _PLACES[:2], "sentence": _PLACES, "sentences": _PLACES}.get(columns.get("text", ""), ())
    for name in places:
        if isinstance(unquoted(record.get(name)), list | dict):
            raise BadRecord(
                f"Its `{columns['text']}` says what to find at its `{name}`, which cannot be read. Write a question, "
                f"and an answer with the place in it; or, if that text is a caption, set ignore: [{name}]."
            )
