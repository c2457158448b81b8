"""The tables of the probes."""

from collections.abc import Callable, Iterator

from ..probes.delta import FEWEST_USES
from .base import Result, Table, format_fraction, shorten_name

ABLATION_LABELS = {"removed": "the image removed", "zeroed": "zeroed features", "swapped": "another image"}
CURVE_LABELS = {
    "image": "With the image",
    "swapped": "With another image",
    "removed": "With the image removed",
    "commonest": "Always the most frequent objects",
}
RANKS_SHOWN = (1, 5, 10)
WORDS_SHOWN = 12


def _format_with_interval(row: Result, name: str, style: str = ".2f") -> list[str]:
    interval = row[f"{name}_interval"]
    return [f"{row[name]:{style}}", " to ".join(f"{bound:{style}}" for bound in interval) if interval else "-"]


def _format_count(row: Result) -> list[str]:
    return [row["name"], f"{row['count']:,}"]


def _format_both_views(row: Result, name: str, style: str) -> str:
    return " / ".join(f"{row[f'{name}_{view}_image']:{style}}" for view in ("with", "without"))


def _build_delta_tables(result: Result) -> Iterator[Table]:
    unit, header = "Words" if result["settings"]["unit"] == "word" else "Tokens", ["Δ", "95% interval"]
    rows = [
        [*_format_count(entry), *_format_with_interval(entry, "gap"), _format_both_views(entry, "top5", ".0%")]
        for entry in result["classes"]
    ]
    note = f"Δ is the loss with {ABLATION_LABELS[result['settings']['without']]}, minus that with the image, in nats."
    yield Table("Δ image loss by class", ["Class", unit, *header, "Top-5 with / without"], rows, note)
    note = f"Of the words with {FEWEST_USES} uses or more."
    for title, name in (("highest", "neediest_words"), ("lowest", "least_needy_words")):
        rows = [[*_format_count(entry), *_format_with_interval(entry, "gap")] for entry in result[name]]
        yield Table(f"Words with the {title} Δ", ["Word", "Uses", *header], rows[:WORDS_SHOWN], note)


def _build_word_class_tables(result: Result) -> Iterator[Table]:
    note = f"Pairs of numbers are with the image / with {ABLATION_LABELS[result['settings']['without']]}."
    for model in result["models"]:
        rows = [
            [
                *(*_format_count(entry), _format_both_views(entry, "perplexity", ",.1f")),
                *(_format_both_views(entry, "top5", ".0%"), *_format_with_interval(entry, "gap")),
            ]
            for entry in model["masks"]
        ]
        header = ["Masks", "Tokens", "exp(loss)", "Top-5", "Δ loss", "95% interval"]
        yield Table(f"Word classes: {shorten_name(model['name'])}", header, rows, note)
    if len(result["models"]) > 1:
        columns = [
            {entry["name"]: _format_both_views(entry, "top5", ".0%") for entry in model["masks"]}
            for model in result["models"]
        ]
        names = dict.fromkeys(name for column in columns for name in column)
        rows = [[name, *(column.get(name, "-") for column in columns)] for name in names]
        header = ["Masks", *(shorten_name(model["name"]) for model in result["models"])]
        yield Table("Top-5 accuracy", header, rows, note)


def _build_prompt_tables(result: Result) -> Iterator[Table]:
    max_k = result["settings"]["max_k"]
    columns = [(name, k) for name in ("precision", "recall") for k in RANKS_SHOWN if k <= max_k]
    for prompt in result["prompts"]:
        rows = [
            [label, *(format_fraction(prompt["curves"][condition][name][k - 1]) for name, k in columns)]
            for condition, label in CURVE_LABELS.items()
            if condition in prompt["curves"]
        ]
        note = f"Precision and recall of the top k predictions, against {result['settings']['against']}."
        yield Table(prompt["prompt"], ["Predictions", *(f"{name[0].upper()}@{k}" for name, k in columns)], rows, note)


def _build_swapped_tables(result: Result) -> Iterator[Table]:
    rows = [
        [
            *(entry["name"], f"{entry['sentences']:,}", f"{entry['right']:.2f}", f"{entry['wrong']:.2f}"),
            f"{min(entry['wrong_by_shuffle']):.2f} to {max(entry['wrong_by_shuffle']):.2f}",
            f"{entry['wrong'] - entry['right']:+.2f}",
        ]
        for entry in result["scores"]
    ]
    note = f"Wrong images: the mean and range over shuffles, of which there were {result['settings']['shuffles']}."
    yield Table("Right and wrong images", ["Score", "Sentences", "Right", "Wrong", "Range", "Change"], rows, note)
    if pairs := result.get("contrastive"):
        rows = [
            [label, *_format_with_interval(pairs, condition, ".1f")]
            for condition, label in (("right", "Right"), ("removed", "Removed"))
        ]
        note = f"How often the correct translation is more probable, on {pairs['count']:,} lines. Random: 50."
        yield Table("Contrastive accuracy", ["Image", "Accuracy", "95% interval"], rows, note)


def _build_degraded_tables(result: Result) -> Iterator[Table]:
    rows = [
        [entry["name"].replace("_", " "), f"{entry['bleu']:.2f}", f"{entry['accuracy']:.1f}"]
        for entry in result["conditions"]
    ]
    words, counts = result["settings"]["words"], result["word_counts"]
    note = (
        f"Masked: {counts['masked']:,} {words if isinstance(words, str) else 'listed words'}. Accuracy is over "
        f"the {counts['scored']:,} that the reference translates, in any inflection."
    )
    yield Table("Degraded sources", ["Condition", "BLEU", "Accuracy"], rows, note)


def _build_tagging_tables(result: Result) -> Iterator[Table]:
    rows = [
        [
            *(entry["name"], f"{entry['tagged']:,}", f"{entry['in_graphs']:,}"),
            *(format_fraction(entry[name]) for name in ("accuracy", "recall", "precision")),
        ]
        for entry in result["classes"]
    ]
    note = "A word's true class comes from its image's scene graph. Accuracy is over all words."
    yield Table(
        "Tags against scene graphs", ["Class", "Tagged", "In graphs", "Accuracy", "Recall", "Precision"], rows, note
    )


PROBE_TABLE_BUILDERS: dict[str, Callable[[Result], Iterator[Table]]] = {
    "delta-image-loss": _build_delta_tables,
    "word-classes": _build_word_class_tables,
    "prompts": _build_prompt_tables,
    "degraded-source": _build_degraded_tables,
    "swapped-images": _build_swapped_tables,
    "tagging": _build_tagging_tables,
}
