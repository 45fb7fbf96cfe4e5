"""A URL's secret goes to its server, and to no string, error, log or cache entry."""

import copy
import json
import logging
import pickle
import traceback

import pytest
import yaml

from m4.data.document import BadRecord
from m4.data.readers import open_dataset, register_reader
from m4.data.settings import Limits
from m4.data.source import SourceSettings, source_names
from m4.data.storage import remote
from m4.data.storage.places import Place
from m4.errors import UsageError
from m4.urls import Url, without_secrets
from tests.data.server import served
from tests.runs import free_port, vloom, write_jsonl
from tests.tiny import make_image

SECRET = "s3cr3tVALUE"
FORMS = [
    "https://h/s.tar?X-Amz-Credential=AK/eu/s3/aws4_request&X-Amz-Signature={}",
    "https://h/s.tar?sv=1&sig=ab/{}%3D",
    "https://h/s.tar?unheard_of={}",
    "https://h/s.tar?{}",
    "https://h/s.tar#access_token={}",
    "https://h/get?id=1{}toolongforanumber",
    "https://bob:{}@h/s.tar",
    "https://{}@h/s.tar",
    "https://bob:{}@h",
    "https://bob:a/b?{}@h/s.tar",
    "https://bob:a@{}@[::1]:80/s.tar",
    "s3://key:a/{}@bucket/s.tar",
    "az://container/s.tar?sig={}",
    "zip://s.csv::https://bob:{0}@h/all.zip?sig={0}",
]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "SECONDS_BEFORE_RETRY", (0,))


def texts(path, cache, **settings):
    dataset = open_dataset(SourceSettings(path=path, **settings), Limits(cache_dir=str(cache)))
    return {origin: str(record) if isinstance(record, BadRecord) else record for origin, record in dataset.records()}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_write_a_source_gives_its_public_form(form):
    given = form.format(SECRET)
    source = SourceSettings(path=given, image_root=given)
    url, place = source.path, Place(given)
    written = [str(url), repr(url), f"{url:>9}", "%s" % url, url[:999], json.dumps({url: url}), yaml.safe_dump(url)]  # noqa: UP031
    written += [yaml.dump(url), repr(source), source.model_dump_json(), *source_names([source])]
    written += [repr(place), place.name, str(place.parent), repr(place / "a"), str(UsageError(f"See {given}: no."))]
    assert [text for text in written if SECRET in text] == []
    assert SECRET in url.private and not url.is_redacted
    assert copy.deepcopy(source).image_root.private == pickle.loads(pickle.dumps(url)).private == url.private
    stored = Url(str(url))
    assert stored == url == without_secrets(str(url)) and stored.is_redacted


@pytest.mark.parametrize(
    "text",
    [
        "https://h:8080/a{0..9}.tar",
        "https://h/a@2x.png?download=true",
        "s3://bucket/part-?/lang=en/*.parquet",
        "hf://datasets/me/set@main/a.csv",
        "abfs://container@account.dfs.core.windows.net/a.csv",
        "github://owner:repo@main/a.csv",
        "https://h/page#part",
    ],
)
def test_a_url_without_a_secret_stays_as_it_is(text):
    assert Url(text) == Url(text).private == without_secrets(text) == text


def test_a_message_that_cuts_a_url_short_shows_none_of_its_password():
    assert SECRET[:6] not in str(BadRecord(f"{f'https://bob:{SECRET}@h/a.png'!r:.20} stands where text should."))


def test_the_environment_completes_a_stored_url_but_not_one_within_another(monkeypatch):
    monkeypatch.setenv("VLOOM_URLS", url := f"https://h/a.tar?sig={SECRET}")
    assert SourceSettings(path="https://h/a.tar?REDACTED").path.private == url
    assert SECRET not in SourceSettings(path="https://other/ https://h/a.tar?REDACTED").path.private


def test_a_command_prints_no_secret_of_an_unforeseen_error(tmp_path, capsys):
    register_reader("failing", lambda _: {}[f"https://h/a?sig={SECRET}"])
    assert vloom("data", "check", tmp_path, "format=failing") == 1
    assert "KeyError: 'https://h/a?REDACTED'" in capsys.readouterr().err


def test_a_renewed_signature_is_the_same_file_and_another_query_is_not(tmp_path):
    for number in (1, 2):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"text": f"file {number}"}])
    with served(tmp_path) as server:
        address = server.url.replace("://", "://bob:{0}@") + "/1.jsonl?X-Amz-Date={0}&X-Amz-Signature={0}"
        first, renewed = (texts(address.format(secret), tmp_path / "cache") for secret in ("one", "t/w@o"))
        assert first == renewed and len(server.sent) == 1
        assert server.asked[-1] == ("1.jsonl?X-Amz-Date=t/w@o&X-Amz-Signature=t/w@o", "bob:t/w@o")
        # The files have the same size and, to the second, the same time.
        for name in ("id", "file", "token"):
            server.routes = {f"/get?{name}={number}&sig=x": f"/{number}.jsonl" for number in (1, 2)}
            found = texts(f"{server.url}/get?{name}={{1..2}}&sig=x", tmp_path / "cache", format="jsonl")
            assert [document.text for document in found.values()] == ["file 1", "file 2"]


def test_a_folders_signature_goes_with_its_images_and_a_tables_does_not(tmp_path):
    make_image(0).save(tmp_path / "0.png")
    write_jsonl(tmp_path / "a.jsonl", [{"image": "0.png", "text": "a"}])
    with served(tmp_path) as server:
        for root, path in ((f"{server.url}/?sig=root", "0.png?sig=root"), (None, "0.png")):
            (document,) = texts(f"{server.url}/a.jsonl?sig=table", tmp_path / "cache", image_root=root).values()
            assert document.images[0].size() == make_image(0).size
            assert server.asked[-1] == (path, "")


def test_no_error_with_its_causes_and_no_librarys_log_has_the_secret(tmp_path, caplog):
    def reader(name):
        raise KeyError(f"No access with {name.rpartition('=')[2]}")

    register_reader("quoting", reader)
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    caplog.set_level(logging.INFO)
    with served(tmp_path) as server:
        open_, closed = (f"http://bob:{SECRET}@127.0.0.1:{port}" for port in (server.server_port, free_port()))
        server.faults["a.jsonl"] = [403, 500, 500]
        sources = [{"path": f"{open_}/{name}?sig={SECRET}"} for name in ("a.jsonl", "a.jsonl", "gone.tar")]
        sources += [{"path": f"{closed}/a.tar?sig={SECRET}"}, {"path": f"{closed}/*.tar"}]
        sources += [{"path": f"{open_}/gone/*.tar"}, {"path": f"nothing://bob:{SECRET}@h/a.tar"}]
        sources += [{"path": f"{open_}/a.jsonl?sig={SECRET}", "format": "quoting"}]
        for source in sources:
            with pytest.raises((UsageError, OSError, RuntimeError)) as caught:
                texts(cache=tmp_path / "cache", **source)
            assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert "HTTP Request" in caplog.text and SECRET not in caplog.text
