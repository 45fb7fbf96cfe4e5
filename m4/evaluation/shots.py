"""Choosing the examples of a few-shot prompt: at random, or by image similarity (RICES)."""

from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from m4.errors import UsageError
from m4.evaluation.samples import Sample, same_images
from m4.inference.predictor import Predictor


class Shots:
    def __init__(self, support: list[Sample], count: int, by_similarity: bool, predictor: Predictor, seed: int) -> None:
        self.support, self.count, self.predictor, self.seed = support, count, predictor, seed
        self.embeddings = self._embed(support) if by_similarity and count else None

    def choose(self, original: Sample, query: Sample, number: int) -> list[Sample]:
        """The most similar comes last. `query` is `original`, perhaps with other images; neither is ever chosen."""
        if not self.count:
            return []
        if self.embeddings is None:
            order = np.random.default_rng([self.seed, number]).permutation(len(self.support)).tolist()
        else:
            order = (self.embeddings @ self._embed([query])[0]).argsort(descending=True, stable=True).tolist()
        others = (
            example
            for example in map(self.support.__getitem__, order)
            if example.origin != original.origin
            and not same_images(example.document.images, original.document.images, self.predictor.encoder.settings)
        )
        chosen = list(islice(others, self.count))
        if len(chosen) < self.count:
            raise UsageError(f"--shots is {self.count}, but the support set has only {len(chosen)} other samples.")
        return chosen[::-1]

    def _embed(self, samples: list[Sample]) -> Tensor:
        if not all(sample.document.images for sample in samples):
            raise UsageError("Choosing shots by similarity needs an image in every sample.")
        # One at a time, so that no rounding depends on the batch size.
        return F.normalize(
            torch.stack([self.predictor.embed(sample.document.images[-1]) for sample in samples]), dim=-1
        )
