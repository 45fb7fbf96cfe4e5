"""A model is asked as it was trained, stops where its answers did, and keeps the markers in them."""

import json
from datetime import date, datetime

import pytest
import torch
import transformers as hf
import yaml

import m4
from m4.data.batching.encoding import DocumentEncoder
from m4.data.document import Document, Text, Turn
from m4.data.settings import EncodingSettings
from m4.errors import UsageError
from m4.families.stock.encoding import StockEncoder
from m4.families.stock.processor import StockProcessor
from m4.inference.stock import predictor_for
from m4.models.loading.sources import Source
from m4.models.settings import ModelSettings
from m4.processing.templates import with_defaults
from tests.data.test_encoding import encoder_for
from tests.distributed.test_engines import SHARDED, cut_back
from tests.forks import command, launch
from tests.runs import column, metrics, train, vloom, write_config, write_jsonl
from tests.stock_models import QWEN_MARKERS, QWEN_TAGS, qwen_tokenizer, save_stock
from tests.stock_templates import chatml
from tests.tiny import make_language_model, make_tokenizer
from tests.training.test_stock import prepared

EMPTY = "<think>\n\n</think>\n\n"
# As Qwen3.5's does, it opens a block in the prompt, and writes one before every answer.
THINKING = (
    chatml(**QWEN_TAGS)
    .replace(
        "{{ m.role }}\n",
        "{{ m.role }}\n{{ '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' if m.role == 'assistant' }}",
    )
    .replace(
        "assistant\n{% endif %}", "assistant\n<think>\n{{ '\\n</think>\\n\\n' if enable_thinking is false }}{% endif %}"
    )
)
QUESTION = [{"role": "user", "content": [{"type": "text", "text": "Where?"}]}]
BOXED = "<|object_ref_start|>a<|object_ref_end|><|box_start|>(3,4),(17,21)<|box_end|>"


def chats(path, answer="here", **extras):
    said = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": answer, **extras}]
    return write_jsonl(path, [{"messages": said}] * 2)


def prompt_of(folder, **keywords):
    processor = hf.AutoProcessor.from_pretrained(folder)
    return processor.apply_chat_template(QUESTION, add_generation_prompt=True, **keywords)


@pytest.fixture(params=["composed", "stock"])
def qwen(request, backbones, tmp_path):
    """A config for a model with Qwen's special tokens and a thinking template."""
    path = write_config(tmp_path / "run.yaml", backbones, chats(tmp_path / "plain.jsonl"))
    config = yaml.safe_load(path.read_text())
    if request.param == "stock":
        save_stock("qwen3_vl", tmp_path / "model")
        config["model"] = {"pretrained": str(tmp_path / "model"), "freeze_text_layers": False}
    else:
        tokenizer = qwen_tokenizer(*QWEN_MARKERS, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
        for part in (tokenizer, make_language_model("llama", vocab_size=len(tokenizer))):
            part.save_pretrained(tmp_path / "model")
        config["model"]["language_model_name"] = str(tmp_path / "model")
    config["model"]["chat_template"] = (
        THINKING.replace(QWEN_TAGS["image"], "<image>") if request.param == "composed" else THINKING
    )
    config["data"] |= {"seq_len": 128, "workers": 0, "packing": False}
    config["train"] |= {"steps": 2, "global_batch_size": 1, "save_every": 1, "keep_checkpoints": 9}
    path.write_text(yaml.safe_dump(config))
    return path


def test_a_thinking_template_asks_as_the_data_answers(qwen, tmp_path):
    train(qwen, tmp_path / "plain")
    assert prompt_of(tmp_path / "plain/final").endswith("Where?<|im_end|>\n<|im_start|>assistant\n" + EMPTY)
    assert prompt_of(tmp_path / "plain/final", enable_thinking=True).endswith("assistant\n<think>\n")
    encoder = predictor_for(*m4.load(tmp_path / "plain"), EncodingSettings()).encoder
    chat = Document((Turn("user"), Text("Where?", False), Turn("assistant"), Text("here")))
    trained = encoder.whole(chat)
    assert encoder.whole(chat.before_the_answer()).ids.tolist() == trained.ids[: trained.learned.argmax()].tolist()

    # A second stage that teaches reasoning asks for it again.
    config = yaml.safe_load(qwen.read_text()) | {"model": {"pretrained": str(tmp_path / "plain/final")}}
    config["model"]["freeze_text_layers"] = False
    qwen.write_text(yaml.safe_dump(config))
    train(qwen, tmp_path / "second", f"data.train=[{chats(tmp_path / 'why.jsonl', reasoning_content='legs')}]")
    assert prompt_of(tmp_path / "second/final").endswith("assistant\n<think>\n")


def test_a_templates_keyword_is_obeyed_and_saved_and_a_wrong_one_refused(qwen, tmp_path, capsys):
    reasoned = f"data.train=[{chats(tmp_path / 'why.jsonl', reasoning_content='legs')}]"
    train(qwen, tmp_path / "run", reasoned, "model.chat_template_kwargs={enable_thinking: false}")
    assert prompt_of(tmp_path / "run/final").endswith("assistant\n" + EMPTY)
    assert prompt_of(tmp_path / "run/final", enable_thinking=True).endswith("assistant\n<think>\n")
    other = f"train.output_dir={tmp_path / 'other'}"
    assert vloom("train", qwen, other, "model.chat_template_kwargs={enable_thinkin: false}") == 1
    assert "takes no 'enable_thinkin'" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["it's\n{{ 1 }} %} é", None, [1, {"a": True}], 2.5])
def test_a_saved_keyword_renders_as_a_passed_one(value):
    tokenizer, template = make_tokenizer(), "\n{{ mine | tojson }}\n"
    saved = with_defaults(with_defaults(template, {"mine": "earlier"}), {"mine": value})
    expected = tokenizer.apply_chat_template(QUESTION, chat_template=template, tokenize=False, mine=value)
    assert tokenizer.apply_chat_template(QUESTION, chat_template=saved, tokenize=False) == expected
    with pytest.raises(UsageError, match="takes no 'messages'"):
        with_defaults("{{ messages }}", {"messages": []})


def test_box_markers_are_one_token_each_except_in_a_run_that_began_without(qwen, tmp_path):
    answer = BOXED + "<|im_start|><|image_pad|><|vision_end|><|endoftext|>"
    data = f"data.train=[{chats(tmp_path / 'boxes.jsonl', answer)}]"
    lines = train(qwen, tmp_path / "new", data)
    model, processor = m4.load(tmp_path / "new")
    tokenizer, predictor = processor.tokenizer, predictor_for(model, processor, EncodingSettings())
    ids = tokenizer.encode(BOXED) + tokenizer.encode(answer.removeprefix(BOXED), split_special_tokens=True)
    tokens = predictor.encoder.whole(Document((Turn("user"), Text("Q", False), Turn("assistant"), Text(answer))))
    assert tokens.ids[tokens.learned].tolist() == [*ids, tokenizer.eos_token_id]
    assert column(lines, "learned_tokens") == [len(ids) + 1] * 2
    model.generate = lambda input_ids, **_: torch.cat([input_ids, torch.tensor([[*ids, tokenizer.eos_token_id]])], 1)
    assert predictor.generate([Document((Text("Q", False),))], 99) == [answer]

    # An earlier release wrote no text version.
    cut_back(tmp_path / "new", tmp_path / "old", 1)
    values = json.loads((file := tmp_path / "new/frozen/config.json").read_text())
    old = {name: value for name, value in values.items() if not name.endswith("text_version")}
    file.write_text(json.dumps(old | ({"format_version": 2} if "format_version" in old else {})))
    if "format_version" in old:
        resumed = DocumentEncoder(
            m4.VLOOMProcessor.for_model(m4.VLOOMConfig.from_pretrained(file.parent)), EncodingSettings()
        )
    else:
        saved = StockProcessor.for_run(Source(str(file.parent)), ModelSettings(), {}, resumes=True)
        resumed = StockEncoder(saved, EncodingSettings())
    tokens = resumed.whole(Document((Turn("user"), Text("Q", False), Turn("assistant"), Text(answer))))
    assert tokens.ids[tokens.learned].tolist()[:-1] == tokenizer.encode(answer, split_special_tokens=True)
    assert column(train(qwen, tmp_path / "old", data)) == pytest.approx(column(lines))


def test_the_space_between_a_prompt_and_its_answer_is_learned():
    encoder, chat = encoder_for(), Document((Turn("user"), Text("How many?", False), Turn("assistant"), Text("3")))
    trained, asked = encoder.whole(chat), encoder.whole(chat.before_the_answer())
    assert encoder.processor.decode(trained.ids[trained.learned]) == " 3</s>"
    assert trained.ids[: trained.learned.argmax()].tolist() == asked.ids.tolist()
    encoder.processor.text_version = 1
    assert encoder.processor.decode(trained.ids[encoder.whole(chat).learned]) == "3</s>"


def test_a_stock_model_stops_at_its_templates_end_of_turn_and_so_does_final(tmp_path):
    config, _, processor, _ = prepared("gemma3", tmp_path)
    hf.GenerationConfig(eos_token_id=processor.tokenizer.eos_token_id).save_pretrained(tmp_path / "model")
    ends = processor.tokenizer.convert_tokens_to_ids(["<eos>", "<end_of_turn>"])
    train(config, tmp_path / "run")
    assert hf.GenerationConfig.from_pretrained(tmp_path / "run/final").eos_token_id == ends
    assert m4.load(tmp_path / "model")[0].generation_config.eos_token_id == ends


def test_a_template_that_writes_the_date_keeps_the_day_on_which_the_run_began(tmp_path, monkeypatch):
    class Earlier(datetime):
        @classmethod
        def now(cls):
            return datetime(2020, 2, 3)

    config, *_ = prepared("mistral3", tmp_path)
    monkeypatch.setattr("m4.training.start.prompting.datetime", Earlier)
    train(config, tmp_path / "run")
    encoder = predictor_for(*m4.load(tmp_path / "run"), EncodingSettings()).encoder
    monkeypatch.setattr(hf.processing_utils.logger, "warning", pytest.fail)
    assert "2020-02-03" in encoder.processor.decode(encoder.whole(Document((Turn("user"), Text("Q")))).ids)
    assert str(date.today().year) in prompt_of(tmp_path / "run/final")


def test_an_export_stops_at_the_end_of_turn_and_keeps_the_keywords(backbones, tmp_path):
    settings = {"fusion": "inline", "use_resampler": False, "image_markup": "llava", "chat_template_kwargs": {"x": "!"}}
    template = chatml("{{ x }}", image="<image>")
    model, processor = backbones.compose(kind="clip", chat_template=template, **settings)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    assert vloom("export", tmp_path / "model", tmp_path / "out", "--format", "llava") == 0
    stops = hf.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert stops == processor.tokenizer.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    assert prompt_of(tmp_path / "out").startswith("<s>!<|im_start|>user")


@pytest.mark.slow
def test_the_probe_runs_on_bf16_shards(tmp_path):
    config, *_ = prepared("lfm2_vl", tmp_path)
    expected, words = train(config, tmp_path / "one"), ["train.precision=bf16", f"train.output_dir={tmp_path / 'two'}"]
    code, output = launch(command, "train", config, *words, *SHARDED, ranks=2, log=tmp_path / "log", timeout=200)
    assert code == 0 and "padded row of its own" in output, output
    assert column(metrics(tmp_path / "two")) == pytest.approx(column(expected), rel=0.02)


def test_llava_onevision_validates_on_videos_under_zero3_as_on_one_process(tmp_path):
    config, *_ = prepared("llava_onevision", tmp_path)
    words = "train.global_batch_size=2", f"data.validation=[{tmp_path}/chats.jsonl]", "train.validation_samples=3"
    expected, two = train(config, tmp_path / "one", *words), f"train.output_dir={tmp_path / 'two'}"
    code, output = launch(command, "train", config, *words, *SHARDED, two, ranks=2, log=tmp_path / "log", timeout=200)
    assert code == 0, output
    assert metrics(tmp_path / "two")[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], abs=1e-4)
    samples = [(tmp_path / name / "samples.jsonl").read_text() for name in ("one", "two")]
    assert samples[0] == samples[1] != ""
