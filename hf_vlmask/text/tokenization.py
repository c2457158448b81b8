"""Loading a tokenizer, or training a small one on a corpus."""

import hashlib
import json
import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer, WordPieceTrainer
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..errors import InputError
from ..files import read_json
from .forms import get_language_column
from .marian import convert_marian_tokenizer

logger = logging.getLogger(__name__)

DEFAULT_TOKENIZER = "google-bert/bert-base-uncased"
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
JOINT_SPECIAL_TOKENS = {"mask_token": "<mask>", "eos_token": "</s>", "pad_token": "<pad>"}
JOINT_VOCAB_SIZE = 10_000
MAX_WORD_CHARACTERS = 500  # The time of WordPiece is cubic in this.


def load_tokenizer(name_or_path: str | PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    if isinstance(name_or_path, PreTrainedTokenizerBase):
        return name_or_path
    hint = "Set `tokenizer` to a Hub id, or to a directory that contains tokenizer.json."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load a tokenizer from {name_or_path}. {hint} ({error})") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # The directory has only a model's config.
        raise InputError(f"{name_or_path} has no vocabulary. {hint}")
    return convert_marian_tokenizer(tokenizer) if type(tokenizer).__name__ == "MarianTokenizer" else tokenizer


def serialize_tokenizer(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    """Return the two files of a fast tokenizer, without the paths that it was loaded from."""
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        settings = read_json(Path(directory, "tokenizer_config.json"))
        backend = Path(directory, "tokenizer.json").read_bytes()
    settings = {name: value for name, value in settings.items() if not name.endswith(("_file", "_path", "_dir"))}
    return {"tokenizer.json": backend, "tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def digest_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a short hash of everything that determines a text's token IDs."""
    return hashlib.sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest()[:16]


def train_tokenizer(texts: Sequence[str], vocab_size: int, strip_accents: bool = True) -> PreTrainedTokenizerFast:
    """Train an uncased WordPiece tokenizer. The same texts always produce the same IDs.

    >>> train_tokenizer(["A dog runs", "Dogs run"], vocab_size=100).tokenize("a dog")
    ['a', 'dog']

    Args:
        texts: The training sentences.
        vocab_size: The maximum number of tokens.
        strip_accents: Remove all combining marks, as BERT does. Pass False outside English, where they distinguish
            words. That also supports scripts without spaces, such as Thai.

    Returns:
        The tokenizer.

    Raises:
        InputError: If the characters of `texts` need more than `vocab_size` tokens.
    """
    options = {} if strip_accents else {"strip_accents": False}
    backend = BertTokenizer(**options).backend_tokenizer
    characters = set(backend.normalizer.normalize_str("".join({character for text in texts for character in text})))
    # The trainer would number these in a random order, and it breaks ties between merges by number.
    continuations = [f"##{character}" for character in sorted(characters) if not character.isspace()]
    min_size = len(SPECIAL_TOKENS) + 2 * len(continuations)
    if vocab_size < min_size:
        raise InputError(
            f"This corpus's characters alone need {min_size} ids. Increase `vocab_size` from {vocab_size}."
        )
    first_tokens = [*SPECIAL_TOKENS, *continuations]
    backend.train_from_iterator(
        texts, WordPieceTrainer(vocab_size=vocab_size, special_tokens=first_tokens, show_progress=False)
    )
    tokenizer = BertTokenizer(vocab=backend.get_vocab(with_added_tokens=False), model_max_length=512, **options)
    return tokenizer if strip_accents else _allow_long_words(tokenizer)


def _allow_long_words(tokenizer: BertTokenizer) -> PreTrainedTokenizerFast:
    """Support scripts without spaces. `BertTokenizer` restores its limit of 100 characters whenever it is loaded."""
    backend = tokenizer.backend_tokenizer
    backend.model.max_input_chars_per_word = MAX_WORD_CHARACTERS
    chunks = pre_tokenizers.Split(Regex(f".{{1,{MAX_WORD_CHARACTERS}}}"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), chunks])
    options = {"model_max_length": tokenizer.model_max_length, "model_input_names": tokenizer.model_input_names}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options, **tokenizer.special_tokens_map)


def train_joint_tokenizer(texts: Iterable[str], vocab_size: int = JOINT_VOCAB_SIZE) -> PreTrainedTokenizerFast:
    """Train one byte-level BPE for several languages. It keeps case and accents, and has no unknown token.

    >>> tokenizer = train_joint_tokenizer(["She runs.", "Ela corre."])
    >>> tokenizer.decode(tokenizer.encode("Você é Straße?"))
    '</s>Você é Straße?</s>'

    Args:
        texts: The training sentences of all languages.
        vocab_size: The maximum number of tokens.

    Returns:
        The tokenizer.

    Raises:
        InputError: If `vocab_size` is below the number of bytes and special tokens.
    """
    alphabet, special_tokens = pre_tokenizers.ByteLevel.alphabet(), list(JOINT_SPECIAL_TOKENS.values())
    if vocab_size < (min_size := len(alphabet) + len(special_tokens)):
        raise InputError(f"The bytes alone need {min_size} ids. Increase `vocab_size` from {vocab_size}.")
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace(Regex("(?<=^|</s>) "), "")])
    backend.post_processor = processors.TemplateProcessing(
        "</s> $A </s>", "</s> $A </s> </s> $B </s>", [("</s>", special_tokens.index("</s>"))]
    )
    trainer = BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=special_tokens,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=512,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,
        **JOINT_SPECIAL_TOKENS,
    )


def choose_tokenizer(
    name_or_path: str | None,
    vocab_size: int | None,
    train: Dataset,
    languages: Sequence[str] | None = None,
    strip_accents: bool = True,
) -> PreTrainedTokenizerBase:
    """Load the named tokenizer, or train one of `vocab_size`. With neither: BERT's, or for `languages` a joint one."""
    if vocab_size is None and (name_or_path or not languages):
        return load_tokenizer(name_or_path or DEFAULT_TOKENIZER)
    if name_or_path:
        raise InputError(
            f"`vocab_size` trains a new tokenizer, but {name_or_path} already has one. Omit one of them; "
            "`vocab_size=null` unsets a recipe's."
        )
    logger.info("Training a new tokenizer on the training text.")
    if not languages:
        return train_tokenizer(train.with_format("arrow")["text"].to_pylist(), vocab_size or 0, strip_accents)
    texts = (text for language in languages for text in get_language_column(train, language))
    return train_joint_tokenizer(texts, JOINT_VOCAB_SIZE if vocab_size is None else vocab_size)
