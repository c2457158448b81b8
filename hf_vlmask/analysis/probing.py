"""Runs a probe from its settings: loads the model and the data, and calls the probe's function."""

from functools import singledispatch
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..corpora import load_corpus
from ..errors import InputError, check_positive
from ..features import FeatureStore
from ..files import read_config
from ..models.registry import is_translator_config
from ..preparation import load_prepared
from ..tasks.translator import Translator
from ..text.lexicon import read_word_list
from . import probes
from .inference import choose_languages, configure_for_inference
from .probes.prompts import PROMPTS
from .settings import (
    DegradedSourceSettings,
    DeltaImageLossSettings,
    ModelProbeSettings,
    ProbeSettings,
    PromptsSettings,
    SwappedImagesSettings,
    TaggingSettings,
    WordClassesSettings,
)

Result = dict[str, Any]


@singledispatch
def run_probe(settings: ProbeSettings) -> Result:
    """Run the probe that the class of `settings` selects, and write any `settings.output_dir`.

    Args:
        settings: An instance of a class in `analysis.settings.PROBE_SETTINGS`.

    Returns:
        The content of the probe's `result.json`.

    Raises:
        InputError: If the model or the data does not suit the probe.
    """
    raise TypeError(f"{type(settings).__name__} is not the settings class of a probe.")


@run_probe.register
def _run_delta_image_loss(settings: DeltaImageLossSettings) -> Result:
    options = _select_options(settings, "output_dir overwrite without unit seed")
    return probes.delta_image_loss(_load_model(settings, settings.model), _load_data(settings), **options)


@run_probe.register
def _run_word_classes(settings: WordClassesSettings) -> Result:
    options = _select_options(settings, "output_dir overwrite without seed")
    models = [_load_model(settings, name) for name in settings.model]
    return probes.word_classes(models, _load_data(settings), **options)


@run_probe.register
def _run_prompts(settings: PromptsSettings) -> Result:
    model, files = _load_model(settings, settings.model), settings.coco or settings.scene_graphs
    annotations = load_corpus("coco_objects" if settings.coco else "scene_graphs", files)["train"] if files else None
    if files and settings.features and not settings.dataset:  # Annotated images need no text.
        store = FeatureStore.load(settings.features)
        data = probes.ProbeData(
            Dataset.from_dict({"image_id": list(store)}), store, "all", {"name": settings.features}
        )
    else:
        data = _load_data(settings)
    options = _select_options(settings, "output_dir overwrite max_k max_images seed")
    return probes.prompt_objects(model, data, prompts=settings.prompt or PROMPTS, annotations=annotations, **options)


@run_probe.register
def _run_swapped_images(settings: SwappedImagesSettings) -> Result:
    options = _select_options(settings, "output_dir overwrite shuffles unit metrics pronouns seed")
    if not (settings.contrastive or is_translator_config(read_config(settings.model))):
        if settings.languages:
            raise InputError("`languages` is for a translator. Omit it.")
        return probes.swapped_images(_load_model(settings, settings.model), _load_data(settings), **options)
    if settings.tokenizer or settings.max_length:
        raise InputError("`tokenizer` and `max_length` do not apply to a translator. Remove them.")
    translator = Translator.from_pretrained(
        settings.model, settings.device, choose_languages(settings), batch_size=settings.batch_size, show_progress=True
    )
    configure_for_inference(translator.model, settings.bf16)
    has_split_options = settings.dataset or settings.max_sentences or settings.metrics or settings.pronouns
    data = _load_data(settings) if has_split_options or not settings.contrastive else None
    if settings.contrastive:
        features, languages = settings.contrastive_features or settings.features, translator.model.config.languages
        store = FeatureStore.load(features) if features else getattr(data, "store", None)
        options["contrastive"] = probes.ContrastivePairs.load(settings.contrastive, languages, store)
    return probes.swapped_images(translator, data, **options)


@run_probe.register
def _run_degraded_source(settings: DegradedSourceSettings) -> Result:
    words: Any = read_word_list(Path(settings.words)) if Path(settings.words).is_file() else settings.words
    prepared = load_prepared(settings.dataset, opens_images=False)
    languages = choose_languages(settings)
    options = {"batch_size": settings.batch_size, "show_progress": True}
    translator, control = Translator.from_pretrained(settings.model, settings.device, languages, **options), None
    if settings.control:
        control = Translator.from_pretrained(
            settings.control, settings.device, translator.model.config.languages, **options
        )
    check_positive("num_beams", settings.num_beams)
    search = translator.model.generation_config
    for model in (part.model for part in (translator, control) if part):
        model.set_search(
            settings.num_beams or search.num_beams, 1.0 if search.length_penalty is None else search.length_penalty
        )
        configure_for_inference(model, settings.bf16)
    inputs = {"words": words, "control": control, "training_pairs": prepared.splits.get("train")}
    return probes.degraded_source(
        translator, _load_data(settings), **inputs, **_select_options(settings, "output_dir overwrite seed")
    )


@run_probe.register
def _run_tagging(settings: TaggingSettings) -> Result:
    graphs = load_corpus("scene_graphs", settings.scene_graphs or [])["train"]
    return probes.tagging_accuracy(_load_data(settings), graphs, **_select_options(settings, "output_dir overwrite"))


def _select_options(settings: ProbeSettings, names: str) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names.split() if hasattr(settings, name)}


def _load_data(settings: ProbeSettings) -> probes.ProbeData:
    options = _select_options(settings, "dataset split features max_sentences data_fraction subset_seed")
    return probes.ProbeData.load(**options, **settings.get_caption_options())


def _load_model(settings: ModelProbeSettings, name_or_path: str) -> probes.MaskedModel:
    options = _select_options(settings, "device tokenizer batch_size max_length")
    model = probes.MaskedModel.from_pretrained(name_or_path, **options)
    configure_for_inference(model.model, settings.bf16)
    return model
