"""Ranks a whole split: embeddings select each query's shortlist, and the cross-encoder reranks it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..metrics import RetrievalRecall
from ..metrics.retrieval import RANKS

QUERY_BATCH_SIZE = 256
PairScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]  # From `[n]` captions and `[n, k]` images to logits.


class Embeddings(NamedTuple):
    """The dot product of a caption's row and an image's row is their logit."""

    captions: Tensor
    images: Tensor


class Candidates(NamedTuple):
    """Each query's best candidates, as `[queries, count]`. The others are not stored, so memory stays linear."""

    scores: np.ndarray
    indices: np.ndarray


class Ranking(NamedTuple):
    """The images of each caption, and the captions of each image."""

    images: Candidates
    captions: Candidates

    @classmethod
    def from_embeddings(cls, embeddings: Embeddings, shortlist_size: int = 0) -> "Ranking":
        count = max(shortlist_size, *RANKS)
        return cls(
            _find_nearest_neighbors(*embeddings, count),
            _find_nearest_neighbors(embeddings.images, embeddings.captions, count),
        )

    def rerank(self, score_pairs: PairScorer, shortlist_size: int) -> "Ranking":
        """Add the cross-encoder's logits to each query's first `shortlist_size` scores. A pair is scored once."""
        images, captions = (candidates.indices[:, :shortlist_size] for candidates in self)
        image_logits = score_pairs(np.arange(len(images)), images)
        queries = np.broadcast_to(np.arange(len(captions))[:, None], captions.shape)
        matches = images[captions] == queries[:, :, None]
        caption_logits, is_new = image_logits[captions, matches.argmax(2)], ~matches.any(2)
        if is_new.any():
            caption_logits[is_new] = score_pairs(captions[is_new], queries[is_new][:, None])[:, 0]
        return Ranking(_add_logits(self.images, image_logits), _add_logits(self.captions, caption_logits))

    def compute_recalls(self, image_indices: np.ndarray) -> dict[str, float]:
        """`image_indices` has each caption's image."""
        queries = np.arange(len(self.captions.indices))[:, None]
        recalls = {
            "image": _compute_recall(self.images.scores, self.images.indices == image_indices[:, None]),
            "text": _compute_recall(self.captions.scores, image_indices[self.captions.indices] == queries),
        }
        return {f"{modality}_{name}": value for modality in recalls for name, value in recalls[modality].items()}

    def get_best_images(self) -> np.ndarray:
        return np.take_along_axis(self.images.indices, self.images.scores.argmax(1)[:, None], 1)[:, 0]


def _find_nearest_neighbors(queries: Tensor, keys: Tensor, count: int) -> Candidates:
    parts = [(batch @ keys.T).topk(min(count, len(keys))) for batch in queries.split(QUERY_BATCH_SIZE)]
    return Candidates(*(torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)))


def _add_logits(candidates: Candidates, logits: np.ndarray) -> Candidates:
    """Shift each row of `logits` to start at 0, so that the shortlist ranks above the other candidates."""
    scores = candidates.scores.astype(np.float64)
    scores[:, : logits.shape[1]] += logits - logits.min(1, keepdims=True)
    return Candidates(scores, candidates.indices)


def _compute_recall(scores: np.ndarray, is_positive: np.ndarray) -> dict[str, float]:
    """An appended last column stands for the positives that are not among the candidates."""
    scores = np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf)
    positives = [[*np.flatnonzero(row), len(row)] for row in is_positive]
    return RetrievalRecall().score(list(scores), positives)
