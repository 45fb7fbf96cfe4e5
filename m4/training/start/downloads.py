"""Fetching a run's pretrained models once, so that the hub sees one client and all ranks get the same commits."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from m4.checkpoints.finding import fetched_if_a_run
from m4.config.settings import RunModelSettings, RunSettings
from m4.hub.snapshot import Snapshots, resolved_once
from m4.models import vision
from m4.models.language.templates import read_chat_template
from m4.models.language.tokens import load_tokenizer, tokenizer_source
from m4.models.loading.sources import Source, located
from m4.models.loading.weights import WeightFiles
from m4.parallel import ranks


@contextmanager
def fetched_once(run: RunSettings) -> Iterator[None]:
    """The first rank resolves and downloads. Where nodes do not share its cache, one rank of each downloads too."""
    if ranks.world_size() == 1:
        with resolved_once():
            yield
        return
    fetched, hosts = ranks.on_main(lambda: _fetch(run.model, Snapshots())), ranks.gather(socket.gethostname())
    leads_a_node = hosts.index(socket.gethostname()) == ranks.rank()
    ranks.together(lambda: _fetch(run.model, fetched) if leads_a_node and not ranks.is_main() else None)
    with resolved_once(Snapshots(fetched.by_name, are_fetched=True)):
        yield


def _fetch(model: RunModelSettings, known: Snapshots) -> Snapshots:
    """At a known commit, a file that is in the cache costs no request."""
    with resolved_once(known):
        if model.pretrained and (saved := Source(str(fetched_if_a_run(model.pretrained)))).file("config.json"):
            _fetch_model(saved)
            saved.folder("*.py", "*preprocessor_config.json")
            load_tokenizer(saved)
        if model.language_model_name:
            _fetch_model(located(model.language_model_name, model.language_model_params, {})[0])
        if model.language_model_name or model.tokenizer_name:
            load_tokenizer(tokenizer_source(model, {}))
        if model.vision_model_name:
            vision.fetch_encoder(model.vision_model_name, model.vision_model_params, model.image_size)
        if model.chat_template:
            read_chat_template(model.chat_template, {})
    return known


def _fetch_model(source: Source) -> None:
    source.folder("config.json", "generation_config.json")
    WeightFiles.at(source)
