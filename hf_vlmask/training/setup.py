"""The steps that pretraining and fine-tuning share: choose the family, load the data and build the model."""

import logging
from collections.abc import Callable
from typing import Any

from datasets import Dataset
from transformers import PreTrainedModel, set_seed

from ..errors import InputError
from ..files import read_config
from ..masking import MaskingStrategy
from ..models.building import read_saved_strategy, validate_model_fit, validate_overrides
from ..models.family import ModelFamily
from ..models.registry import get_run_family, get_task_family, list_model_families
from ..preparation import PreparedData
from ..preparation.content import ContentKeys
from ..preparation.run_data import RunData, load_pairs, load_sentences
from ..preparation.streams import is_streamed
from ..settings import PRETRAIN, PretrainSettings, RunSettings
from .arguments import VlmaskTrainingArguments
from .streaming import get_first_row, validate_stream_settings

logger = logging.getLogger(__name__)

PAIR_UNUSED_OPTIONS = ("images", "image_column", "text_column", "spacy_model")


def choose_family(settings: RunSettings) -> ModelFamily:
    """Return the family of `model_type`, or else that of the starting checkpoint, or else the first for the task.

    Raises:
        InputError: If the family does not have the task, or a setting belongs to another family.
    """
    family = get_run_family(settings.task, settings.model_type, settings.model_name_or_path, settings.text_model)
    name = family.model_types[0]
    if settings.task not in family.tasks:
        needed = get_task_family(settings.task).model_types[0]
        raise InputError(f"{settings.task} needs `model_type={needed}`, or another family that has it, not {name}.")
    other_options = {option for other in list_model_families() for option in other.option_names}
    for option in sorted(other_options.difference(family.option_names)):
        if getattr(settings, option, None) != getattr(type(settings), option, None):
            choice = f"`model_type={name}`" if settings.task == PRETRAIN else f"`task={settings.task}`"
            raise InputError(f"`{option}` does not apply to {choice}. Change one of the two.")
    unused_options = PAIR_UNUSED_OPTIONS if family.text_format == "pair" else ()
    for option in unused_options or (() if family.image_input else ("images", "features")):
        if getattr(settings, option):
            raise InputError(f"`{option}` does not apply to `model_type={name}`, so it would be ignored. Omit it.")
    validate_overrides(settings, family.get_model_settings(settings.task))
    return family


def load_run_data(
    family: ModelFamily,
    settings: RunSettings,
    args: VlmaskTrainingArguments,
    has_version_06_defaults: bool,
    select_rows: Callable[[PreparedData, str], Dataset] = PreparedData.get_sentences,
) -> RunData:
    """Load sentences or pairs, as the family reads them. `select_rows` picks the sentences of a split."""

    saved_config = family.read_starting_config(settings)  # A wrong checkpoint is reported before any data error.
    is_pretrained = saved_config.get("model_type") not in family.starting_model_types
    if args.lora_rank and not (is_pretrained and settings.text_checkpoint):
        raise InputError(
            "`lora_rank` would freeze layers that are not pretrained. Unset it, or set `model_name_or_path` to a "
            f"{family.model_types[0]} checkpoint."
        )
    if is_streamed(settings):
        validate_stream_settings(settings, args, family.text_format)

    def load_data() -> RunData:
        if family.text_format == "pair":
            return load_pairs(settings, args, saved_config, has_version_06_defaults)
        return load_sentences(settings, args, select_rows, has_version_06_defaults, family.image_input is not None)

    data = args.processes.run_main_process_first(load_data)
    if data.store is not None:
        family.validate_image_source(data.store)
    elif family.image_input is None and data.prepared.has_images:
        logger.warning("This model has no image input, so it trains on the text alone. The images are not read.")
    return data


def build_run_model(
    family: ModelFamily, settings: RunSettings, data: RunData, seed: int, model: PreTrainedModel | None = None
) -> PreTrainedModel:
    """Build the model unless `model` is passed, and fit the tokenizer and the images of `data` to it."""
    if model is None:
        set_seed(seed)
        data.tokenizer = data.tokenizer if settings.model_name_or_path else family.extend_tokenizer(data.tokenizer)
        model = family.build_model(settings.task, settings, data)
        model.config.masking_strategy = read_saved_strategy(settings)
    family.configure_model(model, data.tokenizer)
    validate_model_fit(model.config, family.get_position_limit(model.config), settings, data.tokenizer)
    if data.store is not None:
        data.store = family.bind_images(data.store, model.config)
    if family.text_format == "sentence":
        data.report_truncation(model.config.max_text_length)
    return model


def build_pretraining_collator(
    family: ModelFamily,
    settings: PretrainSettings,
    args: VlmaskTrainingArguments,
    data: RunData,
    model: PreTrainedModel,
    strategy: MaskingStrategy,
) -> Any:
    options = {"strategy": strategy, "seed": args.seed, "return_counts": True}
    collator = family.build_collator(settings, data, model.config, args.sentences_per_image > 1, **options)
    collator.logs_truncation = data.stream is not None
    collator(
        [get_first_row(data.stream or data.train)]
    )  # Data that does not fit the strategy fails here, not in a worker.
    return collator


def collect_training_keys(family: ModelFamily, data: RunData, source: str | None, is_training: bool) -> ContentKeys:
    """Return the content that the checkpoint `source` was trained on, and that of this run."""
    is_continued = source and read_config(source).get("model_type") not in family.starting_model_types
    keys = ContentKeys.load(source) if source and is_continued else ContentKeys()
    if not is_training:
        return keys
    if data.stream:  # Its keys would grow without bound.
        return keys.merge(ContentKeys(is_complete=False, has_stream=True))
    return keys.merge(ContentKeys.from_rows(data.train, data.store, getattr(data, "languages", None)))
