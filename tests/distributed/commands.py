"""Run under a launcher: several `vloom train` commands, to pay for one start-up only."""

import json
import sys
from datetime import timedelta
from pathlib import Path

from m4.distributed import launch
from m4.training.config.file import load_run
from m4.training.run import train

if __name__ == "__main__":
    config, commands = sys.argv[-2:]
    with launch.joined(timedelta(seconds=90), even_alone=True):
        for overrides in json.loads(commands):
            train(load_run(Path(config), overrides))
