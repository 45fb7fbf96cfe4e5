"""Several `vloom train` commands on each rank, to pay for one start-up only."""

from datetime import timedelta

from m4.config.file import load_run
from m4.parallel import launch
from m4.training.run import train


def train_each(config, commands):
    with launch.joined(timedelta(seconds=90), even_alone=True):
        for overrides in commands:
            train(load_run(config, overrides))
