"""The special tokens that a document's text may use, such as the markers around a box."""

import re
from typing import Any

from m4.models.language.tokens import MARKUP

# Names of tokens for media, roles, padding, ends and the parts of a code repository, which a template need not mention.
_STRUCTURE = re.compile(
    r"image|img|vision|video|audio|media|utterance|header_id|(start|begin|end).?of.?(text|turn|sentence)"
    r"|fim_|file_?(name|sep)|repo_?name|jupyter_|issue_|gh_stars|empty_output"
    r"|(\b|_)(im|pad|unk|bos|eo[dmst])(\b|_)|^\W*(end|system|user|assistant|tool|inst)\W*$",
    re.IGNORECASE,
)


def content_tokens(processor: Any) -> frozenset[str]:
    """All but those that structure a chat or stand for media. In a user's text those would change what it is."""
    tokenizer, templates = processor.tokenizer, str(processor.chat_template)
    named = {str(value) for name, value in vars(processor).items() if name.endswith("_token")}
    named |= {*map(str, tokenizer.special_tokens_map.values()), *MARKUP}
    special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return frozenset(
        token for token in special if not (token in named or token in templates or _STRUCTURE.search(token))
    )
