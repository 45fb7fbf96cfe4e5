"""Work that goes on beside the step loop."""

from collections.abc import Callable
from threading import Thread

from m4.parallel import ranks


class Background:
    """Runs jobs one after another. They may use `ranks`, if every rank adds them in the same order."""

    def __init__(self) -> None:
        self._latest: Thread | None = None
        self._failure: BaseException | None = None

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and self._latest.is_alive()

    def add(self, job: Callable[[], object]) -> None:
        # A daemon, since a job that waits for a dead rank must not keep this process alive.
        self._latest = Thread(target=ranks.for_background().run, args=(self._run, self._latest, job), daemon=True)
        self._latest.start()

    def join(self) -> None:
        if self._latest:
            self._latest.join()

    def finish(self) -> None:
        """Wait for all jobs, and raise the first of their failures."""
        self.join()
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _run(self, previous: Thread | None, job: Callable[[], object]) -> None:
        if previous:
            previous.join()
        try:
            job()
        except BaseException as error:
            self._failure = self._failure or error
