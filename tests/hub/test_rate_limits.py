"""A server that says how long to wait is waited for."""

from types import SimpleNamespace

import pytest

from m4 import waiting
from m4.config.settings import HubSettings
from m4.data.document import BadRecord
from m4.data.readers import open_dataset
from m4.data.source import SourceSettings
from m4.data.storage.places import Place
from m4.errors import Outage
from m4.training.callbacks.pusher import BackgroundPusher
from m4.training.folder.status import FINISHED
from m4.waiting import asked_wait
from tests.data.server import served
from tests.hub.stand_in import Refusal
from tests.runs import vloom, write_jsonl
from tests.tiny import make_image


@pytest.fixture
def slept(hub, monkeypatch):
    slept = []
    monkeypatch.setattr(waiting, "time", SimpleNamespace(sleep=slept.append))
    return slept


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "120"}, 120),
        (503, {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT", "Date": "Wed, 21 Oct 2015 07:26:30 GMT"}, 90),
        (429, {"RateLimit": '"api";r=0;t=55'}, 55),
        (429, {"RateLimit": '"day";r=900;t=80000, "burst";r=0;t=7'}, 7),
        (429, {"RateLimit": "limit=100, remaining=0, reset=50"}, 50),
        (429, {"RateLimit-Reset": "30"}, 30),
        (429, {"Retry-After": "soon"}, None),
        (503, {"RateLimit": '"api";r=900;t=55'}, None),
    ],
)
def test_the_headers(status, headers, seconds):
    assert asked_wait(status, headers) == seconds


def test_remote_files_and_image_urls(tmp_path, slept):
    make_image(0).save(tmp_path / "0.png")
    with served(tmp_path) as server:
        table = write_jsonl(tmp_path / "a.jsonl", [{"image": f"{server.url}/0.png", "text": "a"}])
        server.faults = {"a.jsonl": [{"Retry-After": 100}] * 6, "0.png": [{"RateLimit": '"r";r=0;t=55'}]}
        ((_, document),) = open_dataset(SourceSettings(path=f"{server.url}/a.jsonl", fetch_urls=True)).records()
        assert document.images[0].size() == make_image(0).size and slept == [100] * 6 + [55]

        slept.clear()
        server.faults = {table.name: [{"Retry-After": 86400}], "0.png": [{"Retry-After": 86400}]}
        with pytest.raises(ConnectionError, match="a wait of 86400 s"):
            Place(f"{server.url}/a.jsonl").read()
        with pytest.raises(BadRecord, match="a wait of 86400 s"):
            document.images[0].size()
        assert slept == []


def test_pushes_and_pulls(hub, backbones, tmp_path, slept):
    def limited(seconds, times=1):
        return [Refusal(429, headers={"RateLimit": f'"api";r=0;t={seconds}'})] * times

    hub.faults = {"repos/create": limited(11), "/commit/": limited(200, 5), "/tag/": limited(13)}
    (tmp_path / "final").symlink_to(backbones.language())
    BackgroundPusher(HubSettings(repo="me/lm"), tmp_path).push_last(FINISHED)
    assert "final" in hub.repos["me/lm"].refs and slept == [11, *[200] * 5, 13]

    slept.clear()
    hub.faults = {"GET /api/models/me/lm$": [Refusal(429, headers={"Retry-After": 70})] * 4}
    assert vloom("pull", "me/lm", tmp_path / "pulled") == 0
    assert slept == [70] * 4


@pytest.mark.parametrize(
    ("asked", "pauses"),
    [([None] * 9, [2, 5]), ([None, 7, 0, None, None], [2, 7, 1, 5]), ([700] * 9, [700]), ([0] * 99, [1] * 30)],
)
def test_asked_waits_use_up_no_own_pause_and_both_end(slept, asked, pauses):
    waits = iter(asked)

    def refused():
        outage = Outage("Not now.")
        outage.asked_wait = next(waits)
        raise outage

    with pytest.raises(Outage):
        waiting.with_retries(refused, Outage, (2, 5))
    assert slept == pauses
