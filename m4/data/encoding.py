"""From a document to token ids and labels."""

from dataclasses import replace

import numpy as np

from m4.data.cutting import Tokens, cut, join, whole_turns
from m4.data.document import BadRecord, Document, Picture, Text, Turn
from m4.data.settings import EncodingSettings
from m4.processing import chat
from m4.processing.images import load_image
from m4.processing.processor import VLOOMProcessor
from m4.processing.spans import Span, SpanTokenizer


class DocumentEncoder:
    def __init__(self, processor: VLOOMProcessor, settings: EncodingSettings) -> None:
        self.settings = settings
        self.processor = processor
        self.images = processor.image_processor
        self.markup = processor.markup
        self.tokenize = SpanTokenizer(processor.tokenizer)
        self.pad_id: int = processor.tokenizer.pad_token_id

    def pieces(self, document: Document) -> list[Tokens]:
        """The document in pieces of at most `seq_len`; only those with something to learn."""
        document.check(self.settings.max_pictures, self.settings.max_characters)
        runs = self.runs(document)
        if document.is_chat:
            pieces = [whole_turns(runs, self.settings.seq_len)]
        else:
            start = [runs[0][:1]] if self.processor.start else []
            rest = [runs[0][len(start) :], *runs[1:]] if start else runs
            pieces = list(cut(rest, start, self.settings.seq_len))
        if not (pieces := [piece for piece in pieces if piece.learned.any()]):
            raise BadRecord("It has nothing to learn.")
        return pieces

    def whole(self, document: Document) -> Tokens:
        """The document however long it is. One with nothing learned is a prompt, and is left open."""
        return join(self.runs(document))

    def pixels(self, picture: Picture) -> np.ndarray:
        """(views, 3, size, size) bytes."""
        enough = self.images.smallest_edge if self.settings.fast_jpeg else None
        return self.images.fit(load_image(picture.content(), self.settings.max_pixels, enough)).numpy()

    def _spans(self, document: Document) -> list[Span | None]:
        """None stands for a picture."""
        parts = [
            Span(part.text, learned=part.learned)
            if isinstance(part, Text)
            else chat.Opening(part.role, part.extras, part.learned, part.tools)
            if isinstance(part, Turn)
            else None
            for part in document.parts
        ]
        if document.is_chat:
            return chat.chat_spans(self.processor, self.tokenize, parts)
        spans = [part for part in parts if not isinstance(part, chat.Opening)]
        if any(span and span.learned for span in spans):
            spans.append(Span(self.processor.tokenizer.eos_token or "", markup=True, learned=True))
        return [Span(self.processor.start, markup=True), *spans]

    def runs(self, document: Document) -> list[Tokens]:
        """The text between pictures, and each picture with both of its boundaries."""
        limits = self.settings
        spans: list[Span] = []
        pictures, remaining = {}, iter(document.pictures)
        for span in self._spans(document):
            if span is None:
                picture = pictures[len(spans)] = next(remaining)
                grid = self.images.grid(picture.size(limits.max_pixels)) if self.markup.tiled else (0, 0)
                span = Span(self.markup.of(grid), markup=True)
            spans.append(span)
        ids, owners = self.tokenize(spans)
        if not np.isin(owners[ids == self.processor.image_token_id], list(pictures)).all():
            raise BadRecord("Its text contains what this tokenizer can only read as an image token.")
        whole = Tokens(ids, np.array([span.learned for span in spans])[owners])
        runs, done = [], 0
        for number, picture in pictures.items():
            first, end = np.searchsorted(owners, [number, number + 1])
            runs += [
                whole[done:first],
                replace(whole[first:end], pictures=(picture,), shares_boundary=self.markup.shares_boundary),
            ]
            done = end
        return [run for run in (*runs, whole[done:]) if len(run)] or [whole]
