"""Adds the word scores that a run's strategy reads to its training data."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from ..errors import InputError
from ..masking import COLLOCATIONS, CONCRETENESS, IMAGE_NEED, MaskingStrategy, Weighted
from ..preparation import select_image_fraction
from ..preparation.run_data import RunData
from ..preparation.subsets import list_image_ids, sample_rows
from ..settings import PretrainSettings
from ..text import ImageNeed, add_collocations, get_arrow_column
from ..text.image_need import read_probe_table

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 5000
MIN_COVERAGE = 0.25
Data = TypeVar("Data", bound=RunData)


def with_word_scores(data: Data, settings: PretrainSettings, strategy: MaskingStrategy) -> Data:
    """Add the scores that `strategy` needs. If it needs none, drop the score columns, which slow down collation."""
    if strategy.score_column and data.stream:
        raise InputError(f"A stream has no word scores, which the strategy {strategy.name!r} needs. Choose another.")
    if strategy.score_column == COLLOCATIONS:
        data = replace(data, train=add_collocations(data.train))
        fraction = np.concatenate([*_iterate_scores(data.train, COLLOCATIONS)]).mean()
        logger.info(f"{fraction:.0%} of the training words continue a collocation.")
    if strategy.score_column:
        return _with_image_need(data, settings)
    unused = {CONCRETENESS, IMAGE_NEED, "word_order"}.intersection(data.train.column_names)
    return replace(data, train=data.train.remove_columns(sorted(unused)))


def _with_image_need(data: Data, settings: PretrainSettings) -> Data:
    """Add the column for `settings.image_need`, after checking its coverage and that it has no held-out data."""
    if not (probe := settings.image_need):
        return data
    image_need, splits = ImageNeed.load(probe), data.prepared.splits
    trained_on = select_image_fraction(splits["train"], settings.data_fraction, settings.subset_seed)
    if data.prepared.features is None:  # Pairs without images have synthetic IDs, so compare their text.
        batches = read_probe_table(probe, ["sent"])
        sentences = (text for batch in batches for text in batch["sent"].unique().to_pylist())
        measured = {"\n".join(sorted(text.split("\n"))) for text in sentences}
        list_keys, unit_name = _list_pair_texts, "pairs"
    else:
        measured, list_keys, unit_name = set(image_need.images), list_image_ids, "images"
    untrained = measured.difference(list_keys(trained_on))
    for split, rows in splits.items():
        if leaked := untrained.intersection(list_keys(rows)):
            location = "outside this run's `data_fraction`" if split == "train" else f"in this data's {split} split"
            raise InputError(
                f"{probe} was measured on {len(leaked):,} {unit_name} {location}, such as {min(leaked)!r:.80}. "
                "Probe again, with this run's `dataset`, `data_fraction` and `subset_seed`."
            )
    coverage = image_need.coverage(sample_rows(data.train, SAMPLE_SIZE))
    message = f"{probe} has {coverage:.0%} of the training words"
    if coverage < MIN_COVERAGE:
        raise InputError(f"{message}, so masks would be nearly uniform. Probe more of this data, in its text form.")
    logger.info(f"{message}. The others get the mean score, {image_need.unseen:.3f}.")
    return replace(data, train=image_need.add_to(data.train))


def check_scores(strategy: MaskingStrategy, data: RunData) -> dict[str, Any]:
    """Validate the score column, and return its digest. The data's record already identifies concreteness."""
    if (name := strategy.score_column) is None or name == CONCRETENESS:
        return {}
    lengths = (get_arrow_column(data.train, column, pc.list_value_length) for column in (name, "word_tags"))
    if (row := pc.index(pc.equal(*lengths).fill_null(False), False).as_py()) >= 0:
        raise InputError(f"In training row {row}, the column {name!r} does not have one number for each word.")
    is_positive = any((scores > 0).any() for scores in _iterate_scores(data.train, name))
    if isinstance(strategy.text_rule, Weighted) and not is_positive:
        raise InputError(f"No score in {name!r} is above 0, so no word would be masked. Shift or correct the scores.")
    return {"word_scores": f"{name} ({digest_scores(data.train, name)})"}


def digest_scores(rows: Dataset, name: str) -> str:
    digest = xxhash.xxh64()
    for scores in _iterate_scores(rows, name):
        digest.update(scores.data)
    return digest.hexdigest()


def _iterate_scores(rows: Dataset, name: str) -> Iterator[np.ndarray]:
    for chunk in get_arrow_column(rows, name).chunks:
        yield pc.list_flatten(chunk).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def _list_pair_texts(rows: Dataset) -> list[str]:
    return ["\n".join(sorted(pair.values())) for pair in get_arrow_column(rows, "translation").to_pylist()]
