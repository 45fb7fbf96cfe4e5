"""The callbacks that a user names in a config or hands to `m4.train`."""

from collections.abc import Sequence

from m4.code import blamed
from m4.config.train import TrainSettings
from m4.errors import UsageError
from m4.training.callback import Callback


def users_callbacks(settings: TrainSettings, given: Sequence[Callback]) -> list[Callback]:
    callbacks = []
    for index, entry in enumerate(settings.callbacks):
        kind = entry.kind.load(key := f"train.callbacks.{index}", Callback)
        with blamed(key, f"{entry.kind.own_name}(**params) failed"):
            callbacks.append(kind(**entry.params))
    for callback in given:
        if not isinstance(callback, Callback):
            raise UsageError(f"callbacks must be instances of subclasses of m4.Callback, not {callback!r:.80}.")
    return [*callbacks, *given]
