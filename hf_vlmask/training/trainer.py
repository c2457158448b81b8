"""The `Trainer` for pretraining and fine-tuning every model."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import DistributedType
from datasets import Dataset
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, PreTrainedModel, ProgressCallback, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, TrainOutput, get_last_checkpoint

from ..collators.base import Rows
from ..errors import InputError
from ..masking import Adaptive, MaskingStrategy
from ..masking.strategy import save_strategy
from ..models.registry import get_model_family
from ..preparation.content import ContentKeys
from ..preparation.streams import TrainingStream
from ..preparation.subsets import iterate_image_ids
from ..signals import TERMINATED
from .adaptive import TokenStatistics
from .averaging import load_average
from .batches import BATCH_COUNTS, PACKED_BATCH, BatchCounts, TrainingCollator, choose_buckets
from .callbacks import BestCheckpointCallback, ResumeCallback, StartCallback
from .checkpoints import Checkpoint
from .cuda_capture import CudaCapture, find_graph_conflict, supports_graphs
from .evaluators import Evaluator, MaskedTokenEvaluator
from .gradients import FlatGradients
from .graphed_backward import GraphedBackward
from .lora import LoraAdapter
from .modules import freeze_modules, is_trainable, resolve_learning_rates
from .monitor import StepMonitor
from .muon import Muon
from .optimizer import set_module_learning_rates, skip_bias_correction
from .progress import Progress, ProgressBar
from .publishing import UploadCallback, create_repository, upload_model
from .raw_rows import SETTING_NAMES, convert_arguments, load_evaluation_rows, set_up_from_rows
from .run_directory import RunDirectory
from .sampling import EpochIndexedDataset, EpochLoader, EpochSampler, TokenBudgetSampler, prefetch_batches
from .step_reader import copy_to_device, get_read_delay
from .streaming import AnnotatingDataset, StreamSampler, get_first_row, get_sample_rows
from .termination import Termination

logger = logging.getLogger(__name__)

COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SAMPLE_SIZE, SAMPLE_BATCH_SIZE = 512, 16  # For `ModelFamily.initialize_from_data`.
UNSUPPORTED_ARGUMENTS = {
    "model_init": "Pass `model`.",
    "compute_loss_func": "To change the loss, override `compute_loss_sums` in a `ModelFamily`.",
    **dict.fromkeys(("compute_metrics", "preprocess_logits_for_metrics"), "To add metrics, pass an `evaluator`."),
}


class MaskingTrainer(Trainer):
    """A [`Trainer`] whose example order and masks depend only on the seed and the epoch.

    Each loss is a mean over its targets in all batches and ranks of a step. On a GPU, the forward and backward passes
    are replayed from CUDA graphs. A non-finite value stops training before the next log or checkpoint.

    Without `data_collator`, it takes raw rows: captions, or lists of them, with their images. It annotates the text,
    and builds the collator for the model's family.

    Args:
        model: A model or, without `data_collator`, also a directory or a Hub ID.
        args: `TrainingArguments` or `VlmaskTrainingArguments`.
        data_collator: A collator with a `store` attribute, which is `None` without images. Build a masking collator
            with `return_counts=True` to log the masking rates.
        train_dataset: The training rows, which a `data_collator` needs annotated. Without one, it may be a stream.
        eval_dataset: The validation rows, in the same form.
        processing_class: The tokenizer or the processor, which is saved with the model. By default, the model's.
        evaluator: Computes the evaluation metrics. By default, masked tokens are scored on fixed masks.
        strategy: For raw rows: a preset's name, a JSON file or a `MaskingStrategy`. By default "baseline".
        **kwargs: For raw rows, fields of `PretrainSettings`, such as `text_column`, `images`, `features` and
            `max_length`. Also other arguments of [`Trainer`], except those for a custom loss, metrics or `model_init`.

    Raises:
        InputError: If the model was trained on features of another extractor, `args.metric_for_best_model` is not a
            metric of `evaluator`, or the launcher shards the model.
    """

    data_collator: Any
    optimizer: Any
    training_keys: ContentKeys | None = None  # If set, they are saved with the model.

    def __init__(
        self,
        model: PreTrainedModel | str | PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[[Rows], dict[str, Any]] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        evaluator: Evaluator | None = None,
        strategy: str | MaskingStrategy | None = None,
        **kwargs: Any,
    ) -> None:
        if name := next((name for name in UNSUPPORTED_ARGUMENTS if kwargs.get(name)), None):
            raise InputError(f"`{name}` is not supported. {UNSUPPORTED_ARGUMENTS[name]}")
        if model is None:
            raise InputError("Pass `model`: a model, a directory or a Hub ID.")
        self._raw_settings = None
        if data_collator is None:
            options = {name: kwargs.pop(name) for name in kwargs.keys() & SETTING_NAMES}
            setup = set_up_from_rows(model, args, train_dataset, eval_dataset, processing_class, strategy, options)
            model, args, data_collator, train_dataset, eval_dataset, processing_class = setup.parts
            self._raw_settings, self.training_keys = setup.settings, setup.training_keys
        elif strategy is not None:
            raise InputError("`strategy` does not apply with a `data_collator`, which has its own. Pass one of them.")
        args = convert_arguments(args, train_dataset is not None)
        self.stream = train_dataset if isinstance(train_dataset, TrainingStream) else None
        rows = AnnotatingDataset(self.stream.annotator) if self.stream else train_dataset
        super().__init__(model, args, data_collator, rows, eval_dataset, processing_class, **kwargs)
        self.model_accepts_loss_kwargs = False  # Whatever `forward` accepts, `compute_loss` scales its own loss.
        self.family = get_model_family(self.model.config)
        self.family.configure_model(self.model, getattr(data_collator, "tokenizer", processing_class))
        self.processes, self.termination = args.processes, Termination()
        self.progress, self.monitor = Progress(self.processes), StepMonitor(self)
        self.graphed_backward: GraphedBackward | None = None
        self._gradients: FlatGradients | None = None
        self._directory: RunDirectory | None = None
        self._resume: ResumeCallback | None = None
        self._prefetcher: tuple[Iterator[Any], Iterator[Any]] | None = None  # An epoch's iterator, and its wrapper.
        self._target_names: list[str] = []
        self._loss_names: list[str] = []
        self._configure_accelerator()
        self._configure_model()
        self._select_trainable_weights()
        self._add_callbacks()
        self.packer = self.family.build_packer(self.model, choose_buckets(args, supports_graphs(args.device)))
        self._prepare_images()
        rule = getattr(getattr(self.data_collator, "strategy", None), "text_rule", None)
        is_adaptive = isinstance(rule, Adaptive) and train_dataset is not None
        self.token_statistics = TokenStatistics(self, rule) if rule and is_adaptive else None
        if self.token_statistics:
            self.add_callback(self.token_statistics)
        self.evaluator = evaluator or MaskedTokenEvaluator()
        self.evaluator.attach(self)
        self.compute_metrics = lambda output: self.evaluator.compute_metrics(output.predictions)

    def _configure_accelerator(self) -> None:
        args, accelerator = self.args, self.accelerator
        if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            raise InputError("FSDP and DeepSpeed are not supported. Use examples/accelerate/multi_gpu.yaml.")
        # That mode adds mixed precision and compilation, but not DistributedDataParallel, whose hooks graphs bypass.
        accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)
        if args.torch_compile and not self.family.supports_compile:
            raise InputError(f"`torch_compile` is not supported for {self.family.model_types[0]}. Omit it.")
        if args.gradient_checkpointing and not self.model.supports_gradient_checkpointing:
            raise InputError(f"`gradient_checkpointing` is not supported for {self.model.config.model_type}. Omit it.")
        if args.torch_compile:
            accelerator.state.dynamo_plugin.dynamic = True  # Otherwise every new shape is compiled.
        self._uses_graphs = args.cuda_graphs and self.family.supports_cuda_graphs and supports_graphs(args.device)
        if self._uses_graphs and args.do_train and (conflict := find_graph_conflict(args, self.model)):
            logger.warning(f"CUDA graphs are off, because they do not work with {conflict}. Training runs eagerly.")
            self._uses_graphs = False

    def _configure_model(self) -> None:
        """Record the feature extractor and the masking strategy in the model's config."""
        config, store = self.model.config, self.data_collator.store
        if store is not None:
            config.extractor = config.extractor or store.extractor
            store.check_extractor(config.extractor)
        if self.args.do_train and (strategy := getattr(self.data_collator, "strategy", None)):
            config.masking_strategy = strategy.to_dict()

    def _select_trainable_weights(self) -> None:
        args, model = self.args, self.model
        freeze_modules(model, args.freeze_modules or ())
        if args.do_train and not is_trainable(model):
            raise InputError("Every weight is frozen. Remove a name from `freeze_modules`.")
        self.adapter = LoraAdapter(model, args, self.family.new_module_patterns) if args.lora_rank else None
        self._learning_rates = [*self.family.get_module_learning_rates(model.config).items()]
        self._learning_rates += resolve_learning_rates(model, args.module_learning_rates or ())

    def _prepare_images(self) -> None:
        """Let the family cache the images' encodings, and initialize the weights that depend on them."""
        collator, data = self.data_collator, self.stream or self.train_dataset
        if collator.store is None:
            return
        splits = (rows for rows in (self.train_dataset, self.eval_dataset) if isinstance(rows, Dataset))
        store = self.family.cache_images(collator.store, self.model, iterate_image_ids(*splits), is_training=True)
        if store is not collator.store:  # The caller may use the collator for another model.
            collator = self.data_collator = copy.copy(collator)
            collator.store = store

        def iterate_sample_batches() -> Iterator[Any]:
            rows, collate = (
                get_sample_rows(data, SAMPLE_SIZE),
                TrainingCollator(collator, self.family, self.packer, {}),
            )
            for start in range(0, len(rows), SAMPLE_BATCH_SIZE):
                yield collate(rows[start : start + SAMPLE_BATCH_SIZE])[PACKED_BATCH].load(self.args.device)

        if data is not None:
            self.family.initialize_from_data(self.model, iterate_sample_batches())

    def _add_callbacks(self) -> None:
        if self.pop_callback(ProgressCallback):
            self.add_callback(ProgressBar(self.progress))
        if self.args.early_stopping_patience:
            self.add_callback(EarlyStoppingCallback(self.args.early_stopping_patience))
        for callback in (StartCallback(), self.monitor, BestCheckpointCallback(), UploadCallback(self)):
            self.add_callback(callback)

    def get_full_precision_model(self) -> PreTrainedModel:
        """Return a shallow copy of the model without accelerate's mixed-precision wrapper."""
        model = copy.copy(self.model)
        vars(model).pop("forward", None)
        return model

    # Data

    def get_device_batch_size(self) -> int:
        """Return `per_device_train_batch_size`, or what `auto_find_batch_size` has lowered it to."""
        batch_count = self.args.gradient_accumulation_steps * self.processes.size
        return self.get_total_train_batch_size(self.args) // batch_count

    def build_sampler(self) -> Any:
        args, batch_size = self.args, self.get_device_batch_size()
        if self.stream:
            return StreamSampler(self.stream, args, batch_size)
        size = args.max_tokens_per_batch
        sampler_class = TokenBudgetSampler if size else EpochSampler
        sampler = sampler_class.from_arguments(args, self.train_dataset, self.data_collator.store, size or batch_size)
        sampler.get_token_scores = self.token_statistics.get_scores if self.token_statistics else None
        return sampler

    def get_train_dataloader(self) -> DataLoader:
        """Shard in the sampler, since accelerate would repeat examples to fill an epoch's last step."""
        sampler, counts_tokens = self.build_sampler(), self.args.include_num_input_tokens_seen != "no"
        if not len(sampler):
            raise InputError(
                f"{len(self.train_dataset):,} sentences do not fill one batch of {sampler.step_size}. "
                "Lower `per_device_train_batch_size`, or set `dataloader_drop_last=false`."
            )
        dummy_row = {} if self.stream else get_first_row(self.train_dataset)  # A stream's batches are always full.
        return EpochLoader(
            self.train_dataset if self.stream else EpochIndexedDataset(self.train_dataset),
            batch_sampler=sampler,
            collate_fn=TrainingCollator(self.data_collator, self.family, self.packer, dummy_row, counts_tokens),
            persistent_workers=self.args.dataloader_persistent_workers,
            **self._get_loader_options(),
        )

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> DataLoader:
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        if rows is None:
            raise InputError("There are no rows to evaluate. Pass `eval_dataset`.")
        loader = DataLoader(
            EpochIndexedDataset(rows),
            sampler=[(0, example) for example in range(len(rows))],
            collate_fn=self.evaluator.build_collator(rows),
            batch_size=self.args.eval_batch_size,
            **self._get_loader_options(),
        )
        return self.accelerator.prepare(loader)

    get_test_dataloader = get_eval_dataloader

    def _get_loader_options(self) -> dict[str, Any]:
        return {
            "num_workers": self.args.dataloader_num_workers,
            "pin_memory": self.args.dataloader_pin_memory,
            "prefetch_factor": self.args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(self.args, "dataloader_multiprocessing_context", None),
            "worker_init_fn": self.termination.start_worker,
            # With the global generator, starting a loader would shift the random numbers of dropout.
            "generator": torch.Generator().manual_seed(self.processes.rank),
        }

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor]:
        """Return a step's batches, and each summed loss's divisor: its target count, averaged over the ranks."""
        if not self.args.dataloader_num_workers:
            if self._prefetcher is None or self._prefetcher[0] is not epoch_iterator:
                self._prefetcher = epoch_iterator, prefetch_batches(epoch_iterator)
            epoch_iterator = self._prefetcher[1]
        with self.progress.measure_data_wait():  # Before the read, while the device is still busy.
            batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.monitor.read_steps(get_read_delay(device))
        if self.monitor.should_stop:
            self._save_and_exit()
        targets = [batch[BATCH_COUNTS].targets for batch in batches]
        self._target_names = list(targets[0])
        divisors = copy_to_device([sum(counts[name] for counts in targets) for name in targets[0]], device)
        if self.processes.size > 1:
            distributed.all_reduce(divisors)
            divisors /= self.processes.size
        return batches, divisors

    # Training

    def train_in(self, directory: RunDirectory) -> dict[str, float]:
        """Train from `directory.start`, with a manifest in every checkpoint. Return the training metrics."""
        self._directory, overrides = directory, dict[str, Any](save_total_limit=None)  # `directory` prunes.
        if start := directory.start:
            logger.info(f"Resuming from {start.path}.")
            self.progress.restore(start.read_manifest().totals)
            self.monitor.last_checkpoint = start.path
            self._resume = ResumeCallback(directory, start)
            self.add_callback(self._resume)
            overrides["eval_on_start"] = False  # Early stopping would count that evaluation twice.
        with override_attributes(self.args, **overrides):
            return self.train(str(start.path) if start else None).metrics

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        output_dir, average_count = Path(self.args.output_dir), self.args.average_last_checkpoints
        is_restart = not (self._directory or resume_from_checkpoint)
        if average_count and is_restart and Checkpoint.list_in_directory(output_dir):
            raise InputError(f"{output_dir} has checkpoints, which would be averaged. Choose another `output_dir`.")
        checkpoint = get_last_checkpoint(output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        if self.token_statistics and checkpoint:
            self.token_statistics.load(Path(checkpoint))
        # Without clipping, Trainer computes the norm with a limit of inf too, but bypasses `_clip_grad_norm`.
        max_norm = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        try:
            with (
                override_attributes(self.args, max_grad_norm=max_norm),
                self.model.register_load_state_dict_post_hook(_validate_loaded_weights),
            ):
                output = super().train(resume_from_checkpoint, *args, **kwargs)
                if average_count:
                    self.processes.wait()
                    load_average(self.model, output_dir, self.state.global_step, average_count)
            if (graphs := self.graphed_backward) and graphs.graph_count:
                logger.info(f"CUDA graphs: {graphs.graph_count}. Replays: {graphs.replay_count:,}.")
            return output
        finally:
            self.pop_callback(ResumeCallback)
            self.graphed_backward = self._gradients = self._resume = None  # Also frees the graphs' memory pool.

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[int, ...]:
        """Run no epoch if the run was killed after its final checkpoint. Trainer would take another step."""
        epoch_count, *sizes, max_steps = super().set_initial_training_values(*args, **kwargs)
        return 0 if self._resume and self._resume.has_ended(max_steps) else epoch_count, *sizes, max_steps

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        if self.args.bert_adam:
            return [name for name, _ in model.named_parameters()]
        return super().get_decay_parameter_names(model)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            set_module_learning_rates(optimizer, self.model, self._learning_rates)
        if is_new and self.args.bert_adam:
            skip_bias_correction(optimizer)
        if is_new and self.args.muon:
            optimizer = self.optimizer = Muon(optimizer, self.model)
        return optimizer

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        if self._gradients is None and (self._uses_graphs or self.processes.size > 1):
            self._gradients = FlatGradients(self.model)
            self.graphed_backward = self._build_graphed_backward(self._gradients) if self._uses_graphs else None
        counts: BatchCounts = inputs[BATCH_COUNTS]
        divisors = num_items_in_batch if counts.example_count else torch.full_like(num_items_in_batch, math.inf)
        self.progress.add_masking(counts.masking)
        if self.graphed_backward is None:
            loss = super().training_step(model, inputs, divisors)
        else:
            if not model.training:
                model.train()
            self.optimizer.train()  # For schedule-free optimizers.
            losses = self.graphed_backward(inputs[PACKED_BATCH], divisors)
            self.monitor.reader.add_batch(counts.example_count, self._loss_names, losses)
            loss = losses[-1]
        if self._gradients and self.processes.size > 1 and self.accelerator.sync_gradients:
            if self.graphed_backward is None:
                self._gradients.collect()
            self._gradients.average_over_ranks()
        return loss

    def _build_graphed_backward(self, gradients: FlatGradients) -> GraphedBackward:
        scaler, dtype = self.accelerator.scaler, COMPUTE_DTYPES.get(self.accelerator.mixed_precision)

        def compute_scaled_losses(*args: Any) -> tuple[Tensor, Tensor]:
            loss, losses = self._compute_losses(*args)
            return loss if scaler is None else scaler.scale(loss), losses

        # Zeroing the buffer for each step also clears what a float16 overflow leaves between the gradients.
        accumulates = self.args.gradient_accumulation_steps > 1 or scaler is not None
        model, capturer = self.get_full_precision_model().train(), CudaCapture(self.args.device)
        return GraphedBackward(model, compute_scaled_losses, gradients, capturer, accumulates, dtype)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Run the eager forward pass of a training batch. Evaluation uses `prediction_step` instead."""
        with self.accelerator.autocast():  # A family may call submodules, which accelerate does not wrap.
            loss, losses = self._compute_losses(model, inputs[PACKED_BATCH].load(self.args.device), num_items_in_batch)
        self.monitor.reader.add_batch(inputs[BATCH_COUNTS].example_count, self._loss_names, losses)
        return loss * self.current_gradient_accumulation_steps  # Trainer divides by that.

    def _compute_losses(self, model: nn.Module, inputs: Any, divisors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's term of the step's loss, and the values of `_loss_names`."""
        losses = self.family.compute_losses(model, inputs, dict(zip(self._target_names, divisors, strict=True)))
        self._loss_names = list(losses)
        return losses["loss"], torch.stack(list(losses.values())).detach()

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        """Private in Trainer. No callback receives the norm, or can replace the list of parameters to clip."""
        if self.graphed_backward and self._gradients:
            norm = self.accelerator.clip_grad_norm_(self._gradients.get_clipping_parameters(), self.args.max_grad_norm)
        else:
            norm = super()._clip_grad_norm(model)
        if not self.accelerator.scaler:  # The scaler skips a float16 step that overflows.
            self.monitor.reader.add_gradient_norm(norm)
        return norm

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        return 0  # Trainer's estimate is for text-only models, and counts the parameters at every step.

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            self.monitor.read_steps()
            logs |= self.progress.compute_log_metrics(self.state.max_steps - self.state.global_step)
        elif "train_loss" in logs:
            self.monitor.check_steps_and_weights()
            logs |= self.progress.compute_training_metrics()
        super().log(logs, start_time)

    # Evaluation

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        with self._annotate_raw_rows(eval_dataset) as rows:
            return super().evaluate(rows, *args, **kwargs)

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> PredictionOutput:
        with self._annotate_raw_rows(test_dataset) as rows:
            return super().predict(rows, *args, **kwargs)

    @contextmanager
    def _annotate_raw_rows(self, rows: Any) -> Iterator[Any]:
        """Until the block exits, the collator reads the images of `rows`."""
        is_raw = not isinstance(rows, str | dict | None) and "word_ids" not in (
            getattr(rows, "column_names", None) or ()
        )
        if not (self._raw_settings and is_raw):
            yield rows
            return
        rows, store = load_evaluation_rows(rows, self._raw_settings, self.data_collator)
        store = store and self.family.cache_images(
            store, self.model.eval(), iterate_image_ids(rows), is_training=False
        )
        with override_attributes(self.data_collator, store=store):
            yield rows

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        if self.is_in_train:
            self.monitor.read_steps()
        run_loop = partial(super().evaluation_loop, dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        rows = dataloader.dataset.source  # type: ignore[attr-defined]
        return self.evaluator.evaluate(rows, run_loop, metric_key_prefix)

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[None, dict[str, Tensor], Tensor]:
        """Reduce the logits to four numbers for each sentence and view, which bounds the memory."""
        with self.accelerator.autocast():
            batches = ((view, batch.load(self.args.device)) for view, batch in inputs.items())
            scores = {view: self.family.score_masked_tokens(model, batch) for view, batch in batches}
        return None, scores, next(iter(scores.values()))  # Trainer computes metrics only if it has labels.

    # Saving

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with its processor, masking strategy and `training_keys`, and without `hub_token`."""
        args, output_dir = self.args, output_dir or self.args.output_dir
        with (
            override_attributes(args, hub_token=None, push_to_hub=False),
            # transformers would write the weights on the first node only, even with `save_on_each_node`.
            override_attributes(self.model, should_save_on_this_rank=lambda *_, **__: args.should_save),
        ):
            super().save_model(output_dir)
        if args.should_save and (strategy := self.model.config.masking_strategy):
            save_strategy(strategy, output_dir)
        if args.should_save and (store := self.data_collator.store) is not None:
            self.family.save_processor(store, self.model.config, self.processing_class, Path(output_dir))
        if args.should_save and self.adapter and not self.adapter.saves_factors:
            self.adapter.save(Path(output_dir))
        if args.should_save and self.training_keys:
            self.training_keys.save(output_dir)
        if args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Private in Trainer. No callback runs before a save, or receives its errors."""
        self.monitor.check_steps_and_weights()
        save_checkpoint = partial(super()._save_checkpoint, model, trial)

        def save_files() -> None:
            save_checkpoint()
            if self.token_statistics and self.args.should_save:
                self.token_statistics.save(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"))

        with (
            override_attributes(self.args, push_to_hub=False),  # `UploadCallback` uploads the complete checkpoint.
            override_attributes(self.adapter, saves_factors=True) if self.adapter else nullcontext(),
            # Trainer loads a checkpoint by the model's own weight names, and some models are published under others.
            override_attributes(
                self.model, save_pretrained=partial(self.model.save_pretrained, save_original_format=False)
            ),
        ):
            if self._directory is None:
                return save_files()
            with self._directory.write_checkpoint(self.state, self.progress.gather_totals()) as checkpoint:
                save_files()
        self.monitor.last_checkpoint, self.monitor.saved_step = checkpoint.path, self.state.global_step

    def _save_and_exit(self) -> NoReturn:
        self.monitor.read_steps()
        if self.state.global_step > self.monitor.saved_step:
            with override_attributes(self.args, save_only_model=False):
                self._save_checkpoint(self.model_wrapped, None)
        self.callback_handler.on_train_end(self.args, self.state, self.control)
        logger.warning(f"Stopped by SIGTERM after step {self.state.global_step}. Run the same command to resume.")
        raise SystemExit(TERMINATED)

    def init_hf_repo(self, *_: Any, **__: Any) -> None:
        self.hub_model_id = create_repository(self.args)

    def push_to_hub(self, commit_message: str = "End of training", **_: Any) -> None:
        """Upload the model that is saved in `args.output_dir`, without logs, checkpoints or pickles."""
        if self._directory is None and self.state.global_step:  # As `Trainer` does. A run has already saved.
            self.save_model(_internal_call=True)
        self.hub_model_id = upload_model(self.args, self.hub_model_id, commit_message)


@contextmanager
def override_attributes(target: object, **values: Any) -> Iterator[None]:
    """Set instance attributes of `target` until the block exits."""
    attributes = vars(target)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values.keys() - previous.keys():
            del attributes[name]
        attributes.update(previous)


def _validate_loaded_weights(model: PreTrainedModel, result: Any) -> None:
    """A checkpoint stores a tied weight once. Trainer would only warn about a missing weight, tied or not."""
    omitted = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    if missing := sorted(set(result.missing_keys) - omitted):
        raise InputError(f"The checkpoint has no {missing[0]}. Resume with the transformers version that saved it.")
    result.missing_keys.clear()
