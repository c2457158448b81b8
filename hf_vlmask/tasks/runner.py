"""Runs a fine-tuned model over planned batches, sharded across processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..collators import DataCollatorForImageAndText
from ..collators.packed import BatchPacker, PackedBatch
from ..errors import InputError, check_positive
from ..features import ImageSource
from ..models.common.operations import packed_weights
from ..models.family import Batch
from ..models.registry import get_model_family
from ..preparation.subsets import iterate_image_ids
from ..processes import Processes

BatchIndices = tuple[np.ndarray, np.ndarray]  # Row indices, and their `[rows, images]` store indices.


@dataclass
class InferenceRunner:
    """Computes a task's logits. `Predictor` documents the fields."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    store: ImageSource
    batch_size: int = 64
    num_workers: int = 0
    show_progress: bool = False
    start_worker: Callable[[int], None] | None = None
    processes: Processes = field(default_factory=Processes)

    def __post_init__(self) -> None:
        check_positive("batch_size", self.batch_size)
        self.family = get_model_family(self.model.config)
        self.family.configure_model(self.model, self.tokenizer)
        if not self.model.config.text_only:
            self.store = self.family.bind_images(self.store, self.model.config)
            self.store.validate_model_config(self.model.config)

    @torch.no_grad()
    def __call__(
        self,
        rows: Dataset,
        batches: Sequence[BatchIndices],
        reduce: Callable[[Tensor], Tensor] = Tensor.float,
        compute: Callable[[PreTrainedModel, Batch], Tensor] | None = None,
    ) -> list[np.ndarray]:
        """Return `reduce` of the task's logits, or of the output of `compute`, for each of `batches`."""
        device, disable = self.model.device, None if self.show_progress and self.processes.is_main else True
        store = self.family.cache_images(self.store, self.model.eval(), iterate_image_ids(rows), is_training=False)
        collator = DataCollatorForImageAndText(self.tokenizer, store, self.model.config.max_text_length)
        collator.logs_truncation = False
        packer = self.family.build_packer(self.model)
        loader = DataLoader(
            _BatchDataset(rows.select_columns("input_ids").with_format(None), collator, packer),
            batch_size=None,
            sampler=self.processes.shard_items(batches),
            num_workers=self.num_workers,
            worker_init_fn=self.start_worker,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Otherwise evaluation would advance the generator that dropout uses.
        )
        results, is_finite = [], torch.ones((), dtype=torch.bool, device=device)
        with self.processes.synchronize_errors(), packed_weights(self.model):
            for batch in tqdm(loader, "Evaluating", unit="batch", leave=False, disable=disable):
                logits = (compute or self.family.compute_task_logits)(self.model, batch.load(device))
                is_finite &= logits.isfinite().all()
                results.append(reduce(logits))
            if not is_finite:
                raise InputError("The model's scores are not finite. Train it again with a lower `learning_rate`.")
        return self.processes.gather_shards([result.cpu().numpy() for result in results])


@dataclass
class _BatchDataset(torch.utils.data.Dataset):
    rows: Dataset
    collator: DataCollatorForImageAndText
    packer: BatchPacker

    def __getitem__(self, batch: BatchIndices) -> PackedBatch:
        row_indices, image_indices = batch
        return self.packer(self.collator.pair(self.rows.__getitems__(row_indices.tolist()), image_indices))
