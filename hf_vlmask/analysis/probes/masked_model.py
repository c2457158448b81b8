"""A pretrained model that predicts masked tokens, with and without the image."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...errors import InputError, check_positive
from ...features import ImageSource
from ...files import read_config
from ...hardware import choose_device
from ...models.common.losses import IGNORE_INDEX
from ...models.common.operations import packed_weights
from ...models.registry import find_model_family, find_translator_family, get_model_family
from ...settings import PRETRAIN
from ...text import load_tokenizer
from .data import ImageView

logger = logging.getLogger(__name__)

TOKENS_PER_SENTENCE = 32  # Batches of longer sentences are smaller, to bound memory use.


class TokenPredictions(NamedTuple):
    """For each masked token, in row-major order: the label's loss and logit, and the top-k token IDs."""

    loss: np.ndarray
    logit: np.ndarray
    top_ids: np.ndarray


@dataclass
class MaskedModel:
    """A pretrained model of any registered family, with its tokenizer.

    Args:
        model: A model that predicts masked tokens.
        tokenizer: Its tokenizer.
        batch_size: The number of masked sentences in one forward pass.
        max_length: Sentences are truncated to this many tokens. The default is the length used in training. It does
            not apply to a model of sentence pairs.
        show_progress: Whether to show a progress bar on a terminal.

    Raises:
        InputError: If `tokenizer` does not match `model`, or `batch_size` or `max_length` is invalid.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    batch_size: int = 128
    max_length: int | None = None
    show_progress: bool = True

    def __post_init__(self) -> None:
        self.family = get_model_family(self.config)
        self.family.configure_model(self.model, self.tokenizer)
        check_positive("batch_size", self.batch_size)
        if self.tokenizer.mask_token_id is None or len(self.tokenizer) > self.vocab_size:
            raise InputError(f"The tokenizer has no mask token, or more tokens than {self.name}. Use the model's.")
        if self.max_length is not None and (self.is_pair_model or self.max_length > self.position_limit):
            raise InputError(f"`max_length` must be at most {self.position_limit}, and unset for pairs.")

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | PathLike[str], device: str | None = None, tokenizer: str | None = None, **options: Any
    ) -> Self:
        """Load a pretraining checkpoint in float32.

        Args:
            name_or_path: A directory or a Hub ID.
            device: The default is an accelerator, if there is one.
            tokenizer: A directory or a Hub ID, for a checkpoint that has no tokenizer.
            options: `batch_size`, `max_length` and `show_progress`.

        Returns:
            The model and its tokenizer.

        Raises:
            InputError: If the checkpoint is fine-tuned, is of an unknown family or is missing weights.
        """
        saved_config = read_config(name_or_path)
        family = find_model_family(saved_config.get("model_type"))
        is_finetuned = saved_config.get("is_encoder_decoder") and family is find_translator_family(saved_config)
        is_finetuned = is_finetuned or saved_config.get("finetuning_task")
        if not family or is_finetuned or not saved_config.get("task_mask_lm", True):
            raise InputError(f"{name_or_path} does not predict masked words. Use a known family's pretrained model.")
        model = family.load_model(PRETRAIN, name_or_path)
        if family.image_input == "features" and not (saved_config.get("extractor") or saved_config.get("text_only")):
            logger.warning(f"{name_or_path} records no extractor. Make sure that it was trained on such features.")
        return cls(model.to(choose_device(device)), load_tokenizer(tokenizer or str(name_or_path)), **options)

    @property
    def config(self) -> PreTrainedConfig:
        return self.model.config

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def position_limit(self) -> int:
        return self.family.get_position_limit(self.config)

    @property
    def name(self) -> str:
        return self.config.name_or_path or "the model"

    @property
    def is_pair_model(self) -> bool:
        return self.family.text_format == "pair"

    @torch.no_grad()
    def predict_masked_tokens(
        self,
        inputs: Mapping[str, np.ndarray],
        selected: np.ndarray,
        store: ImageSource | None,
        views: Sequence[ImageView],
        top_k: int = 5,
    ) -> list[TokenPredictions]:
        """Mask the `selected` tokens of the unmasked `inputs`, and return the predictions for each of `views`."""
        top_k, lengths = min(top_k, self.vocab_size), inputs["attention_mask"].sum(axis=1)
        labels = np.where(selected, inputs["input_ids"], IGNORE_INDEX)
        masked = np.where(selected, self.tokenizer.mask_token_id, inputs["input_ids"])
        inputs, token_indices = {**inputs, "input_ids": masked, "labels": labels}, np.cumsum(selected) - 1
        packer, order, results = self.family.build_packer(self.model), [], []
        self.model.eval()
        with packed_weights(self.model):
            for rows in self._plan_batches(lengths, np.flatnonzero(selected.any(axis=1))):
                text = {name: torch.from_numpy(array[rows, : lengths[rows].max()]) for name, array in inputs.items()}
                by_view = [packer.pack(text | self._load_images(store, view, rows)) for view in views]
                order.append(token_indices.reshape(selected.shape)[rows][selected[rows]])
                batches = packer.to_batch(by_view).load(self.model.device)
                results.append(self._score_views(batches, len(order[-1]), top_k))
        scores = np.empty((len(views), selected.sum(), 2 + top_k), np.float32)
        if results:
            scores[:, np.concatenate(order)] = torch.cat(results, dim=1).cpu().numpy()
        if not np.isfinite(scores).all():
            raise InputError(f"The scores of {self.name} are not finite. Check its weights and the features.")
        return [TokenPredictions(view[:, 0], view[:, 1], view[:, 2:].astype(np.int64)) for view in scores]

    def _score_views(self, by_view: list[Any], target_count: int, top_k: int) -> Tensor:
        """Return `TokenPredictions` as one `[views, target_count, 2 + top_k]` tensor. IDs are exact in float32."""
        labels, scores = self.family.get_word_targets(by_view[0])[0].labels[:target_count, None], []
        for logits in self.family.compute_ablation_logits(self.model, by_view):
            logits = logits[:target_count].float()
            label_logits, top_ids = logits.gather(1, labels), logits.topk(top_k).indices
            scores.append(torch.cat([logits.logsumexp(1, True) - label_logits, label_logits, top_ids], 1))
        return torch.stack(scores)

    def _plan_batches(self, lengths: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield row indices: in order if the family shares images between rows, and otherwise by length."""
        rows = rows if self.family.shares_images else rows[np.argsort(-lengths[rows], kind="stable")]
        while len(rows):
            longest = max(TOKENS_PER_SENTENCE, lengths[rows[: self.batch_size]].max())
            size = max(1, self.batch_size * TOKENS_PER_SENTENCE // longest)
            yield rows[:size]
            rows = rows[size:]

    def _load_images(self, store: ImageSource | None, view: ImageView, rows: np.ndarray) -> dict[str, Any]:
        if store is None or view.indices is None:
            return {"text_only": True}
        return self.family.load_probe_images(store, view.indices[rows], view.is_zeroed)
