"""Tokenising markup and literal text together, in one piece."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from m4.errors import UsageError
from m4.models.language.tokens import IMAGE, MARKUP

# Unicode sets these aside for a program's private use.
_OPEN, _CLOSE, _ESCAPE = "\ufdd0", "\ufdd1", "\ufdd2"


@dataclass(frozen=True)
class Span:
    text: str
    # Whether special tokens in it count as such.
    markup: bool = False
    learned: bool = False


class SpanTokenizer:
    """Special tokens count only in spans that are markup; elsewhere they are ordinary characters.

    Tokenising span by span would change the ids at the joins. So a copy of the tokenizer ignores its special
    tokens, and knows each under a private alias that only markup is rewritten to. `content_tokens` are
    special tokens that count everywhere.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, content_tokens: Collection[str] = ()) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UsageError(f"Training needs a tokenizer with a tokenizer.json; {type(tokenizer).__name__} has none.")
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        # It would trim the spaces out of the offsets.
        backend.post_processor = None
        added = backend.get_added_tokens_decoder()
        special = {index: token for index, token in added.items() if token.special or token.content in MARKUP}
        backend.add_special_tokens([token.content for token in special.values() if not token.special])
        self._alias = {token.content: f"{_OPEN}{index}{_CLOSE}" for index, token in special.items()}
        backend.add_tokens(
            [
                AddedToken(self._alias[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in special.values()
            ]
        )
        backend.encode_special_tokens = True
        self._backend, self.eos_token = backend, tokenizer.eos_token or ""
        # A BOS that the tokenizer would add by itself. SentencePiece then gives the first word after it a space.
        self.added_start = ""
        self._tokenizer, self._content = tokenizer, _any_of(content_tokens)
        self._structure = self._alias.keys() - set(content_tokens)
        self._special = _any_of(self._structure)
        self._unshown = {index for index, token in added.items() if token.special} - {
            index for index, token in special.items() if token.content in content_tokens
        }
        self._real_id = np.arange(max(backend.get_vocab().values()) + 1)
        for index, token in special.items():
            self._real_id[backend.token_to_id(self._alias[token.content])] = index

    def escape(self, literal: str) -> str:
        """Text that stays literal inside a span of markup."""
        # Chats mark their images with IMAGE, whatever the tokenizer calls one.
        return self._special.sub(lambda found: _ESCAPE.join(found[0]), literal).replace(IMAGE, _ESCAPE.join(IMAGE))

    def decode(self, ids: Any, **_: Any) -> str:
        """An answer as people read it, with no special tokens but the content tokens. A streamer can take this."""
        return self._tokenizer.decode([token for token in np.ravel(ids).tolist() if token not in self._unshown])

    def leading_special(self, markup: str) -> int:
        """Where the special token ends that `markup` starts with, after any white space; 0 if there is none."""
        found = self._special.match(markup, len(markup) - len(markup.lstrip()))
        return found.end() if found and found[0] not in MARKUP else 0

    def trailing_special(self, markup: str) -> int:
        """Where the special token starts that `markup` ends with; its length if there is none."""
        endings = [token for token in self._structure if markup.endswith(token) and token not in MARKUP]
        return len(markup) - max(map(len, endings), default=0)

    def __call__(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each the index of the span in which it ends."""
        if self.added_start and spans and spans[0].markup and spans[0].text.startswith(self.added_start):
            ids, owners = self._encoded([replace(spans[0], text=spans[0].text[len(self.added_start) :]), *spans[1:]])
            return np.insert(ids, 0, self._tokenizer.bos_token_id), np.insert(owners, 0, 0)
        return self._encoded(spans)

    def _encoded(self, spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
        texts = [self._aliased(span) for span in spans]
        whole = "".join(texts)
        encoding = self._backend.encode(whole, add_special_tokens=False)
        ends = [end for _, end in encoding.offsets]
        for position, (start, end) in enumerate(encoding.offsets):
            # A special token that swallows the white space after it still belongs to its own span.
            if end - start > 3 and (close := whole.find(_CLOSE, start, end)) >= 0:
                ends[position] = close + 1
        owners = np.searchsorted(np.cumsum([len(text) for text in texts]), ends)
        return self._real_id[np.array(encoding.ids, dtype=np.int64)], owners

    def _aliased(self, span: Span) -> str:
        text = span.text.replace(_OPEN, "\ufffd")
        if span.markup:
            text = self._special.sub(lambda found: self._alias[found[0]], text)
        return self._content.sub(lambda found: self._alias[found[0]], text).replace(_ESCAPE, "")


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
