"""What a strategy does to a sentence or a corpus, measured by running it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset
from rich.console import Group
from rich.text import Text

from ..collators import DataCollatorForInformedMasking
from ..collators.base import Rows
from ..masking import (
    COLLOCATIONS,
    CONCRETENESS,
    IMAGE_NEED,
    MASK_KEY,
    PRESETS,
    PRONOUN,
    WORD_CLASSES,
    KeyedRandomGenerator,
    Tag,
    count_masking,
    pad,
    summarize_masking,
)
from ..models.common.losses import IGNORE_INDEX
from .display import build_table
from .tables import escape_control_characters, format_fraction

BATCH_SIZE = 2048
SAMPLE_COUNT = 4000
COLORS = {
    "object": "green",
    "attribute": "magenta",
    "relationship": "cyan",
    "content": "yellow",
    "pronoun": "blue",
    "stop": "dim",
    "grounded": "green",
}
SCORE_LABELS = {CONCRETENESS: "Concreteness", IMAGE_NEED: "Image need", COLLOCATIONS: "Continues a collocation"}
CORPUS_LABELS = {
    "cut_sentences": "Sentences truncated by --max_length",
    "sentences_with_object": "Sentences with an object",
    "sentences_with_graph": "Sentences with a scene graph",
    "stop_pieces": "Tokens that are stop words or punctuation",
    **{f"{name}_pieces": f"Tokens of {name} words" for name in WORD_CLASSES if name != "stop"},
    "rated_words": "Concreteness coverage, all words",
    "rated_content_words": "Concreteness coverage, content words",
}
MASKING_LABELS = {
    "unmasked_sentences": "Sentences left unmasked",
    "rate": "Tokens selected",
    **{f"{name}_share": f"Fraction of the selected: {name}" for name in (*WORD_CLASSES, "grounded", PRONOUN)},
}


def estimate_selection_probabilities(collator: DataCollatorForInformedMasking, row: dict) -> np.ndarray:
    """Return the selection frequency of one sentence's tokens, over `SAMPLE_COUNT` samples."""
    generator = KeyedRandomGenerator.keyed(collator.seed, np.arange(SAMPLE_COUNT))
    return collator.pad([row] * SAMPLE_COUNT).select(collator.strategy.text_rule, generator).mean(axis=0)


def compute_corpus_statistics(
    collator: DataCollatorForInformedMasking, dataset: Dataset
) -> dict[str, dict[str, float]]:
    """Return fractions for the "corpus" itself, then for one sample of the baseline and of the collator's strategy.

    They count only the tokens within `max_length`; the coverage of ratings counts every word.
    """
    rules = {"baseline": PRESETS["baseline"].text_rule, collator.strategy.name: collator.strategy.text_rule}
    masked: dict[str, Counter[str]] = {name: Counter() for name in rules}
    text: Counter[str] = Counter()
    for start in range(0, len(dataset), BATCH_SIZE):
        examples = range(start, min(start + BATCH_SIZE, len(dataset)))
        rows = dataset.__getitems__(list(examples))
        sentences, generator = collator.pad(rows), KeyedRandomGenerator.keyed(collator.seed, examples)
        tokens = sentences.get_token_units()
        for name, rule in rules.items():
            masked[name].update(count_masking(tokens, sentences.select(rule, generator)))
        text.update(
            truncated=int(sentences.is_truncated.sum()), with_object=int(tokens.mark_class("object").any(axis=1).sum())
        )
        text.update(with_graph=sum(row.get("has_scene_graph", False) for row in rows))
        text.update(_count_ratings(rows) if CONCRETENESS in rows[0] else {})

    counts = masked["baseline"]
    fractions = {
        "cut_sentences": (text["truncated"], len(dataset)),
        "sentences_with_object": (text["with_object"], len(dataset)),
        "sentences_with_graph": (text["with_graph"], len(dataset) if "has_scene_graph" in dataset.column_names else 0),
        **{f"{name}_pieces": (counts[name], counts["pieces"]) for name in WORD_CLASSES},
        "rated_words": (text["rated_words"], text["words"]),
        "rated_content_words": (text["rated_content_words"], text["content_words"]),
    }
    corpus = {name: count / total for name, (count, total) in fractions.items() if total}
    return {"corpus": corpus, **{name: summarize_masking(counts) for name, counts in masked.items()}}


def _count_ratings(rows: Rows) -> dict[str, int]:
    is_rated = ~np.isnan(pad([row[CONCRETENESS] for row in rows], np.float32, np.nan))
    tags = pad([row["word_tags"] for row in rows], np.int32, 0)
    is_content = tags & Tag.CONTENT != 0
    masks = {"rated_words": is_rated, "content_words": is_content, "rated_content_words": is_rated & is_content}
    return {
        "words": sum(len(row["word_tags"]) for row in rows),
        **{name: int(mask.sum()) for name, mask in masks.items()},
    }


def build_sentence_preview(collator: DataCollatorForInformedMasking, row: dict[str, Any], samples: int) -> Group:
    """Show the words with their classes and selection probabilities, then the model's input in several epochs."""
    word_ids = collator.pad([row]).get_token_column("word_ids", -1)[0]
    probabilities = estimate_selection_probabilities(collator, row)
    scores = [name for name in dict.fromkeys((CONCRETENESS, collator.strategy.score_column)) if name and name in row]
    lines: list[list[str | Text]] = []
    for word, (start, end, tags) in enumerate(
        zip(row["word_starts"], row["word_ends"], row["word_tags"], strict=True)
    ):
        classes = [name for name in COLORS if tags & Tag[name.upper()]]
        probability = probabilities[word_ids == word].max(initial=0)
        rating = ["-" if row[name][word] is None else f"{row[name][word]:.2f}".replace("nan", "-") for name in scores]
        color = COLORS[classes[0]] if classes else ""
        bar = Text(f"{probability:4.0%} {'█' * round(20 * probability)}", color)
        lines.append(
            [Text(escape_control_characters(row["text"][start:end]), color), ", ".join(classes), *rating, bar]
        )
    header = ["Word", "Classes", *(SCORE_LABELS.get(name, name) for name in scores), "Selected"]
    inputs = [(str(epoch), _format_masked_text(collator, {**row, MASK_KEY: (epoch, 0)})) for epoch in range(samples)]
    return Group(
        build_table(f"{collator.strategy.name}: {row['text']}", header, lines),
        build_table(
            "Selected tokens are masked, replaced or kept", ["Epoch", "Input, with «selected» tokens"], inputs
        ),
    )


def _format_masked_text(collator: DataCollatorForInformedMasking, row: dict[str, Any]) -> Text:
    batch = collator([row])
    tokens = map(escape_control_characters, collator.tokenizer.convert_ids_to_tokens(batch["input_ids"][0].tolist()))
    pairs = zip(tokens, batch["labels"][0] != IGNORE_INDEX, strict=True)
    return Text(" ").join(Text(f"«{token}»", "bold red") if selected else Text(token) for token, selected in pairs)


def build_statistics_tables(statistics: Mapping[str, Mapping[str, float]], sentences: int) -> Group:
    corpus, strategies = statistics["corpus"], [name for name in statistics if name != "corpus"]
    text = [[label, format_fraction(corpus[key])] for key, label in CORPUS_LABELS.items() if key in corpus]
    if "rated_words" not in corpus:
        text.append(["Concreteness coverage", "no ratings specified"])
    masking = [
        [label, *(format_fraction(statistics[name].get(key)) for name in strategies)]
        for key, label in MASKING_LABELS.items()
    ]
    return Group(
        build_table(f"{sentences:,} sentences", ["Text", ""], text), build_table("Masking", ["", *strategies], masking)
    )
