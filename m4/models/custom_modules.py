"""The import path of the original m4."""

from m4.models.base import VLOOMPreTrainedModelBase
from m4.models.language.decoupled import DecoupledEmbedding, DecoupledLinear

__all__ = ["DecoupledEmbedding", "DecoupledLinear", "VLOOMPreTrainedModelBase"]
