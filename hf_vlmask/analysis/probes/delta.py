"""Δ image loss (Bitton et al.): how much each masked word's loss increases without the image."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import InputError
from ...text.image_need import TABLE_FILE, TABLE_VERSION
from .batch_reader import ProbeBatchReader
from .data import ImageAblation, ProbeData, choose_ablation
from .delta_table import SCHEMA, WordScorer
from .masked_model import MaskedModel
from .output import WORDS_FILE, OutputDirectory, stage_probe_directory, summarize_model
from .ranking import ALL_WORDS, MEASURES, GapAggregator, rank_by_gap

EXAMPLE_COUNT = 24
RANKED_WORD_COUNT = 25
FEWEST_USES = 10  # The minimum count of a word in the result's rankings. `words.parquet` has every word.


def delta_image_loss(
    model: MaskedModel,
    data: ProbeData,
    output_dir: OutputDirectory = None,
    *,
    without: str | None = None,
    unit: str = "word",
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Mask each word in turn, and predict it with and without the image. Rank classes and words by the loss gap.

    Args:
        model: The pretrained model.
        data: The sentences to score.
        output_dir: Receives `result.json`, `delta_image_loss.parquet` (a row for each masked word) and
            `words.parquet` (a row for each distinct word). With None, nothing is saved.
        without: "removed" passes no image, "zeroed" keeps the boxes and zeroes the features, and "swapped" passes
            another image of the data, which is the default.
        unit: "word" masks a word's tokens together and averages over them. "piece" masks each token separately, as
            in the paper.
        seed: Selects the swapped images and the examples.
        overwrite: Whether to replace an earlier probe in `output_dir`.

    Returns:
        The content of `result.json`: "metrics", the ranked "classes" and words, and "examples".

    Raises:
        InputError: If an option is invalid, `data` does not match `model`, or `output_dir` cannot be replaced.
    """
    without = choose_ablation(model.family, without)
    settings = {"without": without, "unit": unit}
    result: dict[str, Any] = {"probe": "delta-image-loss", "model": summarize_model(model), "settings": settings}
    with stage_probe_directory(output_dir, overwrite, result) as directory:
        reader, aggregator, examples, skipped_count = ProbeBatchReader(model, data), GapAggregator(), [], 0
        scorer = WordScorer(reader, ImageAblation(data, reader.store, without, seed), unit)
        example_indices = pa.array(
            np.random.default_rng(abs(seed)).permutation(reader.example_indices)[:EXAMPLE_COUNT]
        )
        metadata = {"format_version": str(TABLE_VERSION), "split": data.split, **settings}
        with pq.ParquetWriter(directory / TABLE_FILE, SCHEMA.with_metadata(metadata), compression="zstd") as writer:
            for batch in reader.iterate_batches("Δ image loss"):
                table, image_indices = scorer(batch)
                writer.write_table(table)
                aggregator.add(table, image_indices)
                scored_count = table.group_by(["sentence_index", "word_start"]).aggregate([]).num_rows
                skipped_count += sum(len(row["word_starts"]) for row in batch.rows) - scored_count
                examples += table.filter(pc.is_in(table["sentence_index"], example_indices)).to_pylist()
        classes, words = rank_by_gap(aggregator.class_means), rank_by_gap(aggregator.word_means)
        if not words:
            raise InputError("Every word is truncated or unknown to the tokenizer. Raise `max_length`.")
        _write_words(words, directory / WORDS_FILE, metadata)
        frequent_words = [word for word in words if word["count"] >= FEWEST_USES]
        overall = next(row for row in classes if row["name"] == ALL_WORDS)
        result |= {
            "seed": seed,
            "data": data.build_record(**reader.sizes, **{f"{unit}s": overall["count"]}, skipped_words=skipped_count),
            "metrics": {name: overall[name] for name in MEASURES},
            "classes": classes,
            "neediest_words": frequent_words[:RANKED_WORD_COUNT],
            "least_needy_words": frequent_words[RANKED_WORD_COUNT:][::-1][:RANKED_WORD_COUNT],
            "examples": _group_examples(examples, example_indices.to_pylist(), data),
        }
    return result


def _write_words(words: list[dict[str, Any]], path: Path, metadata: dict[str, str]) -> None:
    columns = {"name": pa.string(), "count": pa.int64(), "images": pa.int64(), "gap": pa.float64()}
    schema = pa.schema(columns | {"gap_interval": pa.list_(pa.float64())})
    table = pa.Table.from_pylist(words, schema).rename_columns({"name": "word"})
    pq.write_table(table.replace_schema_metadata(metadata), path)


def _group_examples(rows: list[dict[str, Any]], order: list[int], data: ProbeData) -> list[dict[str, Any]]:
    """Return each sentence with its words. If tokens were masked separately, a word has its largest loss gap."""
    sentences: dict[int, dict[str, Any]] = {}
    for row in sorted(rows, key=lambda row: row["loss_gap"]):
        index, start, image_id = row["sentence_index"], row["word_start"], row["img_id_with_img"]
        sentence = sentences.setdefault(index, {"image_id": image_id, "text": row["sent"], "words": {}})
        sentence["words"][start] = {
            "start": start,
            "end": start + len(row["word"]),
            "gap": row["loss_gap"],
            "with_image": row["top_5_preds_token_with_img"],
            "without_image": row["top_5_preds_token_false_img"],
        }
    for sentence in sentences.values():
        sentence["words"] = [word for _, word in sorted(sentence["words"].items())]
        sentence["regions"] = data.get_top_regions(sentence["image_id"])
    return [sentences[index] for index in order if index in sentences]
