"""Evaluates a fine-tuned model on a prepared split. Reports and studies read the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datasets import Dataset

from ..errors import InputError
from ..files import read_config, write_text
from ..hardware import get_loader_worker_count
from ..models.registry import find_translator_family
from ..preparation import PreparedData
from ..preparation.content import ContentKeys
from ..processes import Processes
from ..results import write_result
from ..settings import TRANSLATION
from ..tasks import Predictor
from ..tasks.predictor import RETRIEVAL_OPTIONS
from ..tasks.translation_scorer import TranslationScorer
from ..text import count_tokens, get_arrow_column, get_language_column
from . import inference
from .settings import EvaluationSettings

Result = dict[str, Any]
EXAMPLE_COLUMNS = ("question_id", "image_id", "right_image_id", "text")
TRANSLATOR_SETTINGS = ("metrics", "pronouns", "languages", "num_beams", "length_penalty")
PREDICTOR_SETTINGS = ("submission", "max_length", *RETRIEVAL_OPTIONS)


def evaluate(settings: EvaluationSettings, processes: Processes | None = None) -> Result | None:
    """Score a fine-tuned model, and write `settings.output` and `settings.submission` if they are set.

    Args:
        settings: The model, the data and the output files.
        processes: The ranks that share the work. By default, only this process.

    Returns:
        The metrics, settings and predictions on the main process, and None on the others.

    Raises:
        InputError: If a setting does not apply to the model, or the data does not suit its task.
    """
    is_translator = find_translator_family(read_config(settings.model)) is not None
    for name in PREDICTOR_SETTINGS if is_translator else TRANSLATOR_SETTINGS:
        if getattr(settings, name) is not None:
            raise InputError(f"`{name}` does not apply to {settings.model}. Remove it.")
    result = (_evaluate_translator if is_translator else _evaluate_predictor)(settings, processes or Processes())
    if result and settings.output:
        write_result(settings.output, result, settings.overwrite)
    return result


def _evaluate_translator(settings: EvaluationSettings, processes: Processes) -> Result | None:
    translator = processes.run_main_process_first(lambda: inference.load_translator(settings, processes))
    config, search = translator.model.config, translator.model.generation_config
    scorer = TranslationScorer(config, settings.metrics, settings.pronouns)
    data, split, pairs, translations = inference.translate_split(translator, settings, processes)
    if not processes.is_main:
        return None
    scores = scorer(translations, get_language_column(pairs, config.target_language))
    recorded = {"model": settings.model, "split": split, "bf16": settings.bf16}
    recorded |= {"num_beams": search.num_beams, "length_penalty": search.length_penalty}
    keys = ContentKeys.from_rows(pairs, translator.store, config.languages)
    return {
        "task": TRANSLATION,
        "metrics": {name: score["score"] for name, score in scores.items() if score["score"] is not None},
        "scores": scores,
        "pronouns": scorer.pronouns,
        "settings": recorded | {"languages": config.languages, "text_form": config.text_form},
        "data": data.record | {"overlap": ContentKeys.load(settings.model).count_overlap(keys)},
        "examples": list_translated_examples(pairs, config.languages, {"translation": translations}),
    }


def _evaluate_predictor(settings: EvaluationSettings, processes: Processes) -> Result | None:
    data, split, rows, predictor, format_submission = processes.run_main_process_first(
        lambda: _load_task(settings, processes)
    )
    inference.validate_same_inputs(processes, predictor.model, data.record["fingerprint"])
    evaluation = predictor.evaluate(rows)
    if not processes.is_main:
        return None
    overlap = ContentKeys.load(settings.model).count_overlap(ContentKeys.from_rows(rows, predictor.store, None))
    if settings.submission and format_submission:
        write_text(settings.submission, format_submission(evaluation.predictions), settings.overwrite)
    max_length = predictor.model.config.max_text_length
    sizes = {"sentences": len(rows), "cut_sentences": int((count_tokens(rows) > max_length).sum())}
    columns = {name: get_arrow_column(rows, name).to_pylist() for name in EXAMPLE_COLUMNS if name in rows.column_names}
    return {
        "task": predictor.task.name,
        "metrics": evaluation.metrics,
        "scored_by": evaluation.signature,
        **({"components": evaluation.components} if evaluation.components else {}),
        "settings": {"model": settings.model, "split": split, "bf16": settings.bf16, "max_length": max_length},
        "data": data.record | {"evaluated_on": sizes, "overlap": overlap},
        "examples": _transpose_columns(columns | {"prediction": evaluation.predictions}),
    }


def _load_task(
    settings: EvaluationSettings, processes: Processes
) -> tuple[PreparedData, str, Dataset, Predictor, Callable[[Sequence[Any]], str] | None]:
    """Load the data and the model, and raise the errors that would otherwise come after the predictions."""
    if processes.is_main:
        inference.validate_output_paths(settings.overwrite, output=settings.output, submission=settings.submission)
    data, split = inference.load_split(settings, for_submission=bool(settings.submission))
    options = {name: getattr(settings, name) for name in ("batch_size", *RETRIEVAL_OPTIONS)} | {"show_progress": True}
    store = data.open_store(settings.features)
    predictor = Predictor.from_pretrained(settings.model, store, settings.device, processes=processes, **options)
    task, config = predictor.task, predictor.model.config
    if settings.max_length is not None:
        if settings.max_length > (limit := predictor.family.get_position_limit(config)):
            raise InputError(f"`max_length` exceeds the model's {limit} positions. Lower it.")
        config.max_text_length = settings.max_length
    inference.configure_for_inference(predictor.model, settings.bf16)
    predictor.num_workers = get_loader_worker_count(predictor.model.device)
    rows = data.align(task.select_examples(data, split), predictor.tokenizer)
    if not settings.submission:
        if not data.has_labels(split) and not settings.output:
            raise InputError(f"The {split} split has no labels. Specify `submission`, `output` or another `split`.")
        return data, split, rows, predictor, None
    format_submission = task.build_submission_writer(rows)
    if (corpus := data.record.get("corpus") or task.name) != task.name:
        raise InputError(f"The model is for {task.name} and the data is {corpus}. Use a model of the same task.")
    if count := data.count_dropped_rows(split):
        raise InputError(
            f"{count:,} rows of the {split} split were dropped, and a submission needs all. Prepare again."
        )
    return data, split, rows, predictor, format_submission


def list_translated_examples(
    pairs: Dataset, languages: Sequence[str], versions: Mapping[str, list[str]]
) -> list[Result]:
    source, reference = (get_language_column(pairs, language) for language in languages)
    image_ids = get_arrow_column(pairs, "image_id").to_pylist()
    return _transpose_columns({"image_id": image_ids, "source": source, "reference": reference, **versions})


def _transpose_columns(columns: Mapping[str, Sequence[Any]]) -> list[Result]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
