"""A score is of the whole answer, to the question as the data poses it."""

import importlib
import json
import shutil
import sys
from types import SimpleNamespace

import pytest
from PIL import Image

from m4.data.document import Document, Picture, Text, Video
from m4.data.settings import EncodingSettings
from m4.evaluation import answering
from m4.inference.predictor import Predictor
from m4.inference.stock import predictor_for
from m4.training.folder.logs import read_lines
from tests.clips import write_clip
from tests.runs import column, train, vloom, write_config, write_jsonl
from tests.tiny import make_image

LONG = "0123456789 ZYXWVUTSRQPONMLKJIHGFEDCB qjkzvw"
CAPTIONS = {"red": "a red\n\ncircle\nlarge", "green": LONG, "blue": "a blue"}
COLOURS = list(CAPTIONS)
QUESTIONS = [{"image": f"{colour}.png", "question": "Which?", "options": COLOURS} for colour in COLOURS]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"
    "{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
)
THOUGHT = [
    {"role": "user", "content": "Think."},
    {"role": "assistant", "content": "red", "reasoning_content": "#$%&*+-=@^_|~"},
]


@pytest.fixture(scope="module")
def taught(backbones, tmp_path_factory):
    """A run that knows its few captions and questions by heart."""
    folder = tmp_path_factory.mktemp("taught")
    for colour in COLOURS:
        Image.new("RGB", (16, 16), colour).save(folder / f"{colour}.png")
    tables = {
        "captions": [{"image": f"{colour}.png", "text": text} for colour, text in CAPTIONS.items()],
        "questions": [question | {"answer": number} for number, question in enumerate(QUESTIONS)],
        "thought": [{"messages": THOUGHT}],
    }
    paths = [str(write_jsonl(folder / f"{name}.jsonl", rows)) for name, rows in tables.items()]
    settings = {"steps": None, "epochs": 70, "global_batch_size": 1, "save_every": 1000, "lr": 1e-2}
    data = {"train": paths, "seq_len": None}
    model = {"freeze_text_layers": False, "freeze_lm_head": False, "chat_template": TEMPLATE}
    train(write_config(folder / "run.yaml", backbones, "", data=data, train=settings, model=model), folder / "run")
    return folder


def evaluate(folder, capsys, table, *options, model="run/final"):
    capsys.readouterr()
    assert vloom("eval", folder / model, folder / table, "--json", "--out", folder / "out.jsonl", *options) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), read_lines(folder / "out.jsonl"), printed.err


@pytest.fixture
def prompts(monkeypatch):
    """The text of every row that reaches a model."""
    seen, inputs = [], Predictor.inputs

    def watched(self, rows, side):
        seen.extend(self.encoder.processor.decode(row.ids) for row in rows)
        return inputs(self, rows, side)

    monkeypatch.setattr(Predictor, "inputs", watched)
    return seen


def copy_without_a_learned_end(folder, target):
    shutil.copytree(folder / "run/final", target)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"prompt_form": None}))
    return target


@pytest.mark.parametrize(("task", "metric"), [("caption", "exact_match"), ("vqa", "anls")])
def test_an_answer_of_several_lines_or_many_tokens_gets_full_marks(taught, capsys, task, metric):
    report, rows, _ = evaluate(taught, capsys, "captions.jsonl", "--task", task)
    assert column(rows, "prediction") == list(CAPTIONS.values())
    assert (report["metrics"][metric], report["cut"]) == (1, 0)


def test_an_answer_that_is_cut_is_counted_and_said(taught, capsys):
    report, rows, said = evaluate(taught, capsys, "captions.jsonl", "--task", "caption", "--max-new-tokens", 20)
    assert report["cut"] == 1 and [row.get("cut") for row in rows] == [None, True, None] and "1 of 3 answers" in said
    asking = "generate", taught / "run/final", "--no-chat"
    for options, message in [
        (("--image", taught / "green.png"), "cut after 20 tokens"),
        (("--data", taught / "captions.jsonl", "--out", taught / "cut.jsonl"), "1 answers were cut"),
    ]:
        assert vloom(*asking, *options, "--max-new-tokens", 20) == 0 and message in capsys.readouterr().err
    assert vloom(*asking, "--image", taught / "green.png") == 0
    printed = capsys.readouterr()
    assert printed.out.strip() == LONG and "cut" not in printed.err


def test_only_a_model_with_no_learned_end_stops_at_a_line_break(taught, capsys, tmp_path):
    write_jsonl(taught / "first-line.jsonl", [{"image": "red.png", "text": "a red"}])
    base = copy_without_a_learned_end(taught, tmp_path / "base")
    for model, expected in [("run/final", CAPTIONS["red"]), (base, "a red")]:
        report, rows, _ = evaluate(taught, capsys, "first-line.jsonl", "--task", "caption", model=model)
        assert column(rows, "prediction") == [expected] and report["cut"] == 0
    assert evaluate(taught, capsys, "captions.jsonl", "--task", "caption", model=base)[0]["metrics"]["exact_match"] == 1


def test_reasoning_is_waited_for_and_not_scored(taught, capsys, monkeypatch):
    monkeypatch.setattr(answering, "SPARE_TOKENS", 8)
    report, rows, _ = evaluate(taught, capsys, "thought.jsonl", "--task", "vqa")
    assert column(rows, "prediction") == ["red"] and (report["metrics"]["vqa_accuracy"], report["cut"]) == (1, 0)
    assert evaluate(taught, capsys, "thought.jsonl", "--task", "vqa", "--max-new-tokens", 12)[0]["cut"] == 1


@pytest.mark.parametrize("answers", [["A", "B", "C"], [0, 1, 2], COLOURS], ids=["letter", "index", "text"])
@pytest.mark.parametrize("task", ["vqa", "classify"])
def test_a_choice_is_scored_however_the_data_gives_it(taught, capsys, answers, task):
    rows = [question | {"answer": answer} for question, answer in zip(QUESTIONS, answers, strict=True)]
    write_jsonl(taught / "asked.jsonl", [*rows, QUESTIONS[0] | {"answer": answers[1]}])
    report, found, _ = evaluate(taught, capsys, "asked.jsonl", "--task", task)
    assert set(report["metrics"].values()) == {0.75} and column(found, "option") == ["A", "B", "C", "A"]
    assert column(found, "answers") == [["red"], ["green"], ["blue"], ["green"]]
    assert set(report["blind_metrics"].values()) <= {0, 0.25}


def test_every_way_of_asking_shows_the_options(taught, capsys, prompts):
    shown = "Which?\nA. red\nB. green\nC. blue\n"
    write_jsonl(taught / "unanswered.jsonl", QUESTIONS)
    for task in ("caption", "vqa", "perplexity"):
        prompts.clear()
        options = "--task", task, "--shots", 1, "--prompt", "Be brief.", "--max-new-tokens", 1
        evaluate(taught, capsys, "questions.jsonl", *options)
        assert len(prompts) == 6 and all(each.count(shown) == each.count("Be brief.") == 2 for each in prompts)
    prompts.clear()
    assert vloom("generate", taught / "run", "--data", taught / "unanswered.jsonl", "--out", taught / "a.jsonl") == 0
    assert column(read_lines(taught / "a.jsonl"), "text") == ["A", "B", "C"]
    assert len(prompts) == 3 and all(shown in each for each in prompts)


def test_no_answer_outgrows_the_context_and_the_batch_makes_no_difference(backbones):
    model, processor = backbones.compose("gpt2")
    model.generation_config.eos_token_id = None
    predictor = predictor_for(model, processor, EncodingSettings())
    rows = [predictor.encoder.whole(Document((Picture(make_image(0)), Text("#" * n, False)))) for n in (245, 5)]
    together = predictor.continue_rows(rows, 20)
    assert [len(each.ids) for each in together] == [257 - len(rows[0]), 20] and all(each.is_cut for each in together)
    assert together == [predictor.continue_rows([row], 20)[0] for row in rows]


def test_padding_is_not_counted_by_a_repetition_penalty(backbones):
    model, processor = backbones.compose()
    model.generation_config.repetition_penalty = 100.0
    predictor = predictor_for(model, processor, EncodingSettings())
    rows = [predictor.encoder.whole(Document((Text(text, False),))) for text in ("A red", "A photo of a blue cross")]
    (alone,) = predictor.continue_rows(rows[:1], 3)
    predictor.encoder.pad_id = alone.ids[0]
    assert predictor.continue_rows(rows, 3)[0] == alone


def test_lmms_eval_gets_whole_answers_and_shows_videos_as_videos(taught, tmp_path, monkeypatch):
    # The library is no dependency, and the adapter needs only a base class of it.
    monkeypatch.setitem(sys.modules, "lmms_eval.api.model", SimpleNamespace(lmms=object))
    adapter = importlib.import_module("m4.evaluation.lmms_eval_model")
    del sys.modules[adapter.__name__]

    def answer(model, visuals, until):
        model.task_dict = {"task": {"test": [visuals]}}
        request = SimpleNamespace(args=("", {"until": until, "max_new_tokens": 20}, lambda row: row, 0, "task", "test"))
        return model.generate_until([request])[0]

    model, red = adapter.VLOOM(str(taught / "run/final"), device="cpu", chat=False), Image.open(taught / "red.png")
    assert answer(model, [red], ["\n\n"]) == answer(model, [str(taught / "red.png")], None) == CAPTIONS["red"]
    assert answer(model, [red], "large") == "a red\n\ncircle"
    base = adapter.VLOOM(str(copy_without_a_learned_end(taught, tmp_path / "base")), device="cpu", chat=False)
    assert answer(base, [red], ["\n\n"]) == "a red"

    write_clip(tmp_path / "clip.mp4", [0, 255] * 5)
    (expected,) = model.predictor.generate([Document((Video(tmp_path / "clip.mp4"),))], 20)
    assert answer(model, [str(tmp_path / "clip.mp4")], None) == expected.strip()
