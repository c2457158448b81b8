"""The stages of every run: validate a resume, train, save, evaluate, write the result and upload."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..hardware import disable_malloc_trim
from ..hub import describe_model
from ..preparation.content import ContentKeys, describe_overlap
from ..preparation.run_data import PairData, RunData
from ..settings import RunSettings
from .batches import RUNNING_COUNTS
from .progress import MASKED
from .run_directory import RunDirectory
from .setup import collect_training_keys
from .trainer import MaskingTrainer

logger = logging.getLogger(__name__)

# The arguments that must be equal on all ranks, in addition to the run's identity.
SHARED_ARGUMENTS = """
    max_steps num_train_epochs gradient_accumulation_steps per_device_eval_batch_size mixed_precision logging_strategy
    logging_steps eval_strategy eval_steps save_strategy save_steps load_best_model_at_end push_to_hub
    average_last_checkpoints
""".split()


def execute_run(
    trainer: MaskingTrainer,
    settings: RunSettings,
    directory: RunDirectory,
    data: RunData,
    identity: dict[str, Any],
    describe: Callable[[], dict[str, Any]],
) -> dict[str, Any]:
    """Return the content of `result.json`. `describe` returns its task-specific entries after the evaluation."""
    args, config, processes = trainer.args, trainer.model.config, trainer.processes
    shared = {name: getattr(args, name) for name in SHARED_ARGUMENTS}
    processes.validate_same_settings(identity | shared | {"max_eval_samples": settings.max_eval_samples})
    directory.set_identity(identity)
    if args.use_cpu:
        disable_malloc_trim()
    step_size = f"Sentences in a step: {trainer.get_total_train_batch_size(args):,}"
    if budget := args.max_tokens_per_batch:
        step_size = f"Tokens in a step: at most {budget * args.gradient_accumulation_steps * processes.size:,}"
    logger.info(
        f"{trainer.model.num_parameters():,} parameters. Mixed precision: {trainer.accelerator.mixed_precision}. "
        f"Processes: {processes.size}. {step_size}."
    )
    source = settings.model_name_or_path
    trained_on: dict[str, Any] = dict(data.sizes)
    if isinstance(data, PairData):
        trained_on |= {"languages": data.languages, "text_form": data.text_form}
    keys = processes.run_main_process_first(lambda: collect_training_keys(trainer.family, data, source, args.do_train))
    trainer.training_keys, overlap = keys, _count_validation_overlap(keys, data)
    with trainer.termination.defer_sigterm():
        metrics = trainer.train_in(directory) if args.do_train else {}
        with directory.write_model():
            trainer.save_model(_internal_call=True)  # The upload must wait for the result.
        metrics |= trainer.evaluate() if trainer.eval_dataset else {}
        trainer.save_state()
        totals = trainer.progress.gather_totals()
        trained_on |= {name: int(totals[MASKED + name]) for name in RUNNING_COUNTS if totals.get(MASKED + name)}
        trained_on |= {"sentences": int(totals.get("sentences", 0))} if data.stream else {}
        result = {
            **describe(),
            "metrics": {name: value for name, value in metrics.items() if name != "total_flos"},
            "model": describe_model(config),
            "base_model": source if source and not Path(source).exists() else None,
            "seed": args.seed,
            "processes": processes.size,
            "data": {
                **data.prepared.record,
                "trained_on": trained_on,
                "overlap": overlap,
                "extractor": config.extractor,
            },
            "settings": describe_settings(settings),
            "training_arguments": args.to_dict(),
        }
        directory.write_result(result, trainer.hub_model_id)
    if args.push_to_hub:
        trainer.push_to_hub()
    return result


def describe_settings(settings: RunSettings) -> dict[str, Any]:
    """A dataset or tokenizer that was passed as an object is recorded by its class name."""
    objects = {name: getattr(settings, name) for name in ("dataset", "images", "features", "tokenizer")}
    names: dict[str, Any] = {
        name: str(value) if isinstance(value, str | Path) else type(value).__name__
        for name, value in objects.items()
        if value is not None
    }
    return asdict(replace(settings, **names))


def _count_validation_overlap(keys: ContentKeys, data: RunData) -> dict[str, int | bool] | None:
    if not data.validation:
        return None
    overlap = keys.count_overlap(ContentKeys.from_rows(data.validation, data.store, getattr(data, "languages", None)))
    if overlap.get("trained_images", overlap.get("trained_pairs")):
        logger.warning(describe_overlap(overlap))
    return overlap
