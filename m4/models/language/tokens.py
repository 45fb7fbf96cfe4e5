"""The tokens that a composed model adds, and the tokenizer that has them."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from m4.models.loading.sources import PINS, Source

IMAGE = "<image>"
BOUNDARY = "<fake_token_around_image>"
GLOBAL_VIEW = "<global-img>"
TILE = "<row_{}_col_{}>"
IDEFICS3_TOKENS = (GLOBAL_VIEW, *(TILE.format(row, column) for row in range(1, 7) for column in range(1, 7)))
LFM2_ENDS = "<|image_start|>", "<|image_end|>"
MARKUP = (BOUNDARY, IMAGE, *IDEFICS3_TOKENS)
BYTE_TOKENIZER = "builtin:bytes"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
# All that a tokenizer or a processor may read.
PROCESSOR_FILES = (
    *_TOKENIZER_FILES,
    *("config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "tekken.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "processor_config.json"),
    *("*vocab*.txt", "*vocab*.json", "*.model", "*.spm", "*.tiktoken", "*.codes"),
)


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase | None:
    if source.name == BYTE_TOKENIZER:
        return _byte_tokenizer()
    # Given a folder without one, transformers makes an empty tokenizer from the model's type.
    if not any(source.file(name) for name in _TOKENIZER_FILES):
        return None
    with source.reading("the tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source.folder(*PROCESSOR_FILES), trust_remote_code=False)
    tokenizer.name_or_path = source.name
    return tokenizer


def tokenizer_source(config: Any, hub_options: dict[str, Any]) -> Source:
    """Where the tokenizer of a model that is being composed comes from."""
    if config.tokenizer_name:
        return Source(config.tokenizer_name, hub_options)
    pinned = {key: value for key, value in config.language_model_params.items() if key in PINS}
    return Source(config.language_model_name or BYTE_TOKENIZER, hub_options | pinned)


def markup_tokens(config: Any) -> tuple[str, ...]:
    images = {"idefics3": MARKUP, "llava": (IMAGE,), "lfm2": (IMAGE, *LFM2_ENDS)}.get(
        config.image_markup, (BOUNDARY, IMAGE)
    )
    return (*images, config.end_of_turn) if config.end_of_turn else images


def add_tokens(tokenizer: PreTrainedTokenizerBase, markup: Sequence[str], own_tokens: Sequence[str]) -> None:
    """A token that the tokenizer has keeps its id."""
    known = tokenizer.get_added_vocab()
    # An end of turn must be special to be learned as one, and to be left out of decoded answers.
    plain = {token.content for token in tokenizer.added_tokens_decoder.values() if not token.special} - set(MARKUP)
    special = [
        AddedToken(token, special=True, normalized=False) for token in markup if token not in known or token in plain
    ]
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in own_tokens if token not in known])


def _byte_tokenizer() -> PreTrainedTokenizerBase:
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
