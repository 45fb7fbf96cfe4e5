"""How images reach the language model."""

from m4.models.fusion.base import Fusion
from m4.models.fusion.cross_attention import CrossAttentionFusion
from m4.models.fusion.inline import InlineFusion

FUSIONS: dict[str, type[Fusion]] = {"cross_attention": CrossAttentionFusion, "inline": InlineFusion}
