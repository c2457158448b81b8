"""Loads the models and splits of translations, evaluations and probes."""

import os
from pathlib import Path

import xxhash
from datasets import Dataset
from transformers import PreTrainedModel

from ..errors import InputError
from ..files import read_config
from ..hardware import disable_malloc_trim
from ..preparation import PreparedData, load_prepared
from ..processes import Processes
from ..tasks.translator import Translator
from .settings import CaptionSettings, InferenceSettings, TranslatorSettings


def configure_for_inference(model: PreTrainedModel, bf16: bool) -> None:
    if bf16:
        model.bfloat16()
    if model.device.type == "cpu":
        disable_malloc_trim()


def validate_output_paths(overwrite: bool, **optional_paths: Path | None) -> None:
    paths = {parameter: path for parameter, path in optional_paths.items() if path}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError(f"`{'` and `'.join(paths)}` are the same file. Use different paths.")
    for parameter, path in paths.items():
        if path.exists() and not (overwrite and path.is_file()):
            raise InputError(f"{path} exists. Choose another `{parameter}`, or replace a file with `overwrite`.")
        if not os.access(path.parent, os.W_OK):
            raise InputError(
                f"Cannot write into {path.parent}. Create that directory, or choose another `{parameter}`."
            )


def validate_same_inputs(processes: Processes, model: PreTrainedModel, data: object) -> None:
    """Compare the weights and the data across ranks, since machines may have different files at the same paths."""
    if processes.size > 1:
        digest = xxhash.xxh64()
        for weight in model.parameters():
            digest.update(weight.detach().float().cpu().contiguous().numpy())
        processes.validate_same_settings(
            {"the model": digest.hexdigest(), "the data": xxhash.xxh64_hexdigest(repr(data).encode())}
        )


def load_split(settings: InferenceSettings, for_submission: bool = False) -> tuple[PreparedData, str]:
    """Return the data, and the name of the specified or default split."""
    options = settings.get_caption_options() if isinstance(settings, CaptionSettings) else {}
    data = load_prepared(settings.dataset, features=settings.features, **options)
    names = ("submit", "test", "testdev") if for_submission else filter(data.has_labels, ("test", "testdev"))
    available = (name for name in names if name in data.splits or data.count_dropped_rows(name))
    split = settings.split or next(available, "validation")
    try:
        data.split(split)
    except InputError as error:
        raise InputError(f"{error} Choose one with `split`.") from None
    return data, split


def choose_languages(settings: TranslatorSettings) -> list[str] | None:
    """A translator that records no direction gets that of the dataset."""
    if settings.languages or not settings.dataset or "source_language" in read_config(settings.model):
        return settings.languages
    return load_prepared(settings.dataset, opens_images=False).languages


def load_translator(settings: InferenceSettings, processes: Processes) -> Translator:
    if processes.is_main:
        validate_output_paths(settings.overwrite, output=settings.output)
    options = {"batch_size": settings.batch_size, "show_progress": True, "processes": processes}
    translator = Translator.from_pretrained(settings.model, settings.device, choose_languages(settings), **options)
    saved = translator.model.generation_config
    if settings.num_beams is not None or settings.length_penalty is not None:
        penalty = next(value for value in (settings.length_penalty, saved.length_penalty, 1.0) if value is not None)
        try:
            translator.model.set_search(saved.num_beams if settings.num_beams is None else settings.num_beams, penalty)
        except ValueError as error:
            raise InputError(str(error)) from None
    configure_for_inference(translator.model, settings.bf16)
    return translator


def translate_split(
    translator: Translator, settings: InferenceSettings, processes: Processes
) -> tuple[PreparedData, str, Dataset, list[str]]:
    """Return the data, the split's name, its pairs and their translations."""

    def load_pairs() -> tuple[PreparedData, str, Dataset]:
        (data, split), config = load_split(settings), translator.model.config
        pairs = data.get_pairs(split, config.languages, config.text_form)
        translator.store = None if config.text_only else data.open_store(settings.features)
        return data, split, pairs

    data, split, pairs = processes.run_main_process_first(load_pairs)
    validate_same_inputs(processes, translator.model, data.record["fingerprint"])
    return data, split, pairs, translator.translate_pairs(pairs)
