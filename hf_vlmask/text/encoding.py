"""Tokenizes users' text: a spelled control token such as `[MASK]` stays text, and `<image>` stays one token."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from .marian import TARGET_BACKEND

CONTROL_ROLES = ("bos", "eos", "cls", "sep", "pad", "mask", "unk")
CONTROL_SPELLING = re.compile(r"\W*(extra_id_\d+|mask|pad|padding)\W*", re.IGNORECASE)
IMAGE_ROLES = ("image", "video", "boi", "eoi")
IMAGE_SPELLING = re.compile(r"[<\[]\S*(image|img|video|vision)\S*[>\]]", re.IGNORECASE)


def get_special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """Return the added special tokens by ID, with the image tokens that were not registered as special."""
    image_tokens = {str(token) for role in IMAGE_ROLES if (token := getattr(tokenizer, f"{role}_token", None))}
    return {
        token_id: token.content
        for token_id, token in tokenizer.added_tokens_decoder.items()
        if token.special or token.content in image_tokens or IMAGE_SPELLING.fullmatch(token.content)
    }


class Tokens(NamedTuple):
    """One text's token IDs, each token's start offset, and whether it is a special token."""

    ids: list[int]
    starts: list[int]
    is_special: list[int]


@dataclass(frozen=True)
class TextEncoder:
    """A fast tokenizer without padding or truncation. It is picklable.

    Args:
        control_ids: The special tokens that text must never produce.
        placeholder_ids: All other special tokens, such as `<image>`.
    """

    serialized_backend: str
    control_ids: frozenset[int]
    placeholder_ids: frozenset[int]

    @classmethod
    def from_tokenizer(cls, tokenizer: PreTrainedTokenizerBase, is_target: bool = False) -> Self:
        """With `is_target`, a Marian tokenizer uses the segmentation of its target language."""
        added = get_special_tokens(tokenizer)
        control_ids = {getattr(tokenizer, f"{role}_token_id") for role in CONTROL_ROLES}
        control_ids |= {index for index, content in added.items() if CONTROL_SPELLING.fullmatch(content)}
        return cls(
            (is_target and tokenizer.init_kwargs.get(TARGET_BACKEND)) or tokenizer.backend_tokenizer.to_str(),
            frozenset(control_ids - {None, tokenizer.unk_token_id}),
            frozenset(added.keys() - control_ids),
        )

    @property
    def cache_key(self) -> tuple[str, list[int], list[int]]:
        return self.serialized_backend, sorted(self.control_ids), sorted(self.placeholder_ids)

    def __call__(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[Tokens]:
        backend = _load_backend(self)
        encodings = backend.encode_batch(texts, add_special_tokens=add_special_tokens)
        return [self._convert_encoding(encoding, backend) for encoding in encodings]

    def _convert_encoding(self, encoding: Encoding, backend: Tokenizer) -> Tokens:
        tokens = Tokens(encoding.ids, [start for start, _ in encoding.offsets], encoding.special_tokens_mask)
        text_ids = {index for index, is_special in zip(tokens.ids, tokens.is_special, strict=True) if not is_special}
        if text_ids.isdisjoint(self.control_ids) and text_ids.isdisjoint(self.placeholder_ids):
            return tokens
        converted = []
        for index, start, is_special in zip(*tokens, strict=True):
            if is_special or index not in self.control_ids:
                converted.append((index, start, int(is_special or index in self.placeholder_ids)))
                continue
            # A SentencePiece or word-level vocabulary contains the control tokens as ordinary entries.
            for offset, character in enumerate(backend.id_to_token(index) or ""):
                converted += [(token.id, start + offset, 0) for token in backend.model.tokenize(character)]
        return Tokens(*([token[field] for token in converted] for field in range(len(tokens))))


@lru_cache(maxsize=2)
def _load_backend(encoder: TextEncoder) -> Tokenizer:
    serialized = encoder.serialized_backend
    if encoder.placeholder_ids:
        settings = json.loads(serialized)
        for token in settings["added_tokens"]:
            token["special"] &= token["id"] not in encoder.placeholder_ids
        serialized = json.dumps(settings)
    backend = Tokenizer.from_str(serialized)
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    return backend


def get_text_encoder(tokenizer: PreTrainedTokenizerBase) -> TextEncoder:
    """Return a cached encoder, for callers that tokenize one sentence at a time."""
    return _build_text_encoder(
        tokenizer, len(tokenizer), tuple(tokenizer.all_special_ids), getattr(tokenizer, "image_token", None)
    )


@lru_cache(maxsize=2)
def _build_text_encoder(tokenizer: PreTrainedTokenizerBase, *cache_key: object) -> TextEncoder:
    return TextEncoder.from_tokenizer(tokenizer)
