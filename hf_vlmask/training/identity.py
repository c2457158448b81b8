"""A run's identity: the values that must match for it to resume from a checkpoint.

The keys are stored in checkpoints. To add, rename or remove one, increment the format version and extend `migrations`.
"""

import json
from collections.abc import Iterable
from functools import reduce
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.utils import cached_file

from ..errors import InputError
from ..files.models import hash_files
from ..masking import MaskingStrategy
from ..migrations import read_run_identity
from ..preparation.run_data import PairData, RunData
from ..settings import RunSettings
from ..text import digest_tokenizer
from .arguments import MODULE_ARGUMENTS
from .checkpoints import Checkpoint

# A resumed run may change its step count, logging, evaluation, saving, precision and file paths.
FIXED_SETTINGS = "data_fraction subset_seed max_length on_new_extractor".split()
FIXED_ARGUMENTS = """
    seed data_seed per_device_train_batch_size sentences_per_image train_sampling_strategy optim optim_args bert_adam
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps weight_decay adam_beta1 adam_beta2 adam_epsilon
    max_grad_norm dataloader_drop_last greater_is_better early_stopping_patience
""".split()
# These are recorded only if they are set, so that earlier checkpoints need no migration.
OPTIONAL_ARGUMENTS = (*MODULE_ARGUMENTS, "max_tokens_per_batch", "muon")
OPTIONAL_SETTINGS = ("consistency_weight", "share_encoder_decoder_embeddings")
PAIR_SETTINGS = ("source_language", "target_language", "text_form", "num_object_labels")


def build_run_identity(
    trainer: Trainer, settings: RunSettings, data: RunData, model_settings: Iterable[str]
) -> dict[str, Any]:
    args, config, record = trainer.args, trainer.model.config, data.prepared.record
    config_names = {*model_settings, *(PAIR_SETTINGS if isinstance(data, PairData) else ())}
    config_names -= {name for name in OPTIONAL_SETTINGS if not getattr(config, name, None)}
    sources = settings.model_name_or_path, settings.text_model, settings.vision_model
    return {
        "model_class": type(trainer.model).__name__,
        "initial_weights": ", ".join(map(digest_weights, filter(None, sources))) or None,
        "dataset_fingerprint": record["fingerprint"],
        "data_content": data.prepared.digest_content(data.store),
        "tokenizer_digest": digest_tokenizer(data.tokenizer),
        **{f"annotation.{name.replace(' ', '_')}": source for name, source in record["annotation"].items()},
        "extractor": {name: value for name, value in (config.extractor or {}).items() if name != "name"},
        **{name: reduce(_get_optional, name.split("."), config) for name in sorted(config_names)},
        **{name: getattr(settings, name) for name in FIXED_SETTINGS},
        **{name: getattr(args, name) for name in FIXED_ARGUMENTS},
        **{name: value for name in OPTIONAL_ARGUMENTS if (value := getattr(args, name))},
        "world_size_times_gradient_accumulation_steps": args.world_size * args.gradient_accumulation_steps,
        "metric_for_best_model": (args.metric_for_best_model or "").removeprefix("eval_"),
        **({"stream_shards": args.world_size} if data.stream else {}),
    }


def _get_optional(config: object, name: str) -> Any:
    return getattr(config, name, None)


def build_strategy_identity(strategy: MaskingStrategy) -> dict[str, Any]:
    return {f"strategy.{name}": value for name, value in strategy.to_dict().items()}


def validate_same_run(checkpoint: Checkpoint, identity: dict[str, Any]) -> None:
    """Raise `InputError` unless the checkpoint's identity has the keys and values of `identity`."""
    identity = json.loads(json.dumps(identity))
    saved = read_run_identity(checkpoint.path, identity)
    identity.setdefault("has_version_06_defaults", saved.get("has_version_06_defaults"))  # A resumed run inherits it.
    problems = [
        f"{name} was {value!r}, and is {identity[name]!r}"
        for name, value in saved.items()
        if name in identity and value != identity[name]
    ]
    if not problems:  # A changed value, such as the model class, explains any difference in the keys.
        problems += [f"its identity is missing the key {name!r}" for name in identity if name not in saved]
        problems += [f"its identity has the unknown key {name!r}" for name in saved if name not in identity]
    if problems:
        raise InputError(
            f"{checkpoint.path} is from a run with other settings: {'; '.join(problems)}. To resume that run, use its "
            "settings. For a new run, choose another `output_dir`, without `resume_from_checkpoint`."
        )


def digest_weights(name_or_path: str) -> str:
    directory = Path(cached_file(name_or_path, "config.json")).parent
    paths = sorted(directory.glob("model*.safetensors")) or sorted(directory.glob("pytorch_model*.bin"))
    return f"weights {hash_files(paths)}"
