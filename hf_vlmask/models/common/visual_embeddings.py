"""Turns visual features into input embeddings of a pretrained text model."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization

REGION_INPUTS = ("visual_feats", "visual_pos", "visual_attention_mask")
PROJECTION_SCALE = 0.04  # The initial deviation of a projected feature, which is about that of BERT's embeddings.
MIN_FEATURE_SCALE = 1e-3  # As a fraction of the mean scale. It limits the gain of a nearly constant feature.


class VisualEmbeddings(nn.Module):
    """Standardizes visual features, and projects them to the size of the word embeddings.

    Args:
        token_count: The fixed number of an image's tokens, or None for regions, which have boxes and no order.
    """

    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, feature_size: int, embedding_size: int, token_count: int | None = None) -> None:
        super().__init__()
        self.register_buffer("feature_mean", torch.zeros(token_count or 1, feature_size))
        self.register_buffer("feature_scale", torch.ones(token_count or 1, feature_size))
        self.projection = nn.Parameter(torch.empty(embedding_size, feature_size))
        self.token_bias = nn.Parameter(torch.empty(token_count or 1, embedding_size))
        self.box_projection = None if token_count else nn.Parameter(torch.empty(embedding_size, 4))

    def initialize_weights(self) -> None:
        initialization.normal_(self.projection, std=PROJECTION_SCALE * self.projection.shape[1] ** -0.5)
        initialization.ones_(self.feature_scale)
        for weight in (self.feature_mean, self.token_bias, self.box_projection):
            if weight is not None:
                initialization.zeros_(weight)

    @torch.no_grad()
    def set_statistics(self, features: Tensor) -> None:
        """From `[images, tokens, size]` features or, for regions, `[regions, 1, size]`."""
        scale, mean = torch.std_mean(features.float(), 0, correction=0)
        self.feature_mean.copy_(mean)
        self.feature_scale.copy_(scale.clamp(min=MIN_FEATURE_SCALE * scale.mean()) if scale.any() else scale + 1)

    def standardize(self, features: Tensor) -> Tensor:
        return ((features - self.feature_mean) / self.feature_scale).to(self.projection.dtype)

    def forward(self, features: Tensor, boxes: Tensor | None) -> Tensor:
        tokens = functional.linear(self.standardize(features), self.projection) + self.token_bias
        if self.box_projection is None or boxes is None:
            return tokens
        return tokens + functional.linear(boxes.to(self.box_projection.dtype), self.box_projection)
