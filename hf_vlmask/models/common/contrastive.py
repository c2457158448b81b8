"""Embeds texts and images separately, so that one matrix product ranks all their pairs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization

INITIAL_LOGIT_SCALE = 20.0


class ContrastiveHead(nn.Module):
    """Projects texts into the space of the image vectors. The dot product of two embeddings is their logit."""

    def __init__(self, text_size: int, image_size: int) -> None:
        super().__init__()
        self.text_projection = nn.Parameter(torch.empty(image_size, text_size))
        self.image_projection = nn.Parameter(torch.empty(image_size, image_size))
        self.logit_scale = nn.Parameter(torch.empty(()))

    def initialize_weights(self) -> None:
        initialization.normal_(self.text_projection, std=0.02)
        initialization.zeros_(self.image_projection)  # It is a residual, so the images start as fixed targets.
        initialization.constant_(self.logit_scale, math.log(INITIAL_LOGIT_SCALE))

    def embed_texts(self, states: Tensor, mask: Tensor | None) -> Tensor:
        """From `[texts, length, text_size]` to `[texts, image_size]`."""
        vectors = functional.linear(_compute_masked_mean(states, mask), self.text_projection)
        return functional.normalize(vectors.float(), dim=1) * self.logit_scale.float().exp()

    def embed_images(self, states: Tensor, mask: Tensor | None) -> Tensor:
        """From `[images, tokens, image_size]` to unit vectors."""
        vectors = _compute_masked_mean(states, mask).to(self.image_projection.dtype)
        return functional.normalize((vectors + functional.linear(vectors, self.image_projection)).float(), dim=1)


def _compute_masked_mean(states: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return states.mean(1)
    return (states * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def compute_contrastive_loss_sum(texts: Tensor, images: Tensor, image_index: Tensor) -> Tensor:
    """Return the cross-entropy of each text over the images and of each image over the texts, averaged by direction.

    Args:
        texts: `[texts, size]` embeddings.
        images: The embedding of each text's image.
        image_index: `[texts]`. Texts with the same value share an image, so they are not each other's negatives.
    """
    labels = torch.arange(len(texts), device=texts.device)
    is_false_negative = (image_index[:, None] == image_index) & (labels[:, None] != labels)
    logits = (texts @ images.T).float().masked_fill(is_false_negative, -math.inf)
    return functional.cross_entropy(torch.cat([logits, logits.T]), labels.repeat(2), reduction="sum") / 2


def compute_reranking_loss(
    score_pairs: Callable[[Tensor, Tensor], Tensor],
    similarities: Tensor,
    positives: Tensor,
    query_count: int,
    negative_count: int,
) -> Tensor:
    """Return a cross-encoder's mean cross-entropy against the hardest negative images, and the hardest negative texts.

    Without the negative texts, the logits of two texts would not be comparable, and an image could not rank them.

    Args:
        score_pairs: From `[pairs]` text indices and image indices to their logits.
        similarities: `[texts, images]` logits of the embeddings, which select the negatives.
        positives: `[texts]`: each text's image.
        query_count: The loss covers this many texts, from the first.
        negative_count: The negatives of each modality, per query. There may be fewer texts.
    """
    similarities = similarities.detach().scatter(1, positives[:, None], -math.inf)
    queries, query_images = torch.arange(query_count, device=positives.device)[:, None], positives[:query_count, None]
    images = torch.cat([query_images, similarities[:query_count].topk(negative_count).indices], 1)
    texts = similarities.T[query_images[:, 0]].topk(min(negative_count, len(positives)))
    text_index = torch.cat([queries.expand_as(images), texts.indices], 1)
    image_index = torch.cat([images, query_images.expand_as(texts.indices)], 1)
    logits = score_pairs(text_index.flatten(), image_index.flatten()).float().view_as(text_index)
    image_logits, text_logits = logits.split([images.shape[1], texts.indices.shape[1]], 1)
    text_logits = torch.cat([logits[:, :1], text_logits.masked_fill(texts.values.isinf(), -math.inf)], 1)
    return -(image_logits.log_softmax(1)[:, 0] + text_logits.log_softmax(1)[:, 0]).mean() / 2
