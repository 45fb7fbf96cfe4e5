from m4.cli.options import Config, Overrides


def train(config: Config, overrides: Overrides = None) -> None:
    """Train a model. The same command resumes."""
    from m4.training.config.file import load_run

    settings = load_run(config, overrides or [])

    from m4.training import run

    run.train(settings)
