"""Data as other tools document it, and as people lay it out on disk."""

import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from m4.data.readers import open_dataset
from m4.data.source import SourceSettings
from m4.errors import UsageError
from tests.data.test_readers import PAIRS, folder, read, sidecars, write_tar
from tests.runs import vloom, write_jsonl

__all__ = ["folder"]
ASKED = ["user:", 0, "(Q)", "assistant:", "A"]
CALL = {"type": "function", "function": {"name": "zoom", "arguments": {"by": 2}}}


def said(*texts, roles=("user", "assistant"), keys=("role", "content")):
    return [dict(zip(keys, (roles[n % len(roles)], text), strict=True)) for n, text in enumerate(texts)]


def rows(folder, *records, **settings):
    return read(write_jsonl(folder / "rows.jsonl", records), **settings)


def document(folder, record):
    return open_dataset(SourceSettings(path=write_jsonl(folder / "rows.jsonl", [record]))).shard(0).read(0)


def parquet(path, records, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, **options)
    return path


def test_images_go_to_their_tags_but_not_in_answers(folder):
    both = {"messages": said("<image>Q1", "A <image>", "Q2<image>", "A2"), "images": ["0.png", "a.png"]}
    placed, two_for_one, none, text = rows(
        folder,
        both,
        {"messages": said("<image><image>Q", "A"), "images": ["0.png"]},
        {"messages": said("<image>Q", "A"), "images": []},
        {"messages": said("What is <image> in SVG?", "A")},
    )
    assert placed == ["user:", 0, "(Q1)", "assistant:", "A <image>", "user:", "(Q2)", 3, "assistant:", "A2"]
    assert "2 image placeholders for 1" in two_for_one and "1 image placeholders for 0" in none
    assert text[1] == "(What is <image> in SVG?)"


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "<image>Q", "input": "", "output": "A", "images": ["0.png"]},
        {"query": "<image>Q", "response": "A", "history": [], "images": ["0.png"]},
        {"conversation": [{"human": "Q", "assistant": "A"}], "images": "0.png"},
        {"conversations": said("Q", "A", roles=("human", "gpt"), keys=("from", "value")), "image": "0.png"},
        {"conversations": said("<img>0.png</img>Q", "A", keys=("from", "value"))},
        {"messages": json.dumps(said("<image>Q", "A")), "images": ["0.png"]},
        {
            "messages": said([{"type": "image", "image": "0.png"}, {"type": "text", "text": "Q"}], "A"),
            "images": ["./0.png"],
        },
        {"prompt": said("Q"), "completion": "A", "images": ["0.png"], "label": True},
        {"query": "Q", "label": ["A"], "image": "0.png", "human_or_machine": 0},
        {"question": "<image>Q", "answer": "A", "image": "0.png"},
    ],
)
def test_each_way_to_write_a_question_about_an_image(folder, record, caplog):
    assert rows(folder, record) == [ASKED]
    assert not caplog.messages


def test_system_prompts_history_and_weights(folder):
    record = {"system": "S", "history": [["H", "I"]], "instruction": "Q", "input": "more", "output": "A"}
    assert rows(folder, record) == [
        ["system:", "(S)", "user:", "(H)", "assistant:", "I", "user:", "(Q\nmore)", "assistant:", "A"]
    ]
    for unlearned in ({"weight": 0}, {"loss": False}):
        chat = said("Q", "wrong", "Q", "right")
        chat[1] |= unlearned
        assert rows(folder, {"messages": chat})[0][3::4] == ["(wrong)", "right"]
    chat[3]["weight"] = 0.5
    assert "weight=0.5" in rows(folder, {"messages": chat})[0]


def test_tool_calls_are_the_same_in_every_dialect(folder):
    written, tool = json.dumps(CALL["function"]), {"name": "zoom", "parameters": {}}
    openai = said("Q", None, "ok", "A", roles=("user", "assistant", "tool", "assistant"))
    openai[1]["tool_calls"] = [{"type": "function", "function": {"name": "zoom", "arguments": '{"by": 2}'}}]
    sharegpt = said(
        "Q", written, "ok", "A", roles=("human", "function_call", "observation", "gpt"), keys=("from", "value")
    )
    swift = said("Q", written, "ok", "A", roles=("user", "tool_call", "tool_response", "assistant"))
    first, *others = (
        document(folder, record)
        for record in (
            {"messages": openai, "tools": [{"type": "function", "function": tool}]},
            {"conversations": sharegpt, "tools": json.dumps([tool])},
            {"messages": swift, "tools": json.dumps([{"type": "function", "function": tool}])},
        )
    )
    assert others == [first] * 2
    assert first.parts[0].tools == ({"type": "function", "function": tool},)
    assert first.parts[2].extras == {"tool_calls": [CALL]} and first.parts[2].learned


def test_preference_data_is_named(folder, caplog):
    pair = {"chosen": "A", "rejected": "B", "images": ["0.png"]}
    for asking in ({"prompt": said("Q")}, {"question": "Q"}, {"conversations": said("Q")}):
        with pytest.raises(UsageError, match="preference data"):
            rows(folder, asking | pair)
    assert rows(folder, {"prompt": said("Q")} | pair, columns={"completion": "chosen"}) == [ASKED]
    assert "preference data" in rows(folder, {"prompt": "Q", "completion": "A", "label": False})[0]
    assert "preference data" in rows(folder, {"messages": said("Q", "A"), "kto_tag": False})[0]
    assert not caplog.messages
    assert rows(folder, {"messages": said("Q", "A"), "images": ["0.png"], "rejected_response": "B"}) == [ASKED]
    assert "'rejected_response', which is preference data" in caplog.text


def test_check_lists_the_fields_and_warns_once_of_one_that_matters(folder, capsys):
    records = [{"id": n, "image": "0.png", "Question": "Q", "answer": "A", "hint": "H"} for n in range(3)]
    source = write_jsonl(folder / "rows.jsonl", records)
    assert vloom("data", "check", source, "--json") == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["fields"] == {"used": ["answer", "image", "question"], "ignored": ["hint", "id"]}
    assert err.count("is not used") == 1 and "'hint'" in err
    assert vloom("data", "check", source, "ignore=[hint]") == 0
    out, err = capsys.readouterr()
    assert "Fields ignored: hint, id" in out and "is not used" not in err


def test_sound_and_boxes_are_not_dropped_in_silence(folder):
    chat = {"messages": said("Q", "A")}
    assert "ignore: [audios]" in rows(folder, chat | {"audios": ["a.wav"]})[0]
    assert "objects" in rows(folder, chat | {"objects": {"ref": ["cat"], "bbox": [[0, 0, 1, 1]]}})[0]


def test_mmc4_flickr_img2dataset_and_class_names(folder):
    infos = [{"image_name": "0.png", "matched_text_index": 2}, {"image_name": "a.png", "matched_text_index": 0}]
    assert rows(folder, {"text_list": ["One.", "Two.", "Three."], "image_info": infos}) == [
        [3, "One.", " Two.", 0, "Three."]
    ]
    content = (folder / "0.png").read_bytes()
    assert read(
        parquet(folder / "0.parquet", [{"url": "http://127.0.0.1:9/a.jpg", "webp": content, "caption": "A"}])
    ) == [[0, "A"]]
    labelled = datasets.Dataset.from_list([{"image": {"bytes": content, "path": None}, "label": n} for n in (1, 0)])
    labelled.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).to_parquet(folder / "classes.parquet")
    assert read(folder / "classes.parquet") == [[0, "dog"], [0, "cat"]]
    (folder / "flickr/Images").mkdir(parents=True)
    (folder / "flickr/Images/1.jpg").write_bytes(content)
    (folder / "flickr/captions.txt").write_text('image,caption\n1.jpg,"A , b ."\n')
    assert read(folder / "flickr") == [[0, "A , b ."]]


def test_splits_and_subsets_wherever_people_put_them(folder):
    (folder / "tars").mkdir()
    for name, pairs in (("cc3m-train-0000", PAIRS[:1]), ("cc3m-validation-0000", PAIRS[1:2])):
        write_tar(folder / f"tars/{name}.tar", sidecars(folder, pairs))
    for path in ("tars", "tars/*.tar"):
        assert (read(folder / path), read(folder / path, split="validation")) == ([[0, "NA"]], [[1, "None"]])
    with pytest.raises(UsageError, match="no split 'test'"):
        read(folder / "tars", split="test")

    (folder / "coco/annotations").mkdir(parents=True)
    for split in ("train2017", "val2017"):
        (folder / "coco" / split).mkdir()
        (folder / "coco" / split / "1.jpg").write_bytes((folder / "0.png").read_bytes())
        notes = {"images": [{"id": 1, "file_name": "1.jpg"}], "annotations": [{"image_id": 1, "caption": split}]}
        for kind in ("captions", "instances"):
            (folder / f"coco/annotations/{kind}_{split}.json").write_text(json.dumps(notes))
    assert (read(folder / "coco"), read(folder / "coco", split="val")) == ([[0, "train2017"]], [[0, "val2017"]])

    for subset in ("ai2d", "vsr"):
        parquet(folder / f"sets/{subset}/train-0.parquet", [{"text": subset}])
    assert read(folder / "sets", subset="ai2d") == [["ai2d"]]
    with pytest.raises(UsageError, match="no subset 'ai3d'"):
        read(folder / "sets", subset="ai3d")

    in_a_column = [{"text": split, "split": split} for split in ("train", "test", "train")]
    assert rows(folder, *in_a_column) == [["train"]] * 2 and rows(folder, *in_a_column, split="test") == [["test"]]
    with pytest.raises(UsageError, match="has no splits"):
        rows(folder, {"text": "A"}, split="test")


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_a_record_that_is_too_deep_or_too_long_is_bad_by_itself(tmp_path, name, capsys):
    lines = [
        '{"text": "fine"}',
        '{"text": "A", "unused": ' + "[" * 600 + "]" * 600 + "}",
        json.dumps({"text": "a" * 200}),
    ]
    (tmp_path / name).write_text("\n".join(lines) if name.endswith("l") else f"[{','.join(lines)}]")
    assert vloom("data", "check", tmp_path / name, "max_characters=100", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    deep, long = (problem["reason"] for problem in report["problems"])
    assert report["documents"] == 1 and "nested" in deep and "max_characters=100" in long
