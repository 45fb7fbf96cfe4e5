from m4.cli.options import Config, Overrides, Trust


def train(config: Config, overrides: Overrides = None, trust_remote_code: Trust = False) -> None:
    """Train a model. The same command resumes."""
    from m4.config.file import load_run

    settings = load_run(config, overrides or [], trust_remote_code)

    from m4.training import run

    run.train(settings)
