"""`processor_params`: transformers ignores a keyword that it does not know, and here each must have its effect."""

import inspect
from typing import Any

from m4.errors import UsageError, suggestion

_LOADING = {"backend", "use_fast", "model_max_length", "padding_side", "truncation_side"}
# A clip's frames are chosen before the processor sees them.
_SAMPLING = {"fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"}


def check_params(processor: Any, params: dict[str, Any]) -> None:
    known = _LOADING | inspect.signature(type(processor).__init__).parameters.keys() - {"self", "kwargs"}
    known |= _keywords(processor.image_processor) | _keywords(getattr(processor, "video_processor", None))
    for name in params:
        if name in _SAMPLING:
            raise UsageError(f"processor_params cannot set {name}. Use model.video_fps and model.max_video_frames.")
        if name not in known:
            raise UsageError(
                f"processor_params: {type(processor).__name__} takes no {name!r}.{suggestion(name, known - _SAMPLING)}"
            )


def limit_frames(processor: Any, params: dict[str, Any]) -> None:
    """Qwen3-VL's video processor knows no `max_pixels` or `min_pixels`. Settings of its own say the same."""
    videos = getattr(processor, "video_processor", None)
    if "max_pixels" in (known := _keywords(videos)) or "cap_pixels_per_frame" not in known:
        return
    assert videos
    least = params.get("min_pixels") or videos.size["shortest_edge"]
    if most := params.get("max_pixels"):
        videos.cap_pixels_per_frame = True
        videos.max_video_tokens = max(1, most // (videos.patch_size * videos.merge_size) ** 2)
        # It never caps a frame below 1.05 times this.
        least = min(least, int(most / 1.05))
    videos.size = type(videos.size)(shortest_edge=least, longest_edge=videos.size["longest_edge"])


def _keywords(part: Any) -> set[str]:
    return set(part.valid_kwargs.__annotations__) if part else set()
