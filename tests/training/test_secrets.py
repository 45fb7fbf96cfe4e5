"""A planted secret is in no byte that a run, a report, an export, a push or a job leaves."""

import base64
import hashlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from m4.config.file import load_run
from m4.errors import UsageError
from tests.data.server import served
from tests.runs import column, contents, metrics, train, vloom, write_jsonl
from tests.tiny import make_image

SECRET = "s3cr3tVALUE"
SHORT = ["train.steps=2", "train.save_every=1", "data.max_skipped_share=0.9"]


@pytest.fixture
def server(tmp_path):
    (folder := tmp_path / "served").mkdir()
    for index in range(3):
        make_image(index).save(folder / f"{index}.png")
    write_jsonl(folder / "a.jsonl", [{"image": f"{index}.png", "text": f"image {index}"} for index in range(4)])
    with served(folder) as server:
        server.with_user = server.url.replace("://", f"://bob:{SECRET}@")
        yield server


def leaks(folder, hub, capsys):
    """The places that have the secret, a report's charts included."""
    found = {str(path): content for path, content in contents(folder).items()}
    for name, repo in hub.repos.items():
        found |= {f"{name} {commit} {path}": files[path] for commit, files in repo.commits.items() for path in files}
    found["console"] = "".join(capsys.readouterr()).encode()
    for name, content in list(found.items()):
        found[name] += b"".join(map(base64.b64decode, re.findall(rb"svg\+xml;base64,([\w+/=]+)", content)))
    return [name for name, content in found.items() if SECRET.encode() in content + name.encode()]


def share(run, out):
    assert vloom("report", run, "--out", out / "report.html") == 0
    assert vloom("export", run, out / "of-run") == vloom("export", run / "final", out / "of-model") == 0
    assert vloom("push", run, "me/run") == vloom("push", run / "final", "me/model") == 0


def test_a_new_run(hub, server, config, tmp_path, capsys, monkeypatch):
    def sources(signature):
        urls = [f"{server.url}/{index}.png?sig={signature}" for index in range(4)] + [f"{server.with_user}/0.png"]
        table = write_jsonl(tmp_path / "urls.jsonl", [{"image": url, "text": "an image"} for url in urls])
        remote = {"path": f"{server.with_user}/a.jsonl?X-Amz-Signature={signature}"}
        remote["image_root"] = f"{server.url}/?sig={signature}"
        listed = [remote, {"path": str(table), "fetch_urls": True}]
        return [f"data.train={json.dumps(listed)}", f"data.validation={json.dumps([remote])}"]

    out, run = tmp_path / "out", tmp_path / "out/run"
    settings = [*SHORT, f"data.cache_dir={out}/cache", "hub.repo=me/live"]
    monkeypatch.setattr(sys, "argv", ["vloom", *sources(SECRET)])
    lines = train(config, run, *settings, *sources(SECRET), "train.trackers=[wandb, tensorboard]")
    assert set(lines[-1]["sources"]) == {"a.jsonl", "urls.jsonl"} and "3.png" in (run / "skipped.jsonl").read_text()
    assert (f"0.png?sig={SECRET}", "") in server.asked and ("0.png", f"bob:{SECRET}") in server.asked
    share(run, out)
    assert vloom("data", "check", f"{server.with_user}/a.jsonl?sig={SECRET}") == 0
    assert leaks(out, hub, capsys) == []

    assert vloom("train", run / "config.yaml", "train.steps=3") == 1
    assert "data.train.0.path=URL" in capsys.readouterr().err
    assert len(train(config, run, *settings, *sources("renewed"), "train.steps=3")) == 3


def test_a_run_that_was_stored_with_its_secret(hub, server, config, tmp_path, capsys):
    url, run = f"{server.with_user}/a.jsonl?sv=1&sig=ab/{SECRET}", tmp_path / "run"
    expected = column(train(config, run, *SHORT, f"data.train.0.path={url}"))
    # What the second release wrote in these places.
    public = yaml.safe_load((run / "config.yaml").read_text())["data"]["train"][0]["path"]
    for name in ("config.yaml", "metrics.jsonl", "final/training.json", *run.glob("checkpoints/*/state.json")):
        (run / name).write_text((run / name).read_text().replace(public, url).replace('"a.jsonl"', f'"{SECRET}"'))
    for folder in run.glob("checkpoints/*"):
        state = json.loads((folder / "state.json").read_text())
        (folder / "state.json").write_text(json.dumps(state | {"callbacks": {}}))
        manifest = json.loads((folder / "manifest.json").read_text())
        manifest["sha256"]["state.json"] = hashlib.sha256((folder / "state.json").read_bytes()).hexdigest()
        (folder / "manifest.json").write_text(json.dumps(manifest))
    skip = {
        "step": 1,
        "origin": f"{server.with_user}/a.jsonl:4",
        "reason": f"Cannot fetch {url}: bad port '{SECRET}@h'",
    }
    write_jsonl(run / "skipped.jsonl", [skip])
    assert len(leaks(run, hub, capsys)) == 6

    share(run, out := tmp_path / "out")
    assert vloom("pull", "me/run", out / "pulled") == 0
    assert leaks(out, hub, capsys) == []
    assert "`a.jsonl`" in hub.repos["me/model"].files()["README.md"].decode()

    shutil.rmtree(run / "checkpoints/step-2"), shutil.rmtree(run / "final")
    assert vloom("train", run / "config.yaml") == 0
    assert column(metrics(run)) == expected and [set(line["sources"]) for line in metrics(run)] == [{"a.jsonl"}] * 2
    assert leaks(run / "checkpoints/step-2", hub, capsys) == leaks(run / "final", hub, capsys) == []
    assert not any(SECRET in (run / name).read_text() for name in ("config.yaml", "metrics.jsonl", "skipped.jsonl"))


def test_a_job_gets_its_urls_from_its_environment(hub, config, tmp_path, capsys, monkeypatch):
    urls = [f"https://bob:{SECRET}@h/{{0..3}}.tar", f"https://h/get?file=1&sig={SECRET}", f"https://h/i?sig={SECRET}."]
    values = yaml.safe_load(config.read_text())
    values["data"]["train"] = [{"path": urls[0]}, {"path": f"https://h/get?file=1&sig=expired{SECRET}"}]
    config.write_text(f"# Was https://h/old.tar?sig={SECRET}\n{yaml.safe_dump(values)}")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/sbatch").write_text(f'#!/bin/sh\nprintf %s "$VLOOM_URLS" >{tmp_path}/kept\necho 7\n')
    (tmp_path / "bin/sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    overrides = [f"data.train.1.path={urls[1]}", f"data.train.1.image_root={urls[2]}", "slurm.options.export=NONE"]
    assert vloom("submit", config, *overrides, "--dry-run") == vloom("submit", config, *overrides) == 0
    assert leaks(tmp_path / "run", hub, capsys) == []

    (script,) = (path.read_text() for path in (tmp_path / "run/slurm").glob("*.sbatch"))
    assert "#SBATCH --export=VLOOM_URLS\n" in script
    copied, *overrides = shlex.split(re.search(r"^arguments=\((.*)\)$", script, re.MULTILINE)[1])
    monkeypatch.setenv("VLOOM_URLS", (tmp_path / "kept").read_text())
    assert [url.private for url in load_run(Path(copied), overrides).urls().values()] == urls


def test_a_private_push_is_refused_by_a_public_repository(hub, config, backbones, tmp_path, capsys):
    _, processor = backbones.compose()
    processor.push_to_hub("me/open", private=False)
    commits = len(hub.repos["me/open"].commits)
    assert vloom("train", config, "hub.repo=me/open") == 1
    assert "is public" in capsys.readouterr().err and not (tmp_path / "run/frozen").exists()
    assert vloom("push", backbones.language(), "me/open") == 1
    for options in ({}, {"private": None}, {"private": True}):
        with pytest.raises(UsageError, match="is public"):
            processor.push_to_hub("me/open", **options)
    assert len(hub.repos["me/open"].commits) == commits
    assert vloom("push", backbones.language(), "me/open", "--public") == 0


@pytest.mark.parametrize("part", [0, 1], ids=["model", "processor"])
def test_saving_with_a_push_is_private_too(hub, backbones, tmp_path, part):
    saved = backbones.compose()[part]
    saved.save_pretrained(tmp_path / "a", push_to_hub=True, repo_id="me/new")
    saved.save_pretrained(tmp_path / "b", push_to_hub=True, repo_id="me/open", private=False)
    assert (hub.repos["me/new"].private, hub.repos["me/open"].private) == (True, False)
    commits = len(hub.repos["me/open"].commits)
    with pytest.raises(UsageError, match="is public"):
        saved.save_pretrained(tmp_path / "c", push_to_hub=True, repo_id="me/open")
    assert len(hub.repos["me/open"].commits) == commits > 1
