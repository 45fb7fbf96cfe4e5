"""Pushing a run's checkpoints and its model while it trains."""

import logging
import os
import queue
import shutil
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from m4.checkpoints.checkpoint import step_of
from m4.config.settings import HubSettings
from m4.errors import Outage, first_line
from m4.hub.models import push_model
from m4.hub.upload import Destination
from m4.training.callback import Callback
from m4.training.folder.sharing import push_checkpoint
from m4.training.folder.status import FINISHED
from m4.training.trainer import Trainer
from m4.waiting import with_retries

logger = logging.getLogger(__name__)

SECONDS_BEFORE_RETRY = (2, 15, 60)
SECONDS_FOR_LAST_PUSH = 20
MOST_WAITING = 2


class BackgroundPusher(Callback):
    """For the first rank. Whatever the hub does, training only gets warnings."""

    def __init__(self, settings: HubSettings, run_folder: Path) -> None:
        self._settings, self._folder = settings, run_folder
        self._destination = Destination(str(settings.repo), settings.private)
        self._jobs: queue.Queue[tuple[str, Callable[[], object], Path | None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        shutil.rmtree(run_folder / ".pushing", ignore_errors=True)

    def on_save(self, run: Trainer, checkpoint: Path) -> None:
        step = step_of(checkpoint)
        last = run.is_last_step and step == run.step
        if not last and step % (self._settings.every or 1):
            return
        if not last and self._jobs.qsize() >= MOST_WAITING:
            logger.warning("Not pushing step %d: earlier pushes are still under way.", step)
            return
        # Hard links keep the files while older checkpoints are deleted.
        kept = self._folder / ".pushing" / checkpoint.name
        try:
            shutil.copytree(checkpoint, kept, copy_function=os.link)
        except OSError:
            self._add(f"step {step}", partial(self._push, checkpoint), None)
        else:
            self._add(f"step {step}", partial(self._push, kept), kept)

    def on_end(self, run: Trainer, status: str) -> None:
        self.push_last(status)

    def push_last(self, status: str) -> None:
        if status == FINISHED:
            self._add("the model", partial(push_model, self._folder / "final", self._destination, tag="final"), None)
        if self._thread.is_alive():
            self._jobs.put(None)
            self._thread.join(None if status == FINISHED else SECONDS_FOR_LAST_PUSH)
        if self._thread.is_alive():
            logger.warning("Leaving a push unfinished. `vloom push` can send the checkpoint later.")

    def _push(self, checkpoint: Path) -> None:
        repo = push_checkpoint(checkpoint, self._folder, self._destination)
        if self._settings.keep:
            replace(self._destination, repo=repo).keep_newest(self._settings.keep)

    def _add(self, what: str, job: Callable[[], object], scratch: Path | None) -> None:
        self._jobs.put((what, job, scratch))
        if not self._thread.is_alive():
            self._thread.start()

    def _work(self) -> None:
        while entry := self._jobs.get():
            what, job, scratch = entry
            try:
                # Where the hub said how long, the client has waited all that it can.
                with_retries(job, Outage, SECONDS_BEFORE_RETRY, most_seconds=0)
            except Exception as error:
                logger.warning("Could not push %s: %s", what, first_line(error))
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)
