"""Beam search that equals that of transformers with `early_stopping="never"`, and drops finished sentences."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    MaxLengthCriteria,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
)
from transformers.generation import GenerationMode

from ..common.packing import count_used_columns
from ..common.search import LengthLimits
from .decoder_cache import DecoderCache

BLOCK_SIZE = 64
STEPS_BETWEEN_READS = 4  # On an accelerator, where a read waits for all queued work.
PROCESSOR_SETTINGS = {
    MaxLengthCriteria: "max_length",
    MinLengthLogitsProcessor: "min_length",
    MinNewTokensLengthLogitsProcessor: "min_new_tokens",
}


def is_supported_search(config: GenerationConfig, processors: Sequence[Any], eos_token_id: int) -> bool:
    """Return whether `beam_search` implements `config` and all these logits processors and stopping criteria."""

    def is_supported(processor: Any) -> bool:
        if name := PROCESSOR_SETTINGS.get(type(processor)):
            return getattr(processor, name) == getattr(config, name)
        if type(processor) is EosTokenCriteria:
            return processor.eos_token_id.tolist() == [eos_token_id]
        return type(processor) is LengthLimits

    return (
        config.get_generation_mode() == GenerationMode.BEAM_SEARCH
        and config.early_stopping == "never"
        and config.eos_token_id == eos_token_id
        and not config.return_dict_in_generate
        and all(map(is_supported, processors))
    )


def beam_search(
    compute_logits: Callable[[Tensor], Tensor],
    cache: DecoderCache,
    prompts: Tensor,
    config: GenerationConfig,
    limits: LengthLimits | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `[sentences * num_return_sequences, length]` ids, best first, and their scores.

    Args:
        compute_logits: From `[rows, new tokens]` to `[rows, vocabulary]`. It extends `cache`.
        prompts: `[sentences, length]`: the prefix of each translation.
    """
    (sentences, start), device = prompts.shape, prompts.device
    num_beams, return_count, eos_token_id = config.num_beams, config.num_return_sequences, config.eos_token_id
    best = prompts.new_full((sentences, return_count, config.max_length), config.pad_token_id)
    best_scores = torch.full((sentences, return_count), -math.inf, device=device)
    max_lengths = prompts.new_full((sentences,), config.max_length) if limits is None else limits.limits.to(device)
    unfinished, read_interval = torch.arange(sentences, device=device), get_read_interval(device)
    sequences, sums, tokens = prompts[:, None], best_scores.new_zeros(sentences, 1), prompts

    for length in range(start + 1, config.max_length + 1):
        scores = compute_logits(tokens).float()
        torch.log_softmax(scores, 1, out=scores)  # In place: these are the largest tensors by far.
        if length <= config.min_length:
            scores[:, eos_token_id] = -math.inf
        if limits is not None:
            scores = limits.force_end(scores, length, unfinished)
        # Twice the beams, so that enough continue even if every beam ends here.
        scores, token_ids = (tensor.view(len(unfinished), -1) for tensor in _find_top_k(scores, 2 * num_beams))
        per_beam = scores.shape[1] // sums.shape[1]
        sums, order = (scores + sums.repeat_interleave(per_beam, dim=1)).topk(min(2 * num_beams, scores.shape[1]))
        parents, token_ids, parent_count = order // per_beam, token_ids.gather(1, order), sequences.shape[1]
        sequences = torch.cat([_select_beams(sequences, parents), token_ids[:, :, None]], dim=2)
        is_finished = (token_ids == eos_token_id) | (length == config.max_length)

        finished_scores = (sums / (length - start) ** config.length_penalty).masked_fill(~is_finished, -math.inf)[
            :, :num_beams
        ]
        padded = functional.pad(sequences[:, :num_beams], (0, config.max_length - length), value=config.pad_token_id)
        best_scores[unfinished], order = torch.cat([best_scores[unfinished], finished_scores], dim=1).topk(
            return_count
        )
        best[unfinished] = _select_beams(torch.cat([best[unfinished], padded], dim=1), order)

        sums, order = sums.masked_fill(is_finished, -math.inf).topk(min(num_beams, sums.shape[1]))
        sequences = _select_beams(sequences, order)
        first_rows = torch.arange(len(unfinished), device=device)[:, None] * parent_count
        cache.reorder_cache((parents.gather(1, order) + first_rows).flatten())

        if (length - start) % read_interval == 0:  # Further steps cannot change the result of a finished sentence.
            # Sums only fall, so no beam can end above its sum divided by the length that maximizes its score.
            length_bound = max_lengths[unfinished] - start if config.length_penalty > 0 else length - start
            active = (sums[:, 0] / length_bound**config.length_penalty > best_scores[unfinished, -1]).nonzero()[:, 0]
            if not len(active):
                break
            if len(active) < len(unfinished):
                unfinished, sequences, sums = unfinished[active], sequences[active], sums[active]
                cache.select_sentences(active)
        tokens = sequences[:, :, -1].reshape(-1, 1)

    best = best.flatten(0, 1)
    return best[:, : count_used_columns(best != config.pad_token_id)], best_scores.flatten()


def get_read_interval(device: torch.device) -> int:
    return 1 if device.type == "cpu" else STEPS_BETWEEN_READS


def _select_beams(sequences: Tensor, beam_indices: Tensor) -> Tensor:
    return sequences.take_along_dim(beam_indices[:, :, None], dim=1)


def _find_top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of each row. The best lie in the `count` blocks with the highest maxima, which are faster to find."""
    rows, size = scores.shape
    if size < 2 * count * BLOCK_SIZE:
        return scores.topk(min(count, size))
    tail_start = size - size % BLOCK_SIZE
    blocks = scores[:, :tail_start].unflatten(1, (-1, BLOCK_SIZE)).amax(2).topk(count, sorted=False).indices
    block_columns = (blocks[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=scores.device)).flatten(1)
    columns = torch.cat([block_columns, torch.arange(tail_start, size, device=scores.device).expand(rows, -1)], dim=1)
    values, order = scores.gather(1, columns).topk(count)
    return values, columns.gather(1, order)
