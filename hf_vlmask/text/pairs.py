"""`annotate_pairs`: a sentence and its translation as one sequence, with the columns that masking needs."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset, DatasetDict, Features, List, Value
from transformers import PreTrainedTokenizerBase

from ..errors import InputError
from ..hardware import count_usable_cores
from ..masking import IMAGE_NEED, Tag
from ..masking.sentences import NO_WORD, UNTAGGED
from .alignment import TOKEN_FEATURES, rank_alphabetically
from .annotation import SENTENCES_PER_PROCESS, TOKENIZER_COLUMNS, has_current_tags, validate_dataset_type
from .columns import cached_map, get_arrow_column, with_columns
from .encoding import TextEncoder
from .forms import PAIR_TEXT, normalize_word, slice_words, to_text_form
from .languages import sample_sentences
from .pronouns import DEFAULT_PRONOUNS, Pronouns, load_pronouns
from .tagging import OPTIONAL_COLUMNS, WORD_COLUMNS, split_words
from .unknown_tokens import report_unknown_tokens, validate_sample

PAIR_FEATURES = {
    name: List(Value("int32")) for name in ("input_ids", "word_ids", *WORD_COLUMNS, "word_order", "english_span")
}
PAIR_FEATURES |= {"source_length": Value("int32"), PAIR_TEXT: Value("string")}
UNTAGGED_VALUES = {"word_scores": float("nan"), "word_pos": -1}
WORD_ANNOTATIONS = (*WORD_COLUMNS, *OPTIONAL_COLUMNS)
SENTENCE_COLUMNS = {"text", IMAGE_NEED, UNTAGGED, *WORD_ANNOTATIONS, *TOKEN_FEATURES, *TOKENIZER_COLUMNS}


def annotate_pairs(
    dataset: Dataset | DatasetDict,
    tokenizer: PreTrainedTokenizerBase,
    languages: Sequence[str],
    pronouns: Pronouns = DEFAULT_PRONOUNS,
    text_form: str = "plain",
    validates: bool = True,
) -> Any:
    """Add the columns that `DataCollatorForVtlm` reads. It needs no spaCy, and the result is cached.

    Args:
        dataset: A `Dataset` with a `translation` column, or a `DatasetDict` of them.
        tokenizer: Any fast tokenizer with an end-of-sentence token.
        languages: The source and target languages.
        pronouns: "gendered", "personal", "inclusive" or "sato"; or by language, a set's name, a file or the words.
        text_form: The form of the pairs, which is also applied to the pronouns, such as "plain".
        validates: Whether to reject a tokenizer that cannot represent the text.

    Returns:
        `dataset` with new columns. `input_ids` are `</s> source </s> </s> target </s>`, of which the first
        `source_length` belong to the source. Words are numbered through both sentences, which are the two lines of
        `pair_text`, and pronouns are tagged in both. If `annotate` has tagged the English as `text`, its word classes
        and scores are kept, and `english_span` is the range of its tokens.

    Raises:
        InputError: If a language is missing, or the tokenizer has no eos token or cannot represent the text.
    """
    if isinstance(dataset, DatasetDict):
        return DatasetDict(
            {
                split: annotate_pairs(rows, tokenizer, languages, pronouns, text_form, validates)
                for split, rows in dataset.items()
            }
        )
    validate_dataset_type(dataset)
    check_languages(dataset, languages)
    if not getattr(tokenizer, "is_fast", False) or tokenizer.eos_token_id is None:
        raise InputError(
            "Pairs need a fast tokenizer with an eos token. Train one with `vocab_size`, or `train_joint_tokenizer`."
        )
    dataset = dataset.with_format(None)
    sample: list[Any] = sample_sentences(dataset, "translation")
    for language in languages if validates else ():
        validate_sample([pair[language] for pair in sample], tokenizer)
    columns, features = ["translation"], Features(PAIR_FEATURES)
    if "en" in languages and _has_english_tags(dataset):
        columns += [name for name in WORD_ANNOTATIONS if name in dataset.column_names]
    features |= {name: feature for name, feature in OPTIONAL_COLUMNS.items() if name in columns}
    settings = {
        "english_columns": columns[1:],
        "encoder": TextEncoder.from_tokenizer(tokenizer),
        "target_encoder": TextEncoder.from_tokenizer(tokenizer, is_target=True),
        "eos": tokenizer.eos_token_id,
        "pronouns": {
            language: sorted(words) for language, words in load_pronouns(pronouns, languages, text_form).items()
        },
        "languages": list(languages),
    }
    added = cached_map(dataset, align_pairs, columns, features, settings, num_proc=1)
    texts, input_ids = get_arrow_column(added, PAIR_TEXT), get_arrow_column(added, "input_ids")
    report_unknown_tokens(texts, input_ids, tokenizer, validates=False)
    return with_columns(dataset, added, SENTENCE_COLUMNS)


def with_text_form(pairs: Dataset, text_form: str, present_form: str = "plain") -> Dataset:
    """Rewrite plain pairs in another form. The English word tags no longer match them, and are dropped."""
    if text_form == present_form:
        return pairs
    if present_form != "plain":
        raise InputError(
            f"The data is in {present_form} form, and cannot become {text_form}. Prepare it without `text_form`."
        )
    features = Features({"translation": pairs.features["translation"]})
    num_proc = min(count_usable_cores(), len(pairs) // (10 * SENTENCES_PER_PROCESS))
    rewritten = cached_map(pairs, rewrite_pairs, ["translation"], features, {"text_form": text_form}, num_proc)
    return with_columns(pairs, rewritten, SENTENCE_COLUMNS)


def check_languages(dataset: Dataset, languages: Sequence[str]) -> None:
    if "translation" not in dataset.column_names:
        raise InputError("The data has no translations. Prepare pairs: vlmask prepare how2, multi30k or parallel.")
    available = dataset.data.schema.field("translation").type.names
    if len(languages) != 2 or len(set(languages).intersection(available)) != 2:
        raise InputError(
            f"The data is in {', '.join(available)}. Choose two of those languages, not {list(languages)}."
        )


def _has_english_tags(dataset: Dataset) -> bool:
    if "text" not in dataset.column_names or UNTAGGED in dataset.column_names or not has_current_tags(dataset, "text"):
        return False
    columns = dataset.with_format("arrow")
    return pc.all(pc.equal(columns["text"], pc.struct_field(columns["translation"], "en"))).as_py()


def rewrite_pairs(pairs: list[dict[str, str]], text_form: str) -> dict[str, list[Any]]:
    return {
        "translation": [{name: to_text_form(text, name, text_form) for name, text in pair.items()} for pair in pairs]
    }


def align_pairs(
    pairs: list[dict[str, str]],
    *english: list[list[Any]],
    english_columns: list[str],
    encoder: TextEncoder,
    target_encoder: TextEncoder,
    eos: int,
    pronouns: Mapping[str, Collection[str]],
    languages: list[str],
) -> dict[str, list[Any]]:
    """Return the columns of `PAIR_FEATURES`. `english` contains the `english_columns` of tagged English text."""
    tagged = dict(zip(english_columns, english, strict=True))
    encodings = [
        encode([pair[name] for pair in pairs], add_special_tokens=False)
        for name, encode in zip(languages, (encoder, target_encoder), strict=True)
    ]
    lists = {language: frozenset(pronouns.get(language, ())) for language in languages}
    optional = [name for name in OPTIONAL_COLUMNS if name in tagged]
    rows = []
    for index, pair in enumerate(pairs):
        row: dict[str, Any] = {name: [] for name in ("input_ids", "word_ids", *WORD_COLUMNS, *optional)}
        row |= {"english_span": [0, 0], PAIR_TEXT: "\n".join(pair[language] for language in languages)}
        spellings: list[str] = []
        for language, encoded, offset in zip(languages, encodings, (0, len(pair[languages[0]]) + 1), strict=True):
            text, tokens, first = pair[language], encoded[index], len(row["input_ids"])
            if tagged and language == "en":
                words = {name: column[index] for name, column in tagged.items()}
                row["english_span"] = [first + 1, first + 1 + len(tokens.ids)]
            else:
                words = {name: column[0] for name, column in split_words([text]).items()}
                words |= {name: [UNTAGGED_VALUES[name]] * len(words["word_tags"]) for name in optional}
            starts, ends, tags = (words[name] for name in WORD_COLUMNS)
            normalized = list(map(normalize_word, slice_words(text, starts, ends)))
            indices = (bisect_right(ends, start) for start in tokens.starts)
            word_ids = (len(spellings) + word if word < len(normalized) else NO_WORD for word in indices)
            row["input_ids"] += [eos, *tokens.ids, eos]
            row["word_ids"] += [NO_WORD, *word_ids, NO_WORD]
            row["word_starts"] += [offset + start for start in starts]
            row["word_ends"] += [offset + end for end in ends]
            row["word_tags"] += [
                _set_pronoun_tag(bits, word in lists[language]) for bits, word in zip(tags, normalized, strict=True)
            ]
            for name in optional:
                row[name] += words[name]
            row.setdefault("source_length", len(row["input_ids"]))
            spellings += normalized
        rows.append(row | {"word_order": rank_alphabetically(spellings)})
    return {name: [row[name] for row in rows] for name in (*PAIR_FEATURES, *optional)}


def _set_pronoun_tag(tags: int, is_pronoun: bool, bit: int = int(Tag.PRONOUN)) -> int:
    return tags | bit if is_pronoun else tags & ~bit
