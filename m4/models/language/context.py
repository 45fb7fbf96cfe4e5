"""How many tokens a language model takes at once."""

from transformers import PreTrainedConfig


def context_length(config: PreTrainedConfig) -> int | None:
    """Of a language model, or of the one in a vision-language model. None if it has no limit, as a recurrent one."""
    text = config.get_text_config()
    # MPT and Whisper's decoder have names of their own for it.
    names = "max_position_embeddings", "max_seq_len", "max_target_positions"
    return next((limit for name in names if (limit := getattr(text, name, None) or 0) > 0), None)
