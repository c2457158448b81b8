"""The settings of a pretraining or fine-tuning run."""

import copy
import os
from dataclasses import dataclass
from typing import Self

import torch
from transformers import TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks, is_tensorboard_available

from ..errors import InputError, check_positive
from ..hardware import get_default_device, get_loader_worker_count, has_fast_bf16
from ..processes import Processes, is_launched
from ..settings import option
from .modules import parse_learning_rates

SHARDING_BACKENDS = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
MODULE_ARGUMENTS = (
    "freeze_modules module_learning_rates lora_rank lora_alpha lora_target_modules lora_modules_to_save".split()
)
FIXED_OPTIONS = {
    "label_smoothing_factor": (0, "A translation model takes `config_overrides=label_smoothing=0.1`."),
    "batch_eval_metrics": (False, "Evaluation already reduces each batch to a few numbers per sentence."),
    "eval_do_concat_batches": (True, "Evaluation computes its metrics from the concatenated scores."),
    "enable_jit_checkpoint": (False, "A run always saves a checkpoint on SIGTERM."),
}
CONFLICTS: dict[str, dict[str, object]] = {  # If a key is set, these arguments must have these values.
    "max_tokens_per_batch": {"sentences_per_image": 1, "dataloader_drop_last": False, "auto_find_batch_size": False},
    "average_last_checkpoints": {"load_best_model_at_end": False, "lora_rank": None},
}


@dataclass
class VlmaskTrainingArguments(TrainingArguments):
    """[`TrainingArguments`] with defaults for these models and the detected hardware, and more settings.

    Args:
        bert_adam: Use LXMERT's original optimizer: no bias correction, and weight decay on every parameter.
        muon: Update the weights of linear layers with Muon, and the other parameters with AdamW.
        sentences_per_image: The number of an image's sentences to put in one batch, where the image is encoded once.
        max_tokens_per_batch: Fill each device's batch with examples of similar length, up to this many tokens.
        average_last_checkpoints: The final model is the mean of this many checkpoints.
        early_stopping_patience: Stop after this many evaluations without a better score.
        cuda_graphs: On a GPU, replay the forward and backward passes from CUDA graphs.
        freeze_modules: The dotted names of modules that are not trained. In a name, `*` matches any characters.
        module_learning_rates: Entries such as "classifier=1e-3". The last entry that covers a weight applies.
        lora_rank: Train LoRA adapters of this rank, and the heads, instead of all weights.
        lora_alpha: An adapter's update is scaled by `lora_alpha / lora_rank`. By default it equals the rank.
        lora_target_modules: The modules whose linear layers get adapters. By default, all.
        lora_modules_to_save: Modules to train in full, besides the heads.

    Raises:
        InputError: If a setting is not supported, or conflicts with another.
    """

    bert_adam: bool = option(False, "LXMERT's optimizer: no bias correction, and decay on every parameter.")
    muon: bool = option(False, "Update linear layers' weights with Muon, and the other parameters with AdamW.")
    sentences_per_image: int = option(1, "Batch this many sentences of an image, and encode it once. For pixels: 5.")
    max_tokens_per_batch: int | None = option(None, "Size a device's batch by its tokens, not by its sentences.")
    average_last_checkpoints: int | None = option(None, "The final model is the mean of this many checkpoints.")
    early_stopping_patience: int | None = option(None, "Stop after this many evaluations without a better score.")
    cuda_graphs: bool = option(True, "On a GPU, replay the forward and backward passes from CUDA graphs.")
    freeze_modules: list[str] | None = option(None, "Modules that are not trained, such as '*.embeddings'.")
    module_learning_rates: list[str] | None = option(None, "Peak learning rates of modules, as classifier=1e-3.")
    lora_rank: int | None = option(None, "Train LoRA adapters of this rank, and the heads, instead of all weights.")
    lora_alpha: int | None = option(None, "Scales an adapter's update by this / --lora_rank. Default: the rank.")
    lora_target_modules: list[str] | None = option(None, "The modules to adapt, such as '*.query'. Default: all.")
    lora_modules_to_save: list[str] | None = option(None, "With LoRA: modules to train in full, besides the heads.")

    do_train: bool = option(True, "Train. Without it, the initial model is only evaluated and saved.")
    use_cpu: bool = option(False, "Train on the CPU even if there is an accelerator.")
    bf16: bool | None = option(None, "Mixed bfloat16 precision. By default on, where the hardware has it.")
    dataloader_num_workers: int | None = option(
        None, "Processes that collate batches. By default 0 on a CPU, else up to 8."
    )
    dataloader_persistent_workers: bool | None = option(
        None, "Keep loader workers between epochs. On by default if there are workers."
    )
    learning_rate: float = option(1e-4, "The peak learning rate.")
    warmup_steps: float = option(0.05, "Warm-up steps or, below 1, their fraction of all steps.")
    per_device_train_batch_size: int = option(64, "Sentences in a device's training batch.")
    per_device_eval_batch_size: int = option(128, "Sentences in a device's evaluation batch.")
    logging_steps: float = option(100, "Log after this many steps or, below 1, this fraction of all steps.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses from the log.")
    save_total_limit: int | None = option(2, "How many checkpoints to keep. The best is always among them.")
    restore_callback_states_from_checkpoint: bool | None = option(
        None, "Restore the callbacks' states on a resume. On by default with --early_stopping_patience."
    )
    hub_private_repo: bool | None = option(True, "Whether a new Hub repository is private.")
    hub_strategy: str = option("end", "When --push_to_hub uploads the model: at the end, or at every_save too.")

    def __post_init__(self) -> None:
        device = torch.device("cpu") if self.use_cpu else get_default_device()
        self.use_cpu = device.type == "cpu"
        if self.bf16 is None:
            launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
            self.bf16 = not self.fp16 and launched_with == "no" and has_fast_bf16(device)
        if self.dataloader_num_workers is None:
            self.dataloader_num_workers = get_loader_worker_count(device)
        if self.dataloader_persistent_workers is None:
            self.dataloader_persistent_workers = self.dataloader_num_workers > 0
        if self.restore_callback_states_from_checkpoint is None:
            self.restore_callback_states_from_checkpoint = self.early_stopping_patience is not None
        self._validate_settings()
        if self.use_cpu and is_launched():  # Not cpu:0, to which transformers 5.17 cannot load an optimizer.
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        super().__post_init__()
        if self.world_size > 1 and (self.accelerator_config.split_batches or not self.accelerator_config.even_batches):
            raise InputError(
                "Remove split_batches and even_batches from `accelerator_config`, and set the per-device batch size."
            )
        get_reporting_integration_callbacks(self.report_to)  # Rejects an unknown integration.
        if "tensorboard" in self.report_to and not is_tensorboard_available():
            raise InputError("`report_to=tensorboard` needs its package: pip install tensorboard")
        self._validate_device_count()

    @classmethod
    def from_training_arguments(cls, args: TrainingArguments) -> Self:
        """Return a copy of plain `TrainingArguments`, with the defaults of the added settings."""
        converted = copy.copy(args)
        converted.__class__ = cls
        converted._validate_settings()
        converted._validate_device_count()
        return converted

    def _validate_device_count(self) -> None:
        if self.n_gpu > 1:
            raise InputError("For several GPUs use `accelerate launch`; for one, set CUDA_VISIBLE_DEVICES=0.")

    def _validate_settings(self) -> None:
        launcher_flags = (os.environ.get(f"ACCELERATE_USE_{name}", "") for name in SHARDING_BACKENDS)
        if self.fsdp or self.deepspeed or self.parallelism_config or "true" in map(str.lower, launcher_flags):
            raise InputError(
                "FSDP, DeepSpeed and other model sharding are not supported, because their checkpoints could not be "
                "resumed. Remove `fsdp`, `deepspeed` and `parallelism_config`, and use accelerate launch --multi_gpu."
            )
        for name, (supported_value, reason) in FIXED_OPTIONS.items():
            if (value := getattr(self, name)) != supported_value:
                raise InputError(f"`{name}={value}` is not supported. {reason}")
        for name in ("sentences_per_image", "lora_rank", "lora_alpha", *CONFLICTS):
            check_positive(name, getattr(self, name))
        for name, requirements in CONFLICTS.items():
            for other, expected in requirements.items():
                if getattr(self, name) and getattr(self, other) != expected:
                    raise InputError(f"`{name}` cannot be combined with `{other}={getattr(self, other)}`. Unset one.")
        if self.muon and (self.bert_adam or self.optim not in ("adamw_torch", "adamw_torch_fused")):
            raise InputError("`muon` needs `optim=adamw_torch_fused` or adamw_torch, without `bert_adam`.")
        if self.average_last_checkpoints:
            if self.save_strategy not in ("steps", "epoch"):
                raise InputError("`average_last_checkpoints` needs `save_strategy=steps` or epoch.")
            if (self.save_total_limit or 0) > 0:
                self.save_total_limit = max(self.save_total_limit or 0, self.average_last_checkpoints)
        for name in MODULE_ARGUMENTS:
            if isinstance(value := getattr(self, name), str | dict):
                raise InputError(f"`{name}` must be a list of strings, not {value!r}.")
            if value and name.startswith("lora_") and not self.lora_rank:
                raise InputError(f"`{name}` needs `lora_rank`. Set both, or neither.")
        parse_learning_rates(self.module_learning_rates or ())
        if self.train_sampling_strategy not in ("random", "group_by_length"):
            raise InputError("`train_sampling_strategy` must be random or group_by_length.")
        if (patience := self.early_stopping_patience) is not None:
            if patience < 1 or self.eval_strategy == "no" or not self.load_best_model_at_end:
                raise InputError(
                    "`early_stopping_patience` takes 1 or more, with `eval_strategy` and `load_best_model_at_end`."
                )
            if not self.restore_callback_states_from_checkpoint:  # A resume would reset the evaluation count.
                raise InputError("`early_stopping_patience` needs `restore_callback_states_from_checkpoint=true`.")
        if self.resume_from_checkpoint and not self.do_train:
            raise InputError(
                "`do_train=false` resumes nothing. To evaluate a checkpoint, pass it as `model_name_or_path`."
            )
        if self.push_to_hub and self.hub_strategy not in ("end", "every_save"):
            raise InputError("`hub_strategy` must be end or every_save: a checkpoint contains pickles and paths.")

    @property
    def groups_by_length(self) -> bool:
        return self.train_sampling_strategy == "group_by_length" or self.max_tokens_per_batch is not None

    @property
    def processes(self) -> Processes:
        return Processes(self.process_index, self.world_size, self.local_process_index)
