"""The processor of one of transformers' vision-language models, behind the few calls that training makes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from m4.errors import UsageError, first_line
from m4.models.language.templates import read_chat_template
from m4.models.language.tokens import IMAGE
from m4.models.language.traits import MISFITS
from m4.models.loading.sources import Source
from m4.models.stock.loading import unsupported
from m4.models.vision.backend import ImageSettings
from m4.processing.answers import shared_start
from m4.processing.prompts import PictureMarkup
from m4.processing.video import Clip

FILES = ("*.json", "*.jinja", "*.txt", "*.model")
Shown = Image.Image | tuple[Clip, Sequence[Image.Image]]


def load_stock_processor(source: Source, params: dict[str, Any] | None = None, chat_template: str | None = None) -> Any:
    with source.reading("the processor"):
        processor = AutoProcessor.from_pretrained(source.folder(*FILES), trust_remote_code=False, **params or {})
    if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
        raise unsupported(source.name, "it has no processor that marks images with a token")
    if chat_template:
        processor.chat_template = read_chat_template(chat_template, {})
    if not processor.chat_template:
        raise UsageError(f"{source.name} has no chat template. Set model.chat_template.")
    return processor


@dataclass
class Processed:
    """What the processor makes of one document's pictures and clips."""

    # The text that stands for each.
    written: list[str]
    arrays: dict[str, np.ndarray]
    # For inputs such as `token_type_ids`, the value that goes with each token id.
    kinds: dict[str, dict[int, int]]

    def __len__(self) -> int:
        return len(self.written)


class StockProcessor:
    """Its chats mark each picture and clip with IMAGE, as ours do."""

    markup = PictureMarkup(1, tiled=False, bounded=False)

    def __init__(self, own: Any, sampling: dict[str, Any]) -> None:
        self.own, self.tokenizer, self.decode, self.batch_decode = own, own.tokenizer, own.decode, own.batch_decode
        self.image_settings = {"size": 1} | sampling
        self.image_processor = SimpleNamespace(settings=ImageSettings.parse(self.image_settings))
        self.tokens = {"image": str(own.image_token)}
        if getattr(own, "video_processor", None) and getattr(own, "video_token", None):
            self.tokens["video"] = str(own.video_token)
        self.image_token_id = self.tokenizer.convert_tokens_to_ids(self.tokens["image"])
        bos = self.tokenizer.bos_token
        starts = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id or self._rendered([]).startswith(
            bos or "\0"
        )
        self.start = bos if bos and starts else ""
        if "video" in self.tokens and self.tokens["video"] not in self._rendered([{"type": "video"}]):
            del self.tokens["video"]
        # A processor may replace what stands around a video too.
        self._tags = self.tokens | (
            {"video": self.tokens["video"].join(self.around("video"))} if "video" in self.tokens else {}
        )
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def apply_chat_template(self, messages: list[dict[str, Any]], **options: Any) -> str:
        as_video = {"type": "video"}
        messages = [
            each | {"content": [as_video if entry.get("text") == IMAGE else entry for entry in each["content"]]}
            for each in messages
        ]
        kinds = [entry["type"] for each in messages for entry in each["content"] if entry["type"] != "text"]
        text, tags = (
            self.own.apply_chat_template(messages, tokenize=False, **options),
            "|".join(map(re.escape, self._tags.values())),
        )
        if re.findall(tags, text) != [self._token(kind) for kind in kinds]:
            raise UsageError("The chat template drops its images or videos, or puts them in another order.")
        return self.start + re.sub(tags, IMAGE, text.removeprefix(self.start))

    def around(self, kind: str) -> tuple[str, str]:
        """What the chat template writes before and after a picture or a clip."""
        before, _, after = self._rendered([{"type": kind}]).partition(self.tokens[kind])
        special = "|".join(map(re.escape, self.tokenizer.get_added_vocab()))
        plain = self._rendered([])
        before, after = before[shared_start(plain, before) :], after[: after.index("?")]
        return "".join(re.findall(special, before)), after

    def processed(self, shown: Sequence[Shown]) -> Processed:
        """All together, since a picture's tokens may depend on how many there are."""
        clips, stills = (
            [each for each in shown if isinstance(each, tuple)],
            [each for each in shown if not isinstance(each, tuple)],
        )
        tags = [self._token("video" if isinstance(each, tuple) else "image") for each in shown]
        given: dict[str, Any] = {"images": [stills]} if stills else {}
        if clips:
            given |= {"videos": [[np.array(frames) for _, frames in clips]], "do_sample_frames": False}
            given["video_metadata"] = [[_described(clip) for clip, _ in clips]]
        end = self.tokenizer.eos_token
        try:
            batch = self.own(text=[end.join(["", *tags, ""])], add_special_tokens=False, return_tensors="pt", **given)
        except MISFITS as error:
            raise UsageError(f"The model's processor refuses it: {first_line(error)}") from error
        ids = batch.pop("input_ids")[0].tolist()
        edges = [place for place, token in enumerate(ids) if token == self.tokenizer.eos_token_id]
        written = [
            self.decode(ids[first + 1 : last], clean_up_tokenization_spaces=False) for first, last in pairwise(edges)
        ]
        kinds = {
            name: dict(zip(ids, batch.pop(name)[0].tolist(), strict=True))
            for name in list(batch)
            if name.endswith("type_ids")
        }
        arrays = {
            name: np.asarray(value) for name, value in batch.items() if name not in ("attention_mask", "video_metadata")
        }
        return Processed(written, arrays, kinds)

    def _token(self, kind: str) -> str:
        if kind not in self._tags:
            raise UsageError("It has a video, and this model takes none.")
        return self._tags[kind]

    def _rendered(self, entries: list[dict[str, str]]) -> str:
        chat = [{"role": "user", "content": [*entries, {"type": "text", "text": "?"}]}]
        return self.own.apply_chat_template(chat, tokenize=False)


def _described(clip: Clip) -> VideoMetadata:
    numbers = [round(time * clip.frames_per_second) for time in clip.times]
    total = max(numbers[-1] + 1, round(clip.seconds * clip.frames_per_second))
    return VideoMetadata(total, fps=clip.frames_per_second, duration=clip.seconds, frames_indices=numbers)
