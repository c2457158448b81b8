"""The search options and length limits of a translator."""

import math

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor

DEFAULT_BEAMS = 8


def configure_search(
    config: GenerationConfig, num_beams: int, length_penalty: float, early_stopping: bool | str
) -> None:
    if num_beams < 1 or not math.isfinite(length_penalty):
        raise ValueError(f"num_beams must be 1 or more and length_penalty finite, not {num_beams}, {length_penalty}.")
    config.num_beams = num_beams
    config.length_penalty, config.early_stopping = (length_penalty, early_stopping) if num_beams > 1 else (None, None)


class LengthLimits(LogitsProcessor):
    """Forces the end token at a per-sentence length, so that a translation does not depend on its batch."""

    def __init__(self, limits: Tensor, eos_token_id: int) -> None:
        self.limits, self.eos_token_id = limits, eos_token_id
        self.min_limit, self.max_limit = torch.stack(limits.aminmax()).tolist()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.force_end(scores, input_ids.shape[1] + 1, slice(None))

    def force_end(self, scores: Tensor, length: int, sentences: Tensor | slice) -> Tensor:
        """`scores` are for the beams of `sentences`, and their next token brings them to `length`."""
        if length < self.min_limit:
            return scores
        must_end = length >= self.limits.to(scores.device)[sentences]
        if scores.is_cpu and not must_end.any():
            return scores
        is_not_eos = torch.arange(scores.shape[1], device=scores.device) != self.eos_token_id
        return scores.masked_fill(
            must_end.repeat_interleave(len(scores) // len(must_end))[:, None] & is_not_eos, -math.inf
        )
