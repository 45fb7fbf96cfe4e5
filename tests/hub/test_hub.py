"""The real huggingface_hub client against a stand-in on loopback."""

import hashlib
import re

import pytest
import yaml
from torch.testing import assert_close

import m4
from m4 import VLOOMForCausalLM, VLOOMProcessor
from m4.config.file import load_run
from m4.errors import UsageError
from m4.training.preview import Preview
from tests.hub.stand_in import TOKEN
from tests.runs import column, contents, metrics, train, vloom, write_jsonl
from tests.tiny import make_image, prompt


def test_model_and_processor_round_trip_by_revision(hub, backbones):
    first, processor = backbones.compose()
    first.push_to_hub("me/model", max_shard_size="50KB")
    processor.push_to_hub("me/model")
    old = hub.repos["me/model"].refs["main"]
    second, other = backbones.compose(fusion="inline")
    second.push_to_hub("me/model"), other.push_to_hub("me/model")
    assert [name for name in hub.repos["me/model"].files() if "safetensors" in name] == ["model.safetensors"]
    for model, revision in ((first, old), (second, "main")):
        loaded = VLOOMForCausalLM.from_pretrained("me/model", revision=revision)
        for pulled in (VLOOMProcessor.from_pretrained("me/model", revision=revision), VLOOMProcessor.for_model(loaded)):
            batch = prompt(pulled, "<image>A photo")
            assert_close(loaded(**batch).logits, model(**batch).logits, rtol=0, atol=0)
    processor.push_to_hub("me/open", private=False)
    assert (hub.repos["me/model"].private, hub.repos["me/open"].private) == (True, False)


def test_the_card_names_backbones_data_and_results_and_its_snippet_runs(
    hub, backbones, config, tmp_path, monkeypatch, capsys
):
    assert vloom("push", backbones.language(), "me/lm", "--public") == 0
    lines = train(config, tmp_path / "run", "model.language_model_name=me/lm")
    assert vloom("push", tmp_path / "run/final", "model") == 0
    card = hub.repos["me/model"].files()["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == ["me/lm"]
    assert "docs.jsonl" in card and str(round(lines[-1]["loss"], 4)) in card and str(tmp_path.parent) not in card

    monkeypatch.chdir(tmp_path)
    make_image(0).save("image.jpg")
    capsys.readouterr()
    assert vloom("generate", tmp_path / "run/final", "--image", "image.jpg", "--max-new-tokens", 20) == 0
    expected = capsys.readouterr().out
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert capsys.readouterr().out == expected

    hub.repos["me/model"].files()["README.md"] = b"My own words."
    assert vloom("push", tmp_path / "run/final", "me/model") == 0
    assert hub.repos["me/model"].files()["README.md"] == b"My own words."


def test_a_run_pushed_while_training_is_pulled_and_resumed_with_the_same_losses(hub, config, tmp_path, capsys):
    hub.faults["POST .*/commit/"] = [503]
    expected = train(
        config, tmp_path / "run", "hub.repo=me/run", "train.keep_checkpoints=1", "slurm.setup=[my own line]"
    )
    repo = hub.repos["me/run"]
    assert repo.private and repo.refs.keys() == {"main", "step-4", "step-8", "step-10", "final"}
    assert {name.split("/")[1] for name in repo.files() if name.startswith("checkpoints/")} == {"step-10"}
    # Once for the commit that failed, once for its retry, and never for the later checkpoints.
    frozen = hashlib.sha256(next((tmp_path / "run/frozen").glob("*.safetensors")).read_bytes()).hexdigest()
    assert hub.uploads.count(frozen) == 2

    assert vloom("pull", "me/run", tmp_path / "elsewhere", "--revision", "step-4") == 0
    assert len(metrics(tmp_path / "elsewhere")) == 4
    assert vloom("train", tmp_path / "elsewhere/config.yaml") == 0
    assert column(metrics(tmp_path / "elsewhere")) == column(expected)
    assert b"my own line" not in repo.files()["config.yaml"]
    written = [*contents(tmp_path / "run").values(), *repo.files().values(), "".join(capsys.readouterr()).encode()]
    assert not any(TOKEN.encode() in content for content in written)

    assert vloom("pull", "me/run", tmp_path / "elsewhere") == 1
    assert "changed since" in capsys.readouterr().err


def test_a_hub_that_is_down_never_stops_a_run(hub, config, tmp_path, capsys):
    hub.faults["POST"] = [503] * 1000
    assert len(train(config, tmp_path / "run", "hub.repo=me/run")) == 10
    assert "Could not push step 4" in capsys.readouterr().err
    assert not list((tmp_path / "run/.pushing").iterdir())


@pytest.mark.parametrize("fault", [{"PUT": [None, *[500] * 100]}, {"POST .*/commit/": [503]}])
def test_a_failed_upload_leaves_no_tag_and_a_retry_finishes(hub, config, tmp_path, capsys, fault):
    train(config, tmp_path / "run")
    before, hub.faults = contents(tmp_path / "run"), dict(fault)
    assert vloom("push", tmp_path / "run", "me/run") == 1
    assert "try again" in capsys.readouterr().err
    assert hub.repos["me/run"].refs.keys() == {"main"} and not hub.repos["me/run"].files()
    assert contents(tmp_path / "run") == before
    hub.faults = {}
    assert vloom("push", tmp_path / "run", "me/run") == vloom("push", tmp_path / "run", "me/run") == 0
    assert "frozen/manifest.json" in hub.repos["me/run"].files("step-10")


@pytest.mark.parametrize("failing", ["GET /api/models", "resolve/.*safetensors"])
def test_a_failed_pull_over_an_older_copy_is_an_error(hub, backbones, tmp_path, capsys, failing):
    backbones.compose()[0].push_to_hub("me/model")
    assert vloom("pull", "me/model", tmp_path / "copy") == 0
    older = contents(tmp_path / "copy")
    backbones.compose(fusion="inline")[0].push_to_hub("me/model")
    hub.faults[failing] = [503] * 100
    assert vloom("pull", "me/model", tmp_path / "copy") == 1
    assert "try again" in capsys.readouterr().err and contents(tmp_path / "copy") == older
    hub.faults.clear()
    assert vloom("pull", "me/model", tmp_path / "copy") == 0
    assert VLOOMForCausalLM.from_pretrained(tmp_path / "copy").config.fusion == "inline"


def test_no_token_no_repository_and_no_revision_are_one_line_each(
    hub, backbones, config, tmp_path, monkeypatch, capsys
):
    def complaint(*words):
        capsys.readouterr()
        assert vloom(*words) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    assert vloom("push", backbones.language(), "me/lm") == 0
    assert "no repository me/none" in complaint("pull", "me/none", tmp_path / "out")
    assert "no revision 'v9'" in complaint("pull", "me/lm", tmp_path / "out", "--revision", "v9")
    with pytest.raises(UsageError, match="v9"):
        VLOOMForCausalLM.from_pretrained("me/lm", revision="v9")
    refusal = complaint("submit", config, "--dry-run", f"slurm.setup=[export HF_TOKEN={TOKEN}]")
    assert "holds a hub token" in refusal and TOKEN not in refusal
    monkeypatch.setenv("HF_TOKEN", "wrong")
    assert "refused your token" in complaint("push", backbones.language(), "me/lm")
    monkeypatch.delenv("HF_TOKEN")
    assert "no token" in complaint("push", backbones.language(), "me/lm")


def test_generate_takes_a_pushed_run(hub, config, tmp_path, capsys):
    train(config, tmp_path / "run", "train.steps=2")
    assert vloom("push", tmp_path / "run", "me/run") == 0
    capsys.readouterr()
    answers = []
    for source in ("me/run", tmp_path / "run/final"):
        assert vloom("generate", source, "--prompt", "A photo", "--max-new-tokens", 5) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != "\n"

    earlier = m4.load(tmp_path / "run")[0].state_dict()
    train(config, tmp_path / "run", "train.steps=3")
    assert vloom("push", tmp_path / "run", "me/run") == 0
    assert_close(m4.load("me/run", revision="step-2")[0].state_dict(), earlier, rtol=0, atol=0)


def test_own_code_travels_with_a_run_and_runs_only_when_it_is_trusted(hub, config, tmp_path, capsys):
    source = tmp_path / "mine.py"
    source.write_text(
        "import m4, torch\nclass Bridge(torch.nn.Linear): ...\nclass Watch(m4.Callback): ...\n"
        "def turn(image, chance): return image.rotate(chance.uniform(0, 90))\n"
    )
    own = f"model.connector={source}:Bridge", f"train.callbacks=[{source}:Watch]", f"data.augment={source}:turn"
    expected = train(config, tmp_path / "unbroken", *own)
    train(config, tmp_path / "run", *own, "train.max_minutes=1e-9")
    assert vloom("push", tmp_path / "run", "me/run") == vloom("push", tmp_path / "unbroken/final", "me/model") == 0
    source.unlink()

    assert vloom("pull", "me/run", tmp_path / "pulled") == 0
    pulled, asking = tmp_path / "pulled/config.yaml", ["--prompt", "A", "--max-new-tokens", 1]
    commands = [
        ["plan", pulled],
        ["data", "show", pulled, "--out", tmp_path / "rows.html"],
        ["submit", pulled, "--dry-run"],
        ["generate", "me/run", *asking],
        ["generate", "me/model", *asking],
        ["train", pulled, "train.max_minutes=null", "train.keep_checkpoints=1"],
    ]
    for command in commands:
        capsys.readouterr()
        assert vloom(*command) == 1 and "--trust-remote-code" in capsys.readouterr().err, command
        assert vloom(*command, "--trust-remote-code") == 0, command
    assert column(metrics(tmp_path / "pulled")) == column(expected)
    assert "--trust-remote-code" in next((tmp_path / "pulled/slurm").glob("*.sbatch")).read_text()
    assert vloom("pull", "me/run", tmp_path / "trusted", "--trust-remote-code") == 0
    assert vloom("plan", tmp_path / "trusted/config.yaml") == 0
    assert "trust_remote_code=True" in hub.repos["me/model"].files()["README.md"].decode()


@pytest.mark.parametrize("format", ["vloom", "idefics", "idefics3"])
def test_the_card_of_a_chat_model_asks_as_training_did(hub, backbones, config, tmp_path, monkeypatch, format):
    monkeypatch.chdir(tmp_path)
    make_image(0).save("image.jpg")
    chat = {"image": "image.jpg", "question": "Describe this image.", "answer": "Noise."}
    options = [f"data.train={write_jsonl(tmp_path / 'chat.jsonl', [chat])}", "data.seq_len=128", "train.steps=1"]
    options += {
        "vloom": [],
        "idefics": [f"model.vision_model_name={backbones.vision('clip')}", "model.cross_layer_interval=1"],
        "idefics3": [
            f"model.vision_model_name={backbones.vision('siglip')}",
            *("model.fusion=inline", "model.image_markup=idefics3", "model.pixel_shuffle_factor=2"),
        ],
    }[format]
    train(config, tmp_path / "run", *options)
    assert vloom("export", tmp_path / "run", "out", "--format", format) == vloom("push", "out", "me/model") == 0
    names = {}
    exec(re.search(r"```python\n(.*?)```", hub.repos["me/model"].files()["README.md"].decode(), re.DOTALL)[1], names)
    first, decode = Preview(load_run(config, options)).rows(1)[0].segments[0], names["processor"].decode
    trained = decode(first.ids[: first.learned.argmax()]).rstrip()
    # Idefics' processor strips the spaces around an image.
    assert decode(names["batch"]["input_ids"][0]) == (trained.replace(" <", "<") if format == "idefics" else trained)
