"""The inputs beside the text, such as pixels and regions, which the text collator passes on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..errors import InputError
from ..masking import COLLOCATIONS, IMAGE_NEED, MASK_KEY, PROGRESS, TOKEN_SCORES
from ..masking.sentences import UNTAGGED
from ..models.common.losses import IGNORE_INDEX
from .base import Rows

TOKEN_INPUTS = ("token_type_ids", "position_ids")
EXCLUDED_COLUMNS = {
    *"input_ids attention_mask special_tokens_mask offset_mapping labels label length".split(),
    *"word_ids word_starts word_ends word_tags word_pos word_order word_scores text_checksum has_scene_graph".split(),
    *"image_id question_id answers answer_scores human_answers source_length english_span".split(),
    COLLOCATIONS,
    IMAGE_NEED,
    TOKEN_SCORES,
    MASK_KEY,
    PROGRESS,
    UNTAGGED,
    *TOKEN_INPUTS,
}
# For an input whose size may vary: the mask that marks its padding, and the dimensions that this mask has.
PADDING_MASKS = {
    "pixel_values": ("pixel_mask", slice(-2, None)),
    "visual_embeds": ("visual_attention_mask", slice(1)),
    "visual_feats": ("visual_attention_mask", slice(1)),
}
VARIABLE_SIZE_PREFIXES = ("pixel_", "visual_")


def collate_other_inputs(rows: Rows, score_column: str | None) -> dict[str, Tensor]:
    """Stack each column of numbers that is not the text's. Pixels and regions are padded with zeros, and masked."""
    columns = rows[0] if len(set(map(len, rows))) == 1 else dict.fromkeys(name for row in rows for name in row)
    names = [
        name for name in columns if name not in EXCLUDED_COLUMNS and name != score_column and _is_numeric(rows, name)
    ]
    batch, masks = {}, {}
    for name in names:
        values = [_to_tensor(row.get(name), name) for row in rows]
        is_ragged = len({value.shape for value in values}) > 1
        if is_ragged and not (name.startswith(VARIABLE_SIZE_PREFIXES) and len({value.dim() for value in values}) == 1):
            raise InputError(f"The rows' {name!r} differ in size. Pad that column, or remove it if no model reads it.")
        batch[name] = _pad_tensors(values) if is_ragged else torch.stack(values)
        if (is_ragged and name in PADDING_MASKS) or name == "visual_embeds":  # VisualBERT requires its mask.
            mask, dimensions = PADDING_MASKS[name]
            masks[mask] = _pad_tensors([torch.ones(value.shape[dimensions], dtype=torch.long) for value in values])
    return masks | batch


def pad_labels_for_regions(batch: Mapping[str, Tensor]) -> Tensor:
    """VisualBERT scores its regions' positions too, after the text's."""
    region_count = batch["visual_embeds"].shape[1] if "visual_embeds" in batch else 0
    return functional.pad(batch["labels"], (0, region_count), value=IGNORE_INDEX) if region_count else batch["labels"]


def _is_numeric(rows: Rows, name: str) -> bool:
    value = next((row[name] for row in rows if row.get(name) is not None), None)
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Tensor | int | float)


def _to_tensor(value: Any, name: str) -> Tensor:
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise InputError(
            f"A row's {name!r} is missing, or no array of numbers. Fix it, or remove that column."
        ) from None
    return tensor.float() if tensor.is_floating_point() else tensor


def _pad_tensors(values: list[Tensor]) -> Tensor:
    padded = values[0].new_zeros(len(values), *np.max([value.shape for value in values], axis=0))
    for target, value in zip(padded, values, strict=True):
        target[tuple(map(slice, value.shape))] = value
    return padded
