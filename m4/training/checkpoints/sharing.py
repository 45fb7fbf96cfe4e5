"""A run on the hub: its checkpoint, its frozen weights, its config and its metrics."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import yaml

from m4.hub import download
from m4.hub.models import model_card, push_model, wants_card
from m4.hub.upload import Destination, files_in
from m4.training.checkpoints.as_model import find_checkpoint, training_summary
from m4.training.checkpoints.checkpoint import Checkpoint, list_checkpoints
from m4.training.checkpoints.tensor_store import MANIFEST
from m4.training.logs import METRICS_FILE, read_lines


def push(source: Path, destination: Destination, tag: str | None = None) -> str:
    """A saved model, a checkpoint, or a run's latest checkpoint. Returns the repository's full name."""
    checkpoint = find_checkpoint(source)
    if checkpoint is None:
        return push_model(source, destination, tag=tag)
    checkpoint.frozen.verify()
    return push_checkpoint(checkpoint.store.folder, checkpoint.frozen.folder.parent, destination, tag)


def push_checkpoint(checkpoint: Path, run_folder: Path, destination: Destination, tag: str | None = None) -> str:
    """The repository's head holds one checkpoint; the tags keep the earlier ones."""
    step = int(checkpoint.name.removeprefix("step-"))
    destination = replace(destination, repo=destination.create())
    files, existing = files_in(checkpoint, f"checkpoints/{checkpoint.name}/"), destination.files()
    manifest = (run_folder / "frozen" / MANIFEST).read_bytes()
    has_frozen = existing.get(f"frozen/{MANIFEST}") == hashlib.sha1(b"blob %d\0" % len(manifest) + manifest).hexdigest()
    if not has_frozen:
        files |= files_in(run_folder / "frozen", "frozen/")
    # Shell lines and where to push are this user's own business, and must not act for whoever pulls.
    config = {
        k: v for k, v in yaml.safe_load((run_folder / "config.yaml").read_bytes()).items() if k not in ("slurm", "hub")
    }
    files["config.yaml"] = yaml.safe_dump(config, sort_keys=False).encode()
    lines = [line for line in read_lines(run_folder / METRICS_FILE) if line["step"] <= step]
    files[METRICS_FILE] = "".join(json.dumps(line) + "\n" for line in lines).encode()
    if "config.json" not in existing and wants_card(destination, existing):
        training = training_summary(run_folder, step)
        files["README.md"] = model_card(
            run_folder / "frozen", destination.repo, is_checkpoint=True, training=training
        ).encode()
    replaced = ("checkpoints/",) if has_frozen else ("checkpoints/", "frozen/")
    destination.commit(
        files, f"Step {step}", outdated=lambda name: name.startswith(replaced), tag=tag or checkpoint.name
    )
    return destination.repo


def pull(repo: str, out: Path, revision: str | None = None) -> str:
    """A run is verified, and its config is pointed at where it now lies. Returns the commit's id."""

    def finish(folder: Path) -> None:
        for path in list_checkpoints(folder).values():
            Checkpoint.open(path).frozen.verify()
            config = yaml.safe_load((folder / "config.yaml").read_bytes())
            config["train"]["output_dir"] = str(out.absolute())
            config = {section: values for section, values in config.items() if section not in ("slurm", "hub")}
            (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")

    return download.pull(repo, out, revision, finish)
