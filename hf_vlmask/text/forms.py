"""The forms of text: plain, tokenized as in Multi30k's published results, and normalized as by VTLM's scripts."""

import re
import unicodedata
from functools import cache
from typing import Any

import pyarrow.compute as pc
from datasets import Dataset

from ..errors import InputError, import_optional
from .columns import get_arrow_column

TEXT_FORMS = ("plain", "tokenized", "moses")
UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # Each kana or Chinese character counts as a word.
COMBINING = "".join(
    filter(lambda character: unicodedata.category(character)[0] == "M", map(chr, range(0x300, 0x2000)))
)
WORD = re.compile(rf"(?:[^\W{UNSPACED}]|[{COMBINING}])+|\S")  # With accents, and the vowel signs of Indic scripts.
PAIR_TEXT = "pair_text"


def normalize_word(word: str) -> str:
    """Return the spelling by which words are compared."""
    return unicodedata.normalize("NFC", word).lower()


def slice_words(text: str, starts: list[int], ends: list[int]) -> list[str]:
    """Return a sentence's words, as they are written."""
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def get_word_columns(rows: Dataset, text_column: str = "text") -> list[str]:
    """Return the columns that contain the text, and the start and end of each of its words."""
    columns = [PAIR_TEXT if PAIR_TEXT in rows.column_names else text_column, "word_starts", "word_ends"]
    if missing := [name for name in columns if name not in rows.column_names]:
        raise InputError(f"These rows have no {missing[0]!r}. Pass the output of `annotate` or `annotate_pairs`.")
    return columns


def get_language_column(pairs: Dataset, language: str) -> list[str]:
    """Return one language's sentences."""
    return pc.struct_field(get_arrow_column(pairs, "translation"), language).to_pylist()


def to_text_form(text: str, language: str, text_form: str) -> str:
    """Return `text` in one of `TEXT_FORMS`.

    >>> to_text_form("Você não é “rápido”, José!", "pt", "moses")
    'voce nao e " rapido " , jose !'
    >>> to_text_form("Zwei Männer, groß.", "de", "tokenized")
    'zwei männer , groß .'
    """
    if text_form not in TEXT_FORMS:
        raise InputError(f"Unknown text form {text_form!r}. Choose from {', '.join(TEXT_FORMS)}.")
    if text_form == "plain":
        return text
    normalizer, tokenizer = _load_moses(language)
    tokens = tokenizer.tokenize(normalizer.normalize(text), escape=False, return_str=True)
    if text_form == "tokenized":
        return unicodedata.normalize("NFC", tokens.lower())
    return "".join(
        character
        for character in unicodedata.normalize("NFD", tokens.lower())
        if unicodedata.category(character) != "Mn"
    )


@cache
def _load_moses(language: str) -> tuple[Any, Any]:
    moses = import_optional("sacremoses")
    normalizer = moses.MosesPunctNormalizer(language, pre_replace_unicode_punct=True, post_remove_control_chars=True)
    return normalizer, moses.MosesTokenizer(language)
