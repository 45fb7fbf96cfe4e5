"""A chat with a video entry, against transformers' SmolVLM processor."""

import pytest
import torch
import transformers as hf

from m4 import VLOOMProcessor
from tests.clips import write_clip
from tests.models.test_idefics import save_idefics3

# As the published one, it writes nothing for a video.
TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    _, still = save_idefics3(folder, "SmolVLM")
    sizes = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}, "resample": 3}
    sizes["video_sampling"] = {"fps": 1, "max_frames": 4, "video_size": sizes["size"]}
    parts = hf.SmolVLMImageProcessor(**sizes), still.tokenizer, hf.SmolVLMVideoProcessor(**sizes)
    theirs = hf.SmolVLMProcessor(*parts, image_seq_len=4, chat_template=TEMPLATE)
    theirs.save_pretrained(folder)
    return VLOOMProcessor.from_pretrained(folder), theirs


@pytest.mark.parametrize(("frames", "options"), [(8, {}), (30, {}), (90, {}), (30, {"num_frames": 2, "fps": 3})])
def test_a_video_entry_gets_the_same_frames_and_ids(processors, frames, options, tmp_path):
    ours, theirs = processors
    path = str(write_clip(tmp_path / "a.mp4", [number * 2 for number in range(frames)]))
    chat = [{"role": "user", "content": [{"type": "video", "path": path}, {"type": "text", "text": "What?"}]}]
    asking = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    found = ours.apply_chat_template(chat, **asking, processor_kwargs=dict(options))
    # Decoded here, since transformers' own decoder need not be installed.
    decoded, metadata = hf.video_utils.load_video(path, backend="pyav")
    chat[0]["content"][0] = {"type": "video", "video": decoded}
    expected = theirs.apply_chat_template(chat, **asking, processor_kwargs=options | {"video_metadata": [[metadata]]})
    assert found["input_ids"].tolist() == expected["input_ids"].tolist()
    torch.testing.assert_close(found["pixel_values"], expected["pixel_values"][0], atol=0.01, rtol=0)
