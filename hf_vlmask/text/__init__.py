"""Word classes and pronouns, their alignment with a tokenizer's tokens, and tokenizer training."""

from .annotation import annotate
from .collocations import add_collocations
from .columns import count_longer_side, count_tokens, get_arrow_column
from .forms import get_language_column, to_text_form
from .grounding import ground
from .image_need import ImageNeed
from .lexicon import Lexicon
from .masked_text import encode_masked_text
from .pairs import annotate_pairs, with_text_form
from .pronouns import load_pronouns, parse_pronouns
from .tagging import DEFAULT_SPACY_MODEL
from .tokenization import (
    DEFAULT_TOKENIZER,
    choose_tokenizer,
    digest_tokenizer,
    load_tokenizer,
    serialize_tokenizer,
    train_joint_tokenizer,
    train_tokenizer,
)
