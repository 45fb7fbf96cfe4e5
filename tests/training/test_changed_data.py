"""Which changes to its data a run notices when it resumes, and what it records of its mixture."""

import json
import shutil

import datasets
import pytest
import yaml

from m4.config.file import read_run
from m4.data.document import Document, Picture, Text
from m4.data.readers import open_sources
from m4.errors import UsageError
from m4.training.folder.identity import check_same_run, run_identity
from tests.data.server import served
from tests.runs import train, vloom, write_jsonl, write_pairs
from tests.tiny import make_image


@pytest.fixture
def identity(config):
    def identity(path, **source):
        run = read_run(yaml.safe_load(config.read_text()) | {"data": {"train": [{"path": path, **source}]}})
        return run_identity(run, open_sources(run.data)[0])

    return identity


def refusal(before, now):
    try:
        check_same_run("run", before, now)
    except UsageError as error:
        return str(error)
    return None


class Lazy:
    def __init__(self, make, length):
        self.make, self.length, self.reads = make, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


@pytest.mark.parametrize(
    "holder",
    [
        list,
        datasets.Dataset.from_list,
        lambda records: Lazy(records.__getitem__, len(records)),
        lambda records: [Document((Text(record["text"]),)) for record in records],
    ],
)
def test_records_in_memory(identity, holder):
    def of(changed):
        return identity(holder([{"text": f"{'new' if index in changed else 'old'} {index}"} for index in range(1000)]))

    before = of(())
    assert refusal(before, of(())) is None
    assert "content of in-memory" in refusal(before, of({index for index in range(1000) if index % 3}))
    assert refusal(before, of({998}))


def test_a_huge_source_costs_a_sample(identity):
    records = Lazy(lambda index: {"text": str(index)}, 10**9)
    before = identity(records)
    assert records.reads < 3000
    assert refusal(before, identity(Lazy(lambda index: {"text": str(index + index % 2)}, 10**9)))


def test_image_files(identity, tmp_path):
    first = write_pairs(tmp_path / "first")
    table, other = first / "metadata.csv", shutil.copytree(first, tmp_path / "other")
    documents = [Document((Picture(other / "7.png"), Text("a")))]
    before, of_documents = identity(table), identity(documents)
    assert refusal(before, identity(table, image_root=other)) is None
    make_image(99).save(other / "7.png")
    assert "of 12 records that were compared, 1 name" in refusal(before, identity(table, image_root=other))
    assert refusal(before, identity(other)) and refusal(of_documents, identity(documents))
    with served(other) as server:
        assert refusal(before, identity(table, image_root=server.url))
    # An earlier release's checkpoint has nothing to compare with.
    assert refusal({key: value for key, value in before.items() if "images" not in key}, identity(other)) is None


def test_images_that_made_bad_records_may_be_mended(identity, tmp_path):
    whole = write_pairs(tmp_path / "whole")
    broken = shutil.copytree(whole, tmp_path / "broken")
    (broken / "1.png").unlink()
    (broken / "2.png").write_text("<html>Too many requests, try later</html>")
    assert refusal(identity(broken), identity(whole)) is None


def test_a_table_of_signed_urls_may_be_signed_anew(identity, tmp_path):
    def of(query):
        records = [{"image": f"https://h/get?{query}&part={index}", "text": "a"} for index in range(5)]
        return identity(write_jsonl(tmp_path / "a.jsonl", records), fetch_urls=True)

    before = of("file=a&sig=one")
    assert refusal(before, of("file=a&sig=renewed")) is None
    assert refusal(before, of("file=b&sig=one"))


def test_a_run_of_epochs_records_its_real_shares(hub, config, tmp_path):
    paths = [write_jsonl(tmp_path / f"{count}.jsonl", [{"text": "a photo"}] * count) for count in (6, 2)]
    sources = [{"path": str(path), "weight": weight} for path, weight in zip(paths, (1, 9), strict=True)]
    train(config, tmp_path / "run", f"data.train={json.dumps(sources)}", "train.epochs=1")
    recorded = json.loads((tmp_path / "run/final/training.json").read_text())["data"]
    assert recorded == [{"name": "6.jsonl", "weight": 0.75}, {"name": "2.jsonl", "weight": 0.25}]
    assert vloom("push", tmp_path / "run", "me/run") == 0
    assert "| `6.jsonl` | `0.75` |" in hub.repos["me/run"].files()["README.md"].decode()


def test_how_the_model_is_loaded_is_compared_only_where_a_checkpoint_notes_it():
    assert refusal({}, {"model.quantize": "nf4"}) is None
    assert "model.quantize was None and is 'nf4'" in refusal({"model.quantize": None}, {"model.quantize": "nf4"})
