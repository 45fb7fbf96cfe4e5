import json

import pytest

from m4.training.folder.logs import read_lines
from tests.distributed.test_engines import cut_back
from tests.runs import column, train, vloom, write_jsonl, write_pairs


def test_a_mixture_logs_each_source_weighs_its_loss_and_resumes_exactly(config, tmp_path):
    pairs = write_pairs(tmp_path / "pairs")
    chat = write_jsonl(pairs / "chat.jsonl", [{"images": ["0.png"], "texts": [{"user": "A", "assistant": "red"}] * 3}])
    (tmp_path / "text.txt").write_text("A photo of a circle\nand the cross\n")
    sources = [
        str(pairs),
        str(chat),
        str(tmp_path / "documents"),
        {"path": str(tmp_path / "text.txt"), "loss_weight": 0},
    ]
    mixture = f"data.train={json.dumps(sources)}", "data.seq_len=48"
    lines = train(config, tmp_path / "run", *mixture)
    assert {name for line in lines for name in line["sources"]} == {"pairs", "chat.jsonl", "documents", "text.txt"}
    assert sum(column(lines, "cuts")) > 0
    for line in lines:
        assert sum(source["tokens"] for source in line["sources"].values()) == line["tokens"]
        assert (line["objective"] == pytest.approx(line["loss"], abs=1e-5)) == ("text.txt" not in line["sources"])
    cut_back(tmp_path / "run", tmp_path / "again", 4)
    assert column(train(config, tmp_path / "again", *mixture, "data.workers=2"), "sources") == column(lines, "sources")


@pytest.mark.parametrize("workers", [0, 1])
def test_bad_records_are_skipped_and_logged_up_to_a_share(config, tmp_path, capsys, workers):
    pairs = write_pairs(tmp_path / "pairs", 10)
    (pairs / "3.png").write_bytes((pairs / "3.png").read_bytes()[:200])
    source = f"data.train.0.path={pairs}", f"data.workers={workers}"
    assert sum(column(train(config, tmp_path / "run", *source), "skipped")) > 1
    assert column(read_lines(tmp_path / "run/skipped.jsonl"), "origin") == [f"{pairs}/metadata.csv:5"]
    assert (
        vloom("train", config, *source, f"train.output_dir={tmp_path / 'strict'}", "data.max_skipped_share=0.01") == 1
    )
    assert "max_skipped_share=0.01:\n  " + f"{pairs}/metadata.csv:5" in capsys.readouterr().err
    for path in pairs.glob("*.png"):
        path.unlink()
    assert vloom("train", config, *source, f"train.output_dir={tmp_path / 'none'}") == 1
    assert "does not exist" in capsys.readouterr().err


def test_check_and_show_with_a_config(config, tmp_path, capsys):
    assert vloom("data", "check", config, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["documents"], report["images"], report["skipped"]) == (30, 16, 0)
    assert report["sources"]["docs.jsonl"]["documents_continued"] > 0 and 0.8 < report["packing_fill"] <= 1
    assert vloom("data", "check", config) == 0
    assert "% full" in capsys.readouterr().out

    source = write_jsonl(tmp_path / "documents/x.jsonl", [{"image": "0.png", "text": "<script>x</script>"}])
    assert (
        vloom("data", "show", config, f"data.train.0.path={source}", "--rows", 1, "--out", tmp_path / "rows.html") == 0
    )
    page = (tmp_path / "rows.html").read_text()
    assert "<mark>&lt;script&gt;x&lt;/script&gt;&lt;/s&gt;</mark>" in page and "<script>" not in page
    assert page.count('<img src="data:image/jpeg') == 1


def test_show_json_lists_the_documents_that_training_gets(config, tmp_path, capsys):
    def shown(*words):
        assert vloom("data", "show", config, "--json", *words) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    epoch = shown()
    assert sorted(int(line["origin"].rpartition(":")[2]) for line in epoch) == list(range(1, 31))
    assert shown("--limit", 5) == epoch[:5] and len(shown("--limit", 70)) == 70
    assert sorted(map(str, shown("train.steps=null", "train.epochs=2"))) == sorted(map(str, epoch))
    first = next(line for line in epoch if line["origin"].endswith(":1"))
    assert first["text"] == "<s>A photo of 0<image><image>A photo of 0</s>" and first["images"] == 2
    assert first["learned"] == ["A photo of 0", "A photo of 0</s>"]
    chats = write_jsonl(
        tmp_path / "documents/x.jsonl", [{"images": ["0.png"], "texts": [{"user": "A", "assistant": " red"}] * 9}]
    )
    (line,) = shown(f"data.train.0.path={chats}", "data.seq_len=40")
    assert line["text"] == "<s>User: <image>A\nAssistant:  red</s>" and line["learned"] == ["  red</s>"]

    lines = train(config, tmp_path / "run", "train.steps=2", "data.packing=false", "data.seq_len=200")
    listed = shown("--limit", 8, "data.packing=false", "data.seq_len=200")
    assert column(lines, "images") == [sum(column(listed[start : start + 4], "images")) for start in (0, 4)]


def test_an_edit_of_the_same_size_in_any_small_file_refuses_a_resume(config, tmp_path, capsys):
    for number in range(40):
        write_jsonl(tmp_path / f"texts/{number:02}.jsonl", [{"text": "A red circle"}])
    source = f"data.train.0.path={tmp_path}/texts"
    train(config, tmp_path / "run", source, "train.steps=1")
    write_jsonl(tmp_path / "texts/01.jsonl", [{"text": "A red square"}])
    assert vloom("train", config, source, "train.steps=2") == 1
    assert "data.train.0" in capsys.readouterr().err
