"""Which samples a score counts, and which images they get when it is blind."""

import base64
import json
import shutil

import pytest
import torch

from m4.data.document import Document, Picture, Text
from m4.data.readers import open_dataset
from m4.data.sampling.picking import spread_records
from m4.data.settings import Limits
from m4.data.source import SourceSettings
from m4.evaluation.blind import swap_images
from m4.evaluation.evaluate import Evaluation
from m4.evaluation.reading import read_samples
from tests.clips import write_clip
from tests.runs import vloom, write_jsonl
from tests.tiny import make_image


@pytest.fixture(scope="module")
def folder(backbones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for part in backbones.compose():
        part.save_pretrained(folder / "model")
    for number in range(20):
        make_image(number).save(folder / f"{number}.png")
    return folder


def opened(path, **settings):
    return open_dataset(SourceSettings(path=str(path), **settings))


def evaluate(folder, capsys, rows, *options):
    capsys.readouterr()
    assert vloom("eval", folder / "model", write_jsonl(folder / "data.jsonl", rows), "--json", *options) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_perplexity_is_over_every_caption_however_they_share_images(backbones, folder, capsys):
    captions = {f"{number}.png": [f"a red {number}", "the large circle", "A photo of"] for number in range(8)}
    model, processor = backbones.compose()
    total = count = 0
    for name, text in ((name, text) for name, texts in captions.items() for text in texts):
        batch = processor(text=f"<image>{text}</s>", images=[folder / name], return_tensors="pt")
        learned = len(processor.tokenizer.encode(text, add_special_tokens=False)) + 1
        with torch.no_grad():
            logits = model(**batch).logits[0, -learned - 1 : -1]
        total += float(torch.nn.functional.cross_entropy(logits, batch.input_ids[0, -learned:], reduction="sum"))
        count += learned
    apart = [{"image": name, "text": text} for name, texts in captions.items() for text in texts]
    together = [{"image": name, "text": texts} for name, texts in captions.items()]
    for rows, settings in ((apart, ()), (together, ["share_pictures=true"])):
        report, _ = evaluate(folder, capsys, rows, "--task", "perplexity", *settings)
        assert report["samples"] == 24 and report["metrics"]["loss"] == pytest.approx(total / count, rel=1e-5)


def test_a_limit_hides_no_class_and_no_caption_of_other_files(folder, tmp_path):
    for file in range(5):
        rows = [{"image": str(folder / f"{number}.png"), "text": f"class {file} {number}"} for number in range(20)]
        write_jsonl(tmp_path / f"{file}.jsonl", rows)
    found = read_samples(opened(tmp_path), Limits(), limit=2)
    assert len(found.classes) == 100 and [len(sample.answers) for sample in found.samples] == [5, 5]
    assert {address.shard for address in spread_records(opened(tmp_path), 20)} == set(range(5))
    assert len(set(spread_records(opened(tmp_path), 1000))) == 100


def test_the_captions_of_an_embedded_image_are_one_samples_references(folder, tmp_path):
    images = [f"data:,{base64.b64encode((folder / f'{n}.png').read_bytes()).decode()}" for n in range(2)]
    table = write_jsonl(tmp_path / "a.jsonl", [{"image": image, "text": text} for text in "xy" for image in images])
    assert [each.answers for each in read_samples(opened(table), Limits(), merging="content").samples] == [
        ("x", "y")
    ] * 2


def test_the_limits_on_the_command_line_are_obeyed(folder, capsys):
    make_image(0, (64, 64)).save(folder / "large.png")
    write_clip(folder / "clip.mp4", [0, 255] * 10)
    rows = [{"image": name, "text": "a red"} for name in ("0.png", "large.png", "clip.mp4")]
    for setting, expected in [("max_pixels=4000", ":2"), ("max_video_seconds=1", ":3")]:
        report, _ = evaluate(folder, capsys, rows, "--task", "perplexity", setting)
        (problem,) = report["problems"]
        assert report["samples"] == 2 and problem["origin"].endswith(expected)
        out = folder / f"{setting}.jsonl"
        asking = "--data", folder / "data.jsonl", "--out", out, "--max-new-tokens", 1
        assert vloom("generate", folder / "model", *asking, setting) == 0
        lines = map(json.loads, out.read_text().splitlines())
        assert [line["origin"] for line in lines if "error" in line] == [problem["origin"]]


def test_a_record_is_scored_whole_if_it_fits_the_context_and_else_that_is_said(backbones, folder, capsys, tmp_path):
    turn = [{"role": "user", "content": "#" * 4200}, {"role": "assistant", "content": "#" * 10}]
    model, processor = backbones.compose()
    model.config.text_config.max_position_embeddings = 9000
    data = opened(write_jsonl(tmp_path / "long.jsonl", [{"messages": turn}, {"messages": turn * 2}]))
    report, (one, two) = Evaluation("perplexity").run(model, processor, data)
    assert two["tokens"] == 2 * one["tokens"] and report["cut"] == 0

    turn[0]["content"] = "#" * 150
    rows = [{"messages": turn}, {"messages": turn * 2}]
    report, said = evaluate(folder, capsys, rows, "--task", "perplexity")
    assert report["cut"] == 1 and "1 samples are longer than the model's 256 positions" in said
    report, said = evaluate(folder, capsys, rows, "--task", "vqa", "--max-new-tokens", 1)
    assert (report["samples"], report["skipped"]) == (1, 1) and "more than the model's 256 positions" in said


@pytest.mark.parametrize("shares", [(20, 20, 20), (58, 1, 1)])
def test_no_sample_keeps_its_image_when_blind(folder, tmp_path, shares):
    forms = [
        lambda number, _: folder / f"{number}.png",
        lambda number, _: (folder / f"{number}.png").read_bytes(),
        lambda number, place: shutil.copyfile(folder / f"{number}.png", tmp_path / f"{place}.png"),
    ]
    numbers = [number for number, share in enumerate(shares) for _ in range(share)]
    documents = [Document((Picture(forms[n % 3](number, n)), Text("a"))) for n, number in enumerate(numbers)]
    swapped = swap_images(documents)
    assert not any(a.images[0].load() == b.images[0].load() for a, b in zip(documents, swapped, strict=True))
    assert swap_images(documents[:20]) is None
