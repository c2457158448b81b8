"""A fine-tuning run, from prepared data and any pretrained model to a model for the task and its result."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..models.family import ModelFamily
from ..models.vtlm.translation_collator import DataCollatorForTranslation
from ..preparation.run_data import RunData
from ..preparation.subsets import count_unlabelled
from ..settings import ALL_CANDIDATES, TRANSLATION, FinetuneSettings
from ..tasks import find_task
from ..tasks.retrieval import POOL_SIZE
from ..tasks.translation_scorer import TranslationScorer
from ..text import get_language_column
from .arguments import VlmaskTrainingArguments
from .evaluators import TaskEvaluator, TranslationEvaluator
from .identity import build_run_identity
from .run import execute_run
from .run_directory import RunDirectory
from .setup import build_run_model, choose_family, load_run_data
from .trainer import MaskingTrainer

# The trainer, its data, the task's part of the run identity, and a function that returns its part of the result.
TaskRun = tuple[MaskingTrainer, RunData, dict[str, Any], Callable[[], dict[str, Any]]]


def finetune(settings: FinetuneSettings, args: VlmaskTrainingArguments) -> tuple[MaskingTrainer, dict[str, Any]]:
    """Train, evaluate and save into `args.output_dir`. An unfinished run in that directory resumes.

    Args:
        settings: The data, the starting model and the task.
        args: The options of the `Trainer`.

    Returns:
        The trainer, and the content of `result.json`.

    Raises:
        InputError: If a setting or a file is invalid.
        SystemExit: After SIGTERM, once a checkpoint is saved.
    """
    family = choose_family(settings)
    with RunDirectory(settings, args) as directory:
        settings = directory.settings
        set_up = _set_up_translation if settings.task == TRANSLATION else _set_up_task
        trainer, data, task_identity, describe_scores = set_up(
            family, settings, args, directory.has_version_06_defaults
        )
        identity = (
            build_run_identity(trainer, settings, data, family.get_model_settings(settings.task)) | task_identity
        )
        description = {"task": settings.task, **getattr(trainer.model, "build_report", {})}
        return trainer, execute_run(
            trainer, settings, directory, data, identity, lambda: description | describe_scores()
        )


def _set_up_task(
    family: ModelFamily, settings: FinetuneSettings, args: VlmaskTrainingArguments, has_version_06_defaults: bool
) -> TaskRun:
    # Without training, a new head would select random shortlists.
    can_embed = args.do_train or family.read_starting_config(settings).get("has_contrastive_head", False)
    can_embed = can_embed and family.supports_contrastive_head
    if settings.task == "retrieval" and settings.num_candidates is None:
        settings = replace(
            settings, num_candidates=ALL_CANDIDATES if can_embed and not has_version_06_defaults else POOL_SIZE
        )
    task = find_task(settings.task, num_negatives=settings.num_negatives, num_candidates=settings.num_candidates)
    data = load_run_data(family, settings, args, has_version_06_defaults, task.select_examples)
    if data.validation and (unlabelled_count := count_unlabelled(data.validation)):
        raise InputError(
            f"{unlabelled_count:,} rows of the validation split have no label. Prepare it with their annotations, or "
            "pass their file as test=FILE."
        )
    data = replace(data, answers=task.get_answer_table(data.prepared))
    data.has_contrastive_head = can_embed and settings.num_candidates == ALL_CANDIDATES
    model = build_run_model(family, settings, data, args.seed)
    assert data.store is not None  # Only pairs can be text-only.
    options = task.get_collator_options(data.answers, data.train, args.seed)
    collator = task.collator(data.tokenizer, data.store, max_length=model.config.max_text_length, **options)
    collator.logs_truncation = False
    train = data.train.select_columns(["input_ids", *collator.image_columns, *collator.label_columns])
    evaluator = TaskEvaluator(task)
    trainer = MaskingTrainer(model, args, collator, train, data.validation, data.tokenizer, evaluator)
    identity: dict[str, Any] = {"task": task.name, "answer_table": f"{zlib.crc32(str(data.answers).encode()):08x}"}
    identity |= {name: getattr(task, name) for name in ("num_negatives", "num_candidates") if hasattr(task, name)}
    identity |= {"transfer_answers": settings.transfer_answers}
    return trainer, data, identity, lambda: {"scored_by": evaluator.evaluation and evaluator.evaluation.signature}


def _set_up_translation(
    family: ModelFamily, settings: FinetuneSettings, args: VlmaskTrainingArguments, has_version_06_defaults: bool
) -> TaskRun:
    data = load_run_data(family, settings, args, has_version_06_defaults)
    model = build_run_model(family, settings, data, args.seed)
    try:
        model.set_search(settings.num_beams, settings.length_penalty)
    except ValueError as error:
        raise InputError(str(error)) from None
    scorer = TranslationScorer(model.config, settings.metrics, settings.pronouns)
    primary_metric = (args.metric_for_best_model or "").removeprefix("eval_")
    if data.validation and primary_metric in scorer.metrics:
        references = get_language_column(data.validation, model.config.target_language)
        if scorer.metrics[primary_metric].score(references, references)[0] is None:
            raise InputError(
                f"The validation split produces no {primary_metric}. Choose another `metric_for_best_model`."
            )
    collator = DataCollatorForTranslation(data.tokenizer, data.store)
    evaluator = TranslationEvaluator(scorer)
    trainer = MaskingTrainer(model, args, collator, data.train, data.validation, data.tokenizer, evaluator)
    identity = {"num_beams": settings.num_beams, "length_penalty": settings.length_penalty}
    return trainer, data, identity, lambda: {"scores": evaluator.scores}
