"""Can a translator recover masked source words from the image? The input degradation of Caglayan et al. 2019."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from datasets import Dataset

from ...errors import InputError
from ...masking import Tag
from ...masking.sentences import UNTAGGED
from ...preparation.subsets import sample_rows
from ...tasks.translator import Translator
from ...text import get_arrow_column, get_language_column
from ...text.forms import WORD, normalize_word
from ..evaluation import list_translated_examples
from .data import ProbeData
from .output import OutputDirectory, stage_probe_directory, summarize_model
from .word_alignment import learn_source_words, list_words

# The English words that Li et al. (2022) mask.
WORD_LISTS = {
    "colors": "black blue brown dark gold golden gray green grey orange pink purple red silver tan white yellow",
    "people": "boy girl man men people woman",
}
NOUNS = "nouns"
MAX_ALIGNED_PAIRS = 30_000
Spans = list[tuple[int, int]]


def degraded_source(
    translator: Translator,
    data: ProbeData,
    output_dir: OutputDirectory = None,
    *,
    words: str | Collection[str] = "colors",
    control: Translator | None = None,
    training_pairs: Dataset | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Mask words of each source, and translate it with its image, with another image and with a text-only control.

    Args:
        translator: A model that has a mask token.
        data: The pairs to score.
        output_dir: Receives `result.json`. With None, nothing is saved.
        words: "colors", "people" or "nouns" for English sources, or a collection of words.
        control: A text-only translator of the same direction.
        training_pairs: More pairs, from which to learn the source word of each target word.
        seed: The seed of the wrong images.
        overwrite: Whether to replace an earlier probe in `output_dir`.

    Returns:
        The content of `result.json`. "conditions" has BLEU and the accuracy of the masked words, from 0 to 100.

    Raises:
        InputError: If no word is masked, `control` does not match `translator`, or `output_dir` cannot be replaced.
    """
    from ...tasks.translation_scorer import TranslationScorer  # Slow to import, and unused by other probes.

    config = translator.model.config
    if control and not (
        control.model.config.text_only
        and _get_languages_and_text_form(control) == _get_languages_and_text_form(translator)
    ):
        raise InputError("`control` must be a text-only translator with the model's languages and text form.")
    result: dict[str, Any] = {"probe": "degraded-source", "model": summarize_model(translator), "seed": seed}
    with stage_probe_directory(output_dir, overwrite, result):
        pairs, scorer = data.get_pairs(config), TranslationScorer(config, ["bleu"])
        sources, references = (get_language_column(pairs, language) for language in config.languages)
        spans = _find_spans(pairs, sources, words, config.source_language)
        corpora = [pairs]
        if training_pairs is not None:
            corpora.append(replace(data, rows=sample_rows(training_pairs, MAX_ALIGNED_PAIRS)).get_pairs(config))
        sides = ([text for rows in corpora for text in get_language_column(rows, name)] for name in config.languages)
        source_words = learn_source_words(*sides)

        def count_source_words(text: str) -> Counter[str]:
            return Counter(source_words.get(word, "") for word in list_words(text))

        expected = [
            Counter(normalize_word(source[start:end]) for start, end in ranges) & count_source_words(reference)
            for source, ranges, reference in zip(sources, spans, references, strict=True)
        ]
        if not (word_count := sum(counts.total() for counts in expected)):
            raise InputError("No masked word has a translation in its reference. Choose other `words`.")
        masked = list(map(_mask_spans, sources, spans))
        outputs = _translate_conditions(translator, control, data, pairs, masked, seed)
        result["conditions"] = []
        for name, translations in outputs.items():
            correct_word_count = sum(
                (counts & count_source_words(text)).total()
                for counts, text in zip(expected, translations, strict=True)
            )
            bleu = scorer(translations, references)["bleu"]
            scores = {
                "bleu": bleu["score"],
                "accuracy": 100 * correct_word_count / word_count,
                "signature": bleu["signature"],
            }
            result["conditions"].append({"name": name, **scores})
        result |= {
            "settings": {"words": words if isinstance(words, str) else sorted(words)},
            "control": control and summarize_model(control),
            "word_counts": {"masked": sum(map(len, spans)), "scored": word_count},
            "data": data.build_record(sentences=len(pairs)),
            "examples": list_translated_examples(pairs, config.languages, {"masked_source": masked, **outputs}),
        }
    return result


def _get_languages_and_text_form(translator: Translator) -> tuple[Sequence[str], str]:
    return list(translator.model.config.languages), translator.model.config.text_form


def _find_spans(pairs: Dataset, sources: list[str], words: str | Collection[str], language: str) -> list[Spans]:
    if isinstance(words, str):
        if words not in (*WORD_LISTS, NOUNS):
            raise InputError(f"Unknown `words={words}`. Choose from {', '.join(WORD_LISTS)}, {NOUNS}, or pass a file.")
        if language != "en":
            raise InputError(f"`words={words}` is for English sources. For {language}, pass a file of words.")
        if words == NOUNS:
            return _find_nouns(pairs)
        words = WORD_LISTS[words].split()
    listed = set(map(normalize_word, words))
    return [[match.span() for match in WORD.finditer(text) if normalize_word(match[0]) in listed] for text in sources]


def _find_nouns(pairs: Dataset) -> list[Spans]:
    if UNTAGGED in pairs.column_names or not {"text", "word_tags"} <= set(pairs.column_names):
        raise InputError("`words=nouns` needs word classes in the model's text form. Prepare the pairs in that form.")
    columns = (get_arrow_column(pairs, name).to_pylist() for name in ("word_starts", "word_ends", "word_tags"))
    return [
        [(start, end) for start, end, tags in zip(*row, strict=True) if tags & Tag.OBJECT]
        for row in zip(*columns, strict=True)
    ]


def _mask_spans(text: str, spans: Spans) -> str:
    for start, end in reversed(spans):
        text = f"{text[:start]}[MASK]{text[end:]}"
    return text


def _translate_conditions(
    translator: Translator, control: Translator | None, data: ProbeData, pairs: Dataset, masked: list[str], seed: int
) -> dict[str, list[str]]:
    image_ids, store = get_arrow_column(pairs, "image_id").to_pylist(), data.get_store(translator.model.config)
    if store is None:
        outputs = {"no_image": translator.translate_masked(masked)}
    else:
        translator, other_images = replace(translator, store=store), data.choose_other_images(seed)
        outputs = {"correct_image": translator.translate_masked(masked, image_ids)}
        outputs["swapped_image"] = translator.translate_masked(masked, [other_images[key] for key in image_ids])
    return outputs | ({"text_only_control": control.translate_masked(masked)} if control else {})
