"""Creates prepared data from a corpus and its features."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict
from transformers import PreTrainedTokenizerBase

from ..corpora import load_corpus
from ..corpora.toy import NUM_IMAGES
from ..corpora.toy_scenes import draw_scenes, write_features
from ..errors import InputError
from ..features import FeatureStore, ImageSource
from ..files import check_contains_only, is_missing_or_empty, read_versioned, stage_directory
from ..text import (
    DEFAULT_SPACY_MODEL,
    Lexicon,
    annotate,
    choose_tokenizer,
    get_arrow_column,
    ground,
    train_tokenizer,
    with_text_form,
)
from ..text.languages import is_same_language
from ..text.tagging import choose_tagger, digest_pipeline
from ..text.unknown_tokens import list_scripts, validate_combining_marks, validate_sample
from .image_reference import COPIED_IMAGES, IMAGE_CHECKSUMS
from .join import join_features
from .prepared import (
    ANSWERS,
    FORMAT_VERSION,
    MANIFEST,
    TOKENIZER,
    PreparedData,
    is_english,
    is_synthetic,
    sample_splits,
)
from .splitting import separate_splits
from .subsets import count_unlabelled, is_question

DEFAULT_VALIDATION_FRACTION = 0.05
ORIGINAL_ID = "original_image_id"
TOY_VOCAB_SIZE = 1000  # More than the corpus needs, so that every word is one token.


def prepare_corpus(
    corpus: DatasetDict,
    store: ImageSource | None,
    output_dir: str | PathLike[str],
    tokenizer: str | None = None,
    vocab_size: int | None = None,
    lexicon: Lexicon | None = None,
    spacy_model: str = DEFAULT_SPACY_MODEL,
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    num_proc: int | None = None,
    overwrite: bool = False,
    text_form: str = "plain",
    answers: list[str] | None = None,
    scene_graphs: Dataset | None = None,
    name: str | None = None,
    language: str | None = None,
) -> PreparedData:
    """Join a corpus with its features, separate its splits, tokenize, annotate and save.

    In pairs, any English text is annotated as `text`, and the first two languages are the source and the target.
    Pairs and the tasks' corpora need no training split, since they may serve only for evaluation.

    Args:
        corpus: The splits of `load_corpus`.
        store: A `FeatureStore`, a `PixelSource`, or None for text without images.
        output_dir: The directory to write.
        tokenizer: A Hub id or directory. By default BERT's, but for pairs a joint BPE trained on the training split.
        vocab_size: Train a tokenizer of this size.
        lexicon: Word lists and ratings.
        spacy_model: The tagging pipeline, or "none".
        validation_fraction: The fraction of training images to hold out, if there is no validation split.
        num_proc: The number of tagging processes.
        overwrite: Replace prepared data in `output_dir`.
        text_form: The form of pairs: "plain", "tokenized" or "moses".
        answers: The answer table, which is saved with the data.
        scene_graphs: They supply the grounded tags, and each word list that `lexicon` does not have.
        name: The corpus's name. How2 holds out entire videos, and NLVR2 entire sets of pairs.
        language: The ISO 639 code of sentences. By default it is identified from a sample of each split.

    Returns:
        The saved data.

    Raises:
        InputError: If `output_dir` is in use, no training row remains, an evaluation split mostly repeats the
            training split, or the tokenizer cannot represent the text.
    """
    output_dir = Path(output_dir)
    if (
        store is not None
        and store.directory.exists()
        and store.directory.resolve().is_relative_to(output_dir.resolve())
    ):
        content = "features" if isinstance(store, FeatureStore) else "images"
        raise InputError(
            f"{output_dir} contains the {content}, which replacing it would delete. Choose another directory."
        )
    with stage_directory(output_dir, partial(_validate_destination, overwrite=overwrite)) as staging_directory:
        options = lexicon, spacy_model, validation_fraction, num_proc, text_form, answers, scene_graphs, name, language
        build_prepared_data(corpus, store, tokenizer, vocab_size, *options).write(staging_directory, output_dir)
    return PreparedData.load(output_dir)


def build_prepared_data(
    corpus: DatasetDict,
    store: ImageSource | None,
    tokenizer: str | PreTrainedTokenizerBase | None = None,
    vocab_size: int | None = None,
    lexicon: Lexicon | None = None,
    spacy_model: str = DEFAULT_SPACY_MODEL,
    validation_fraction: float = DEFAULT_VALIDATION_FRACTION,
    num_proc: int | None = None,
    text_form: str = "plain",
    answers: list[str] | None = None,
    scene_graphs: Dataset | None = None,
    name: str | None = None,
    language: str | None = None,
) -> PreparedData:
    """Run the steps of `prepare_corpus` without saving."""
    lexicon = lexicon or Lexicon()
    if not 0 <= validation_fraction < 1:
        raise InputError(f"`validation_fraction` must be at least 0 and below 1, not {validation_fraction}.")
    if scene_graphs is not None:  # Graphs use the IDs of the text, which the join replaces.
        lexicon = lexicon.with_scene_graphs(scene_graphs)
        corpus = DatasetDict({split: _add_original_ids(rows) for split, rows in corpus.items()})
    splits, join = join_features(corpus, store)
    _validate_training_split(corpus, splits)
    splits, separation = separate_splits(splits, store, validation_fraction, name)
    main_split = "train" if "train" in splits else next(iter(splits))
    record: dict[str, Any] = {"corpus": name, "annotation": {}, "join": join, **separation}
    if answers:
        uncovered_count = _count_uncovered_questions(splits["train"], answers) if "train" in splits else None
        record["answer_table"] = {"size": len(answers), "questions_outside": uncovered_count}
    has_pairs = "text" not in splits[main_split].column_names
    if has_pairs:
        record |= {"languages": corpus[main_split].features["translation"].languages[:2], "text_form": text_form}
        splits = DatasetDict({key: _add_english_text(with_text_form(rows, text_form)) for key, rows in splits.items()})
    if has_text := "text" in splits[main_split].column_names:
        samples = sample_splits(splits, record)
        spacy_model, languages = choose_tagger(samples, spacy_model, lexicon, language)
        language = languages[main_split]
        record |= {} if has_pairs else {"language": language}
    text_tokenizer = choose_tokenizer(
        tokenizer, vocab_size, splits[main_split], record.get("languages"), is_english(record)
    )
    if has_pairs and text_tokenizer.eos_token is None:
        raise InputError(f"{tokenizer} has no eos token, which pairs need. Omit `tokenizer` to train a joint BPE.")
    if has_text:
        is_trained = vocab_size is not None  # Validate before tagging, which can take an hour.
        _validate_tokenizer(text_tokenizer, samples, languages, samples[main_split] if is_trained else [])
        splits = annotate(splits, text_tokenizer, lexicon, spacy_model, "text", num_proc, language, validates=False)
        pipeline = f"{Path(spacy_model).name} ({digest_pipeline(spacy_model)})"
        record["annotation"] = {"spacy": pipeline, **lexicon.record}
    if scene_graphs is not None:
        splits, record["sentences_with_scene_graph"] = _ground_splits(splits, scene_graphs)
        record["annotation"]["scene graphs"] = f"{len(scene_graphs):,} images"
    return PreparedData(splits, text_tokenizer, None, record, answers).with_source(store)


def _validate_tokenizer(
    tokenizer: PreTrainedTokenizerBase,
    samples: dict[str, list[str]],
    languages: dict[str, str],
    training_text: list[str],
) -> None:
    """A tokenizer that was trained on `training_text` may miss some characters of the scripts of that text."""
    for split, sample in samples.items():
        if sample is training_text or not list_scripts(sample) <= list_scripts(training_text):
            validate_sample(sample, tokenizer, split)
        if not is_same_language(languages[split], "en"):
            validate_combining_marks(sample, tokenizer, split)


def _validate_training_split(corpus: DatasetDict, splits: DatasetDict) -> None:
    columns = next(iter(corpus.values())).column_names
    has_pairs, is_task = "text" not in columns, "question_id" in columns
    if "train" not in splits and ("train" in corpus or not (has_pairs or is_task) or not splits):
        hint = "" if has_pairs else ", or pass a file as train=FILE to train on all of it"
        raise InputError(
            f"No training sentence has both text and features; the corpus has the splits {list(corpus)}. "
            f"Add the training images and text{hint}."
        )
    if "train" in splits and (unlabelled := count_unlabelled(splits["train"])):
        raise InputError(
            f"{unlabelled:,} rows of the training split have no label. Add their annotations, or pass their file "
            "as test=FILE."
        )


def prepare_toy(
    output_dir: str | PathLike[str], seed: int = 0, num_images: int = NUM_IMAGES, overwrite: bool = False
) -> PreparedData:
    """Save the toy corpus with its features, and a tokenizer trained on both its languages."""
    output_dir = Path(output_dir)
    with stage_directory(output_dir, partial(_validate_destination, overwrite=overwrite)) as staging_directory:
        corpus = load_corpus("toy", seed=seed, num_images=num_images)
        texts = [text for pair in corpus["train"]["translation"][:] for text in pair.values()]
        tokenizer = train_tokenizer(texts, TOY_VOCAB_SIZE)
        record = {"annotation": {"synthetic": f"toy corpus, seed {seed}"}}
        write_features(draw_scenes(seed, num_images), staging_directory / "features", seed)
        PreparedData(annotate(corpus, tokenizer), tokenizer, output_dir / "features", record).write(
            staging_directory, output_dir
        )
    return PreparedData.load(output_dir)


def _validate_destination(directory: Path, overwrite: bool) -> None:
    if is_missing_or_empty(directory):
        return
    if not (directory / MANIFEST).is_file():
        raise InputError(f"{directory} exists and is not prepared data. Choose a new or empty directory.")
    if not overwrite:
        raise InputError(f"{directory} already contains prepared data. Pass `overwrite` to replace it.")
    record = read_versioned(directory / MANIFEST, FORMAT_VERSION)
    expected_names = {MANIFEST, TOKENIZER, ANSWERS, IMAGE_CHECKSUMS, "dataset_dict.json", *record["splits"]}
    expected_names |= {"features"} if is_synthetic(record) else set()
    expected_names |= {COPIED_IMAGES} if (directory / COPIED_IMAGES / "state.json").is_file() else set()
    check_contains_only(directory, expected_names)


def _add_original_ids(rows: Dataset) -> Dataset:
    return rows.add_column(ORIGINAL_ID, get_arrow_column(rows, "image_id"))


def _add_english_text(pairs: Dataset) -> Dataset:
    translation = get_arrow_column(pairs, "translation")
    return pairs.add_column("text", pc.struct_field(translation, "en")) if "en" in translation.type.names else pairs


def _count_uncovered_questions(rows: Dataset, table: list[str]) -> int:
    """Count the questions that have none of the table's answers."""
    answers = get_arrow_column(rows, "answers")
    is_known = pc.is_in(pc.list_flatten(answers), pa.array(table))
    return int(is_question(rows).sum()) - len(pc.list_parent_indices(answers).filter(is_known).unique())


def _ground_splits(splits: DatasetDict, scene_graphs: Dataset) -> tuple[DatasetDict, int]:
    grounded = {
        split: ground(rows, scene_graphs, ORIGINAL_ID).remove_columns(ORIGINAL_ID) for split, rows in splits.items()
    }
    count = sum(pc.sum(get_arrow_column(rows, "has_scene_graph")).as_py() for rows in grounded.values())
    if not count:
        raise InputError(
            f"No image of the text has a scene graph. The graphs have ids such as {scene_graphs[0]['image_id']!r}. "
            "For COCO's images, add Visual Genome's image_data.json to `scene_graphs`."
        )
    return DatasetDict(grounded), count
