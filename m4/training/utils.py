"""The import path of the original m4."""

from m4.models.loading.shards import (
    deepspeed_zero_init_disabled_context_manager,
    is_deepspeed_zero_init_enabled,
    load_state_dict_into_model,
)

__all__ = [
    "deepspeed_zero_init_disabled_context_manager",
    "is_deepspeed_zero_init_enabled",
    "load_state_dict_into_model",
]
