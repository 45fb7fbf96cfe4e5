"""Ending a run whose data or gradients have gone bad."""

import logging
from typing import Any

from m4.data.lane import describe_skips
from m4.errors import UsageError
from m4.training.callbacks import Callback
from m4.training.trainer import Trainer

logger = logging.getLogger(__name__)

# The share of bad records is not judged on fewer than this many.
FEWEST_RECORDS_JUDGED = 20


class Health(Callback):
    def on_step(self, run: Trainer, metrics: dict[str, Any]) -> None:
        progress, allowed = run.progress, run.settings.data.max_skipped_share
        seen = progress.documents + progress.skipped_records
        if run.tally.skipped and progress.skipped_records > allowed * max(seen, FEWEST_RECORDS_JUDGED):
            raise UsageError(
                f"{progress.skipped_records} of {seen} records were bad, more than data.max_skipped_share={allowed}:"
                f"{describe_skips(run.tally.skips)}"
            )
        bad = progress.nonfinite_in_a_row
        if bad > run.settings.train.max_nonfinite_steps:
            raise UsageError(
                f"The loss or its gradient was not finite in the {bad} steps up to {run.step}; the weights are as "
                "before them. Lower train.lr, or go back with train.resume_from_step and train.skip_batches."
            )
        if bad:
            logger.warning("Step %d had a non-finite loss or gradient, and changed nothing.", run.step)
