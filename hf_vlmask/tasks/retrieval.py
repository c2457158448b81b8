"""Image and caption retrieval over a whole split, or within fixed pools of candidates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset

from ..collators import DataCollatorForRetrieval
from ..errors import InputError
from ..metrics import RetrievalRecall
from ..metrics.retrieval import RANKS
from ..preparation import PreparedData
from ..preparation.subsets import is_question, keep_rows, list_image_ids, shuffle_images
from ..settings import ALL_CANDIDATES
from ..text import count_tokens, get_arrow_column
from .base import Evaluation, Task
from .dual_encoder import embed_with_dual_encoder
from .ranking import Embeddings, Ranking
from .runner import InferenceRunner

POOL_SEED = 0
POOL_SIZE = 50  # The default for a model without embeddings, which must score every pair.
SHORTLIST_SIZE = 5
SHORTLIST_WEIGHT = 3.0  # Chosen on Flickr8k's validation split, where 2 to 4 score alike.
IMAGES_PER_BATCH = 32
PAIRS_PER_SENTENCE = 4  # A batch has this many times `batch_size` pairs, since pairs share their encodings.


@dataclass(frozen=True)
class Retrieval(Task):
    """Each caption ranks images, and each image ranks captions.

    For pools, a split's images are ordered by a hash of their IDs and divided. The first images pad the last pool,
    whose images rank no captions.

    Args:
        num_negatives: The number of negative images for each caption in training.
        num_candidates: "all", or the number of images in a pool. By default "all" if there are embeddings, else 50.
        shortlist_size: With "all", the number of each query's nearest embeddings that the cross-encoder reranks.
        shortlist_model: With "all", a CLIP or SigLIP whose logits are added to those of the model's own embeddings.
        shortlist_weight: The factor of that model's logits.
    """

    num_negatives: int = 3
    num_candidates: int | str | None = None
    shortlist_size: int | None = None
    shortlist_model: str | None = None
    shortlist_weight: float | None = None

    collator = DataCollatorForRetrieval
    metric_names = tuple(f"{modality}_recall@{rank}" for modality in ("image", "text") for rank in RANKS)

    def __post_init__(self) -> None:
        count = self.num_candidates
        if count not in (None, ALL_CANDIDATES) and not (isinstance(count, int) and count >= 2):
            raise InputError(f"`num_candidates` must be 2 or more, or all, not {count}.")
        if self.shortlist_size is not None and self.shortlist_size < 0:
            raise InputError(f"`shortlist_size` must be 0 or more, not {self.shortlist_size}.")
        if self.shortlist_weight is not None and not (self.shortlist_model and 0 < self.shortlist_weight < math.inf):
            raise InputError(f"`shortlist_weight={self.shortlist_weight}` must be positive, with a `shortlist_model`.")
        if isinstance(count, int) and (self.shortlist_model or self.shortlist_size is not None):
            raise InputError("`shortlist_model` and `shortlist_size` do not apply to pools. Set `num_candidates=all`.")

    def select_examples(self, data: PreparedData, split: str) -> Dataset:
        rows = super().select_examples(data, split)
        if (questions := is_question(rows)).all():
            raise InputError(f"The {split} split has only questions. Retrieval needs `vlmask prepare captions`.")
        return keep_rows(rows, ~questions)

    def get_collator_options(self, answers: list[str] | None, train: Dataset, seed: int) -> dict[str, Any]:
        return {"image_ids": list_image_ids(train), "num_negatives": self.num_negatives, "seed": seed}

    def evaluate(self, runner: InferenceRunner, rows: Dataset) -> Evaluation:
        shuffled = shuffle_images(rows, POOL_SEED)
        image_indices = pc.index_in(get_arrow_column(rows, "image_id"), pa.array(shuffled)).to_numpy()
        has_embeddings = self.shortlist_model or getattr(runner.model.config, "has_contrastive_head", False)
        if has_embeddings and not isinstance(self.num_candidates, int):
            return self._rank_shortlists(runner, rows, shuffled, image_indices)
        if self.shortlist_size is not None:
            raise InputError("This model has no embeddings. Set `shortlist_model`, or omit `shortlist_size`.")
        return self._rank_pools(runner, rows, shuffled, image_indices)

    def _rank_shortlists(
        self, runner: InferenceRunner, rows: Dataset, image_ids: list[str], image_indices: np.ndarray
    ) -> Evaluation:
        size = SHORTLIST_SIZE if self.shortlist_size is None else self.shortlist_size
        store_indices, sources = runner.store.get_image_indices(image_ids), {}
        if name := self.shortlist_model:
            texts = get_arrow_column(rows, "text").to_pylist()
            captions, images = embed_with_dual_encoder(name, runner, texts, image_ids)
            weight = self.shortlist_weight or SHORTLIST_WEIGHT
            sources["shortlist_model"], label = Embeddings(weight * captions, images), f"{name} (weight {weight:g})"
        if getattr(runner.model.config, "has_contrastive_head", False):
            sources["contrastive_head"] = _embed_rows(runner, rows, store_indices, image_indices)
        joined = Embeddings(*(torch.cat(parts, 1) for parts in zip(*sources.values(), strict=True)))
        ranking = Ranking.from_embeddings(joined, size)
        if size:
            ranking = ranking.rerank(partial(_score_pairs, runner, rows, store_indices), size)
        components = {
            source: Ranking.from_embeddings(embeddings).compute_recalls(image_indices)
            for source, embeddings in sources.items()
        }
        signature = (
            f"ranking all {len(image_ids):,} images and {len(rows):,} captions by the embeddings of "
            f"{' and '.join(label if source == 'shortlist_model' else 'the model' for source in sources)}, "
            f"and reranking the first {size}"
        )
        predictions = [image_ids[index] for index in ranking.get_best_images()]
        return Evaluation(predictions, ranking.compute_recalls(image_indices), signature, components)

    def _rank_pools(
        self, runner: InferenceRunner, rows: Dataset, shuffled: list[str], image_indices: np.ndarray
    ) -> Evaluation:
        count = self.num_candidates or POOL_SIZE
        size = min(count, len(shuffled)) if isinstance(count, int) else len(shuffled)
        pools = np.resize(np.arange(len(shuffled)), (math.ceil(len(shuffled) / size), size))
        pool_indices, positions = np.divmod(image_indices, size)
        captions = np.split(pool_indices.argsort(kind="stable"), np.bincount(pool_indices).cumsum()[:-1])
        scores = _score_pools(runner, rows, captions, runner.store.get_image_indices(shuffled)[pools])

        full_pools, recall = captions[: len(shuffled) // size], RetrievalRecall()
        text_scores = [column for pool in full_pools for column in scores[pool].T]
        text_targets = [np.flatnonzero(positions[pool] == image) for pool in full_pools for image in range(size)]
        recalls = {"image": recall.score(list(scores), positions[:, None].tolist())}
        recalls["text"] = recall.score(text_scores, text_targets)
        metrics = {f"{modality}_{name}": value for modality in recalls for name, value in recalls[modality].items()}
        signature = (
            f"ranking {size:,} images for each of {len(rows):,} captions, and "
            f"{fmean(map(len, full_pools)):,.0f} captions on average for each of {len(full_pools) * size:,} images"
        )
        return Evaluation([shuffled[best] for best in pools[pool_indices, scores.argmax(1)]], metrics, signature)


def _embed_rows(
    runner: InferenceRunner, rows: Dataset, store_indices: np.ndarray, image_indices: np.ndarray
) -> Embeddings:
    captions, images = np.arange(len(rows)), image_indices[:, None]
    pairs = _score_pairs(runner, rows, store_indices, captions, images, runner.family.compute_embeddings)
    first_rows = np.unique(image_indices, return_index=True)[1]
    return Embeddings(
        *(torch.from_numpy(part).to(runner.model.device) for part in (pairs[:, 0], pairs[first_rows, 1]))
    )


def _score_pairs(
    runner: InferenceRunner,
    rows: Dataset,
    store_indices: np.ndarray,
    captions: np.ndarray,
    images: np.ndarray,
    compute: Callable[..., torch.Tensor] | None = None,
) -> np.ndarray:
    """Return the logits, or the output of `compute`, of `[n]` captions with `[n, k]` images, batched by length."""
    order = count_tokens(rows)[captions].argsort(kind="stable")
    step = max(1, runner.batch_size // images.shape[1])
    parts = np.split(order, range(step, len(order), step))
    batches = [(captions[part], store_indices[images[part]]) for part in parts]
    return np.concatenate(runner(rows, batches, compute=compute))[order.argsort()]


def _score_pools(runner: InferenceRunner, rows: Dataset, captions: list[np.ndarray], pools: np.ndarray) -> np.ndarray:
    """Return `[rows, candidates]` logits. A batch is a tile of captions by images, and encodes each of them once."""
    columns = np.array_split(np.arange(pools.shape[1]), math.ceil(pools.shape[1] / IMAGES_PER_BATCH))
    step = max(1, PAIRS_PER_SENTENCE * runner.batch_size // len(columns[0]))
    tiles = [
        (examples, tile_columns, pool[tile_columns])
        for pool, indices in zip(pools, captions, strict=True)
        for examples in np.split(indices, range(step, len(indices), step))
        for tile_columns in columns
    ]
    batches = [(examples, np.broadcast_to(images, (len(examples), len(images)))) for examples, _, images in tiles]
    scores = np.empty((len(rows), pools.shape[1]), np.float32)
    for (examples, tile_columns, _), logits in zip(tiles, runner(rows, batches), strict=True):
        scores[np.ix_(examples, tile_columns)] = logits
    return scores
