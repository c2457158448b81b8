"""Finds the task prefix or the language codes with which a pretrained translator translates in one direction."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import langcodes
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ...errors import InputError

LANGUAGE_CODE = re.compile(r"[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}")  # As in mBART and in NLLB.
MARIAN_CODE = re.compile(r">>\w+<<")
CODE_ALIASES = {"ko": ["kor_Hang"], "ps": ["pbt_Arab"], "pt_BR": [">>pob<<"]}  # `langcodes` does not match these.
MAX_LANGUAGE_DISTANCE = 9  # From 10, `langcodes` matches different languages that speakers may understand.


def build_prompt_settings(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, languages: Sequence[str], task_prefix: str | None
) -> dict[str, Any]:
    """Return the values of `VisualSeq2SeqConfig` that follow from `languages`, for the translator of `config`."""
    vocabulary, eos = tokenizer.get_vocab(), tokenizer.eos_token_id
    codes = {token: index for token, index in vocabulary.items() if LANGUAGE_CODE.fullmatch(token)}
    prefix, suffix, start = list[int](), [eos], [getattr(config, "decoder_start_token_id", None)]
    if config.model_type in ("mbart", "m2m_100"):
        source, target = (codes[_match_code(language, codes)] for language in languages)
        if type(tokenizer).__name__.startswith("MBartTokenizer"):  # Unlike mBART-50, it has the codes last.
            suffix, start = [eos, source], [target]
        else:
            prefix, start = [source], [eos, target]
    elif config.model_type == "marian":
        _validate_direction(tokenizer, languages)
        if targets := list(filter(MARIAN_CODE.fullmatch, vocabulary)):
            prefix = [vocabulary[_match_code(languages[1], targets)]]
    if task_prefix is not None or config.model_type in ("t5", "mt5"):
        text = _find_task_prefix(config, languages) if task_prefix is None else task_prefix
        prefix += tokenizer.encode(text.strip(), add_special_tokens=False)
    return {
        "source_language": languages[0],
        "target_language": languages[1],
        "source_prefix_ids": prefix,
        "source_suffix_ids": suffix,
        "target_prefix_ids": [tokenizer.pad_token_id if token is None else token for token in start],
        "ignored_token_ids": sorted({eos, *codes.values()}),
    }


def _find_task_prefix(config: PreTrainedConfig, languages: Sequence[str]) -> str:
    tasks = getattr(config, "task_specific_params", None) or {}
    source, target = (re.split("[-_]", language)[0] for language in languages)
    if (task := f"translation_{source}_to_{target}") not in tasks:
        known = ", ".join(name for name in tasks if name.startswith("translation_")) or "none"
        raise InputError(
            f"This T5 has no prefix for {task}. It has: {known}. Change `languages`, or fine-tune it with "
            "`config_overrides=task_prefix=TEXT`."
        )
    return tasks[task]["prefix"]


def _validate_direction(tokenizer: PreTrainedTokenizerBase, languages: Sequence[str]) -> None:
    """A Marian tokenizer records its languages. A name without a two-letter equivalent may be that of a group."""
    recorded = [tokenizer.init_kwargs.get(name) or "" for name in ("source_lang", "target_lang")]
    for expected, actual in zip(map(_get_primary_tag, recorded), map(_get_primary_tag, languages), strict=True):
        if len(expected) == 2 and expected != actual:
            raise InputError(f"This model translates {' to '.join(recorded)}. Change `languages`, or the model.")


def _get_primary_tag(language: str) -> str:
    tag = langcodes.standardize_tag(language, macro=True) if langcodes.tag_is_valid(language) else language
    return tag.partition("-")[0]


def _match_code(language: str, codes: Collection[str]) -> str:
    """
    >>> [_match_code(language, ["deu_Latn", "zho_Hans", "zho_Hant", "arb_Arab"]) for language in ("de", "zh-TW", "ar")]
    ['deu_Latn', 'zho_Hant', 'arb_Arab']
    """
    tags = {re.sub(r"[<>]|_[A-Z]{2}$", "", code): code for code in sorted(codes)}  # mBART's regions are arbitrary.
    name = language.replace("-", "_")
    for code in (name, f">>{name}<<", *CODE_ALIASES.get(name, ())):
        if code in codes:
            return code
    valid_tags = list(filter(langcodes.tag_is_valid, tags))
    tag = langcodes.tag_is_valid(language) and langcodes.closest_supported_match(
        language, valid_tags, MAX_LANGUAGE_DISTANCE
    )
    if not tag:
        examples = ", ".join(sorted(codes)[:5]) or "none"
        raise InputError(f"The model has no code for the language {language!r}. Its codes include: {examples}.")
    return tags[tag]
