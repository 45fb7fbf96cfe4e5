"""Train, generate and evaluate on the pretend GPU, and write down what each step waited for."""

import json
import sys
from pathlib import Path

from m4.cli.app import main
from m4.config.file import load_run
from m4.training.callback import Callback
from m4.training.run import train
from tests import pretend_gpu

WATCHED = {
    "waits": pretend_gpu.waits,
    "kernel_calls": pretend_gpu.kernel_calls,
    "masked_calls": pretend_gpu.masked_calls,
}


class Watch(Callback):
    def __init__(self):
        self.steps = []

    def before_step(self, run):
        for found in WATCHED.values():
            found.clear()

    def on_step(self, run, metrics):
        self.steps.append({"loss": metrics["loss"]} | {name: list(found) for name, found in WATCHED.items()})


if __name__ == "__main__":
    config, runs, commands = Path(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
    pretend_gpu.install()
    for name, overrides in runs.items():
        watch = Watch()
        train(load_run(config, [f"train.output_dir={config.parent / name}", "data.workers=0", *overrides]), [watch])
        (config.parent / name / "watched.json").write_text(json.dumps(watch.steps))
    for command in commands:
        try:
            main(command)
        except SystemExit as ending:
            if ending.code:
                raise
