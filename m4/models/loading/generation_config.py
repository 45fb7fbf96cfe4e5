"""A model's generation config, kept as its files have it."""

from typing import Any

from transformers import GenerationConfig

from m4.models.loading.sources import Source

FILE = "generation_config.json"


class PublishedGenerationConfig(GenerationConfig):
    """It saves whatever it loads. transformers' own will not save Vicuna's `temperature` without `do_sample`."""

    def validate(self, strict: bool = False, *args: Any, **kwargs: Any) -> None:
        super().validate(False, *args, **kwargs)


def read_generation_config(source: Source) -> GenerationConfig | None:
    with source.reading(FILE):
        saved = source.json(FILE)
        return PublishedGenerationConfig.from_dict(saved | {"_from_model_config": False}) if saved else None
