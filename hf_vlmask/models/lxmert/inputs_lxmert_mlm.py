"""From LXMERT's padded arguments to packed inputs: every index that a forward pass needs.

These functions read tensor values, so a collator runs them on the host. A model that gets padded arguments runs them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..common.buckets import Buckets
from ..common.losses import IGNORE_INDEX, Counts, Targets, count_labels, validate_labels
from ..common.packing import Packing, pad_rows, to_bool_mask, validate_length, validate_shape
from .configuration_lxmert_mlm import LxmertMlmConfig

VISUAL_LOSSES = ("obj", "attr", "feat")
ObjectLabels = Mapping[str, Sequence[Tensor]]


class Stream(NamedTuple):
    """The text's or the images' rows: each sentence or image once, then a copy for each sentence-image pair.

    Args:
        pair_rows: For each row of `pair_packing`, its row of `packing`. None if the two are the same.
    """

    packing: Packing
    pair_packing: Packing
    pair_rows: Tensor | None = None


class TextInputs(NamedTuple):
    """
    Args:
        tokens: `[sentences, length]` ids or `[sentences, length, hidden_size]` embeddings.
        first_rows: Each pair's first row, which the pooler reads.
    """

    stream: Stream
    tokens: Tensor
    position_ids: Tensor
    token_type_ids: Tensor
    first_rows: Tensor


class ImageInputs(NamedTuple):
    """
    Args:
        source_rows: For each region, the row of `features` that is its input, or -1 for zeros. None if no row changes.
    """

    stream: Stream
    features: Tensor
    boxes: Tensor
    source_rows: Tensor | None


class RegionTargets(NamedTuple):
    """The regions that one visual loss scores, then padding of weight 0.

    Args:
        rows: Of the images' `pair_packing`. None for all of them.
        labels: Classes or features. If None, the features are the `feature_rows` of `ImageInputs.features`.
    """

    name: str
    rows: Tensor | None
    weights: Tensor
    labels: Tensor | None
    feature_rows: Tensor | None


class LxmertInputs(NamedTuple):
    """What a forward pass reads. `image` is None in a text-only pass, and a loss that is off has no targets."""

    text: TextInputs
    image: ImageInputs | None
    word_targets: Targets | None = None
    region_targets: tuple[RegionTargets, ...] = ()
    matched_labels: Tensor | None = None
    answer_labels: Tensor | None = None
    task_labels: Tensor | None = None
    positive_images: Tensor | None = None  # For the contrastive loss: the index of the image that each label selects.

    @property
    def batch_size(self) -> int:
        return self.text.stream.packing.batch_size

    def count_targets(self) -> Counts:
        """Count what each loss is a mean over. A visual loss counts the valid regions."""
        task = self.task_labels
        task = task[:, 0] if task is not None and task.is_floating_point() else task
        counts = count_labels(mlm=self.word_targets, matched=self.matched_labels, qa=self.answer_labels, task=task)
        if self.image is not None and (offsets := self.image.stream.pair_packing.offsets) is not None:
            counts |= {targets.name: offsets[-1] for targets in self.region_targets}
        return counts


def pack_encoder_inputs(
    config: LxmertMlmConfig,
    buckets: Buckets,
    input_ids: Tensor | None = None,
    visual_feats: Tensor | None = None,
    visual_pos: Tensor | None = None,
    attention_mask: Tensor | None = None,
    visual_attention_mask: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    image_index: Tensor | None = None,
    text_only: bool | None = None,
    region_sources: Tensor | None = None,
) -> LxmertInputs:
    """Pack the arguments of `LxmertMlmModel.forward`."""
    tokens = inputs_embeds if input_ids is None else input_ids
    if tokens is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")
    copies = image_index.shape[1] if image_index is not None and image_index.dim() == 2 else 1
    text = pack_text(config, buckets, tokens, attention_mask, token_type_ids, copies)
    if config.text_only if text_only is None else text_only:
        return LxmertInputs(text, None)
    if visual_feats is None or visual_pos is None:
        raise ValueError("Pass `visual_feats` and `visual_pos`, or set `text_only=True` to run without an image.")
    image = pack_images(config, buckets, visual_feats, visual_pos, visual_attention_mask, image_index, region_sources)
    sentence_count, image_count = text.stream.pair_packing.batch_size, image.stream.pair_packing.batch_size
    if sentence_count != image_count:
        raise ValueError(
            f"Got {sentence_count} sentences and {image_count} images. Pass one image for each sentence, or pair "
            "them with `image_index`."
        )
    return LxmertInputs(text, image)


def pack_text(
    config: LxmertMlmConfig,
    buckets: Buckets,
    tokens: Tensor,
    mask: Tensor | None,
    token_type_ids: Tensor | None = None,
    copies: int = 1,
) -> TextInputs:
    """Each sentence is in `copies` consecutive pairs."""
    mask, device = to_bool_mask(tokens, mask), tokens.device
    validate_length(mask, config.max_position_embeddings)
    packing = _pack_with_first_column(mask, buckets)
    stream = Stream(packing, packing)
    if copies > 1:
        pairs = _pack_with_first_column(mask.repeat_interleave(copies, 0), buckets)
        sequences, columns = pairs.locate_rows(device)
        stream = Stream(packing, pairs, packing.find_rows(sequences // copies, columns))
    position_ids = packing.pack(torch.arange(mask.shape[1], device=device) * mask)
    token_type_ids = torch.zeros_like(position_ids) if token_type_ids is None else packing.pack(token_type_ids)
    pair_indices = torch.arange(stream.pair_packing.batch_size, device=device)
    first_rows = stream.pair_packing.find_rows(pair_indices, torch.zeros_like(pair_indices))
    return TextInputs(stream, packing.resize(tokens), position_ids, token_type_ids, first_rows)


def _pack_with_first_column(mask: Tensor, buckets: Buckets) -> Packing:
    """The pooler reads column 0 even after left padding. That position then has a row, but is no key."""
    if not torch.compiler.is_compiling() and mask[:, 0].all():
        return Packing.from_token_mask(mask, buckets)
    packing = Packing.from_token_mask(functional.pad(mask[:, 1:], (1, 0), value=True), buckets)
    return packing._replace(key_mask=packing.resize(mask))


def pack_images(
    config: LxmertMlmConfig,
    buckets: Buckets,
    features: Tensor,
    boxes: Tensor,
    mask: Tensor | None,
    image_index: Tensor | None = None,
    region_sources: Tensor | None = None,
) -> ImageInputs:
    if features.shape[-1] != config.visual_feat_dim:
        raise ValueError(
            f"visual_feats has size {features.shape[-1]}, but config.visual_feat_dim={config.visual_feat_dim}. "
            "Use features from the extractor that this model was trained with."
        )
    mask = to_bool_mask(features, mask)
    if image_index is None:
        packing = Packing.from_region_mask(mask, buckets)
        stream = Stream(packing, packing)
    else:
        image_index = image_index.flatten()
        pairs = Packing.from_region_mask(mask[image_index], buckets)
        count = max(len(mask), min(buckets.round_images(len(mask)), len(image_index)))
        features, boxes, mask = pad_rows(features, count), pad_rows(boxes, count), pad_rows(mask, count, True)
        packing, (sequences, columns) = Packing.from_region_mask(mask, buckets), pairs.locate_rows(mask.device)
        stream = Stream(packing, pairs, packing.find_rows(image_index[sequences], columns))
    source_rows = None
    if region_sources is not None:
        sources, region_count = packing.pack(pad_rows(region_sources, len(mask))), mask.shape[1]
        source_rows = packing.find_rows(sources // region_count, sources % region_count).where(sources >= 0, -1)
    return ImageInputs(stream, packing.pack(features), packing.pack(boxes), source_rows)


def pack_task_inputs(
    config: LxmertMlmConfig,
    buckets: Buckets,
    labels: Tensor | None = None,
    **inputs: Any,
) -> LxmertInputs:
    """Pack the arguments of `LxmertMlmForTask.forward`."""
    features = inputs.get("visual_feats")
    if isinstance(features, Tensor) and features.dim() == 4:
        shape = features.shape[:2]
        visual = {name: value for name, value in inputs.items() if name.startswith("visual_")}
        inputs |= {name: value.flatten(0, 1) for name, value in visual.items() if isinstance(value, Tensor)}
        inputs["image_index"] = torch.arange(shape.numel(), device=features.device).view(shape)
    packed = pack_encoder_inputs(config, buckets, **inputs)._replace(task_labels=labels)
    if labels is None or labels.is_floating_point() or not config.has_contrastive_head:
        return packed
    index = inputs.get("image_index")
    index = torch.arange(len(labels), device=labels.device) if index is None else index
    return packed._replace(positive_images=index.view(len(labels), -1).gather(1, labels.view(-1, 1))[:, 0])


def pack_pretraining_inputs(
    config: LxmertMlmConfig,
    buckets: Buckets,
    labels: Tensor | None = None,
    obj_labels: ObjectLabels | None = None,
    matched_label: Tensor | None = None,
    ans: Tensor | None = None,
    **inputs: Any,
) -> LxmertInputs:
    """Pack the arguments of `LxmertMlmForPreTraining.forward`."""
    text, image, *_ = pack_encoder_inputs(config, buckets, **inputs)
    active, word_targets, region_targets = config.active_losses, None, []
    matched_label = None if matched_label is None else matched_label.flatten()
    if labels is not None:
        tokens = inputs.get("input_ids")
        mask = to_bool_mask(inputs["inputs_embeds"] if tokens is None else tokens, inputs.get("attention_mask"))
        validate_labels("labels", labels, mask.repeat_interleave(len(text.first_rows) // len(mask), 0))
        word_targets = Targets.from_labels(labels, text.stream.pair_packing, buckets)
        if matched_label is not None and not config.mlm_loss_on_mismatched_pairs:
            is_mismatched = matched_label[word_targets.sequences] == 0
            word_targets = word_targets._replace(labels=word_targets.labels.masked_fill(is_mismatched, IGNORE_INDEX))
    for name in VISUAL_LOSSES:
        if image is None or obj_labels is None or name not in active:
            continue
        if name not in obj_labels:
            raise ValueError(f"`obj_labels` has no {name!r}. Set `visual_{name}_loss=False` in the config.")
        values, weights = obj_labels[name]
        for tensor in (values, weights):
            validate_shape(f"`obj_labels[{name!r}]`", tensor, inputs["visual_feats"].shape[:2])
        if name != "feat" and not config.label_loss_on_unmasked_regions:
            weights = weights * obj_labels["feat"][1]
        separate_values = None if values is inputs["visual_feats"] else values
        image_index = inputs.get("image_index")
        region_targets.append(_pack_region_targets(name, separate_values, weights, image.stream, image_index, buckets))
    return LxmertInputs(
        text,
        image,
        word_targets,
        tuple(region_targets),
        matched_label if "matched" in active and image is not None else None,
        ans.flatten() if "qa" in active and ans is not None else None,
    )


def _pack_region_targets(
    name: str, values: Tensor | None, weights: Tensor, stream: Stream, image_index: Tensor | None, buckets: Buckets
) -> RegionTargets:
    """`values` and `weights` are by image. `values` is None if they are the input features."""
    pairs = stream.pair_packing
    is_scored = pairs.resize(weights if image_index is None else weights[image_index.flatten()]) != 0
    sequences, columns = (is_scored if pairs.mask is None else is_scored & pairs.mask).nonzero(as_tuple=True)
    images = sequences if image_index is None else image_index.flatten()[sequences]
    count = buckets.round_targets(sequences.shape[0], pairs.row_count)
    is_every_row = not torch.compiler.is_compiling() and len(sequences) == pairs.row_count
    return RegionTargets(
        name,
        None if is_every_row else pad_rows(pairs.find_rows(sequences, columns), count),
        pad_rows(weights[images, columns], count),
        None if values is None else pad_rows(values[images, columns], count),
        pad_rows(stream.packing.find_rows(images, columns), count) if values is None else None,
    )
