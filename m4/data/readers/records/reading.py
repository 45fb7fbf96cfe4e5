"""The steps from a record's fields to its document."""

from collections.abc import Callable
from dataclasses import replace

from m4.data.document import BadRecord, Document, Text
from m4.data.readers.records.finder import ImageFinder
from m4.data.readers.records.grounding import refuse_grounding
from m4.data.readers.records.media import as_meant
from m4.data.readers.records.prompts import with_a_stand_in
from m4.data.readers.records.quiz import Quiz
from m4.data.readers.records.record import Fields
from m4.data.readers.records.schemas import ANSWER_ROLES, SCHEMAS, each_question, in_turn
from m4.data.readers.records.sharing import as_samples
from m4.data.readers.tables.table import Record
from m4.errors import UsageError

Step = Callable[[Document, Fields], Document]


def reading(schema: str, first: list[Record], finder: ImageFinder) -> Callable[[Fields], Document]:
    """`first` are some of the source's records, and `finder` is that of their table."""
    options = finder.options
    shares = options.source.share_pictures and not options.prompts
    if shares and schema in ("text", "interleaved", "mmc4"):
        raise UsageError(
            f"share_pictures is for captions and questions, but {options.source.path} is read as {schema}."
        )
    asked: Step = _unchanged
    answered: Step = _with_options_unseen if schema == "questions" and not options.rules.poses_questions else _unchanged
    if schema in ANSWER_ROLES and options.rules.poses_questions:
        quiz = Quiz(schema, [Fields(record, finder.columns, finder) for record in first])
        asked, answered = (quiz.asked, quiz.answered) if quiz.has_options else (asked, answered)

    def as_written(fields: Fields) -> Document:
        *earlier, last = each_question(fields) if schema == "questions" else [fields]
        documents = [answered(SCHEMAS[schema](each), each) for each in earlier]
        if not options.prompts:
            documents.append(answered(SCHEMAS[schema](last), last))
            return as_samples(schema, documents) if shares else in_turn(documents)
        if schema in ("text", "interleaved", "mmc4"):
            return SCHEMAS[schema](last).as_context()
        return in_turn([*documents, asked(SCHEMAS[schema](with_a_stand_in(schema, last)), last)]).before_the_answer()

    def read(fields: Fields) -> Document:
        refuse_grounding(schema, fields)
        return as_meant(as_written(fields), fields)

    return read if options.rules.reads_media_as_meant else as_written


def _unchanged(document: Document, _: Fields) -> Document:
    return document


def _with_options_unseen(document: Document, fields: Fields) -> Document:
    """The options only give an index its text."""
    choices, answer = fields.strings("choices") if fields.get("choices") else (), fields.get("answer")
    if not (choices and isinstance(answer, int)):
        return replace(document, choices=choices)
    if not 0 <= answer < len(choices):
        raise BadRecord(f"Its answer is choice {answer} of {len(choices)}.")
    return Document((*document.parts[:-1], Text(choices[answer])), (choices[answer],), choices)
