"""The input of a rule: words, tokens or regions, with their classes and scores."""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np


class Tag(IntFlag):
    """The classes of a unit. Prepared data stores these bits, so they never change."""

    CONTENT = 1
    STOP = 2  # Stop words and punctuation.
    OBJECT = 4
    ATTRIBUTE = 8
    RELATIONSHIP = 16
    GROUNDED = 32  # Named in the image's scene graph.
    PRONOUN = 64
    PERSON = 128


ANY = "any"
WORD_CLASSES = ("content", "stop", "object", "attribute", "relationship")  # Bitton et al.'s, for English.
LISTED_CLASSES = ("objects", "attributes", "relationships")  # Those that word lists and scene graphs name.
PRONOUN, PERSON = "pronoun", "person"  # Sato et al.'s, for words and for regions.
GROUNDED = "grounded"
CONCRETENESS, IMAGE_NEED = "word_scores", "image_need"  # The score columns that presets read.
COLLOCATIONS = "collocations"  # For each word, 1 if it continues the previous word's collocation.
TOKEN_SCORES = "token_scores"  # In a row: a score for each ID of the vocabulary, or None if they are all equal.
# Universal Dependencies' tags. Prepared data stores positions in this list, so it never changes.
PARTS_OF_SPEECH = "ADJ ADP ADV AUX CCONJ DET INTJ NOUN NUM PART PRON PROPN PUNCT SCONJ SYM VERB X".split()
CLASS_BITS = {name: int(Tag[name.upper()]) for name in (*WORD_CLASSES, GROUNDED, PRONOUN, PERSON)}


@dataclass(frozen=True)
class Units:
    """A batch of maskable units. Every array is `[batch, units]`.

    Args:
        valid: Whether the unit may be selected.
        tags: `Tag` bits.
        scores: A value to rank or weigh by, NaN where there is none.
        order: Breaks ties between scores, higher first.
        words: For tokens, the index of each one's word.
    """

    valid: np.ndarray
    tags: np.ndarray | None = None
    scores: np.ndarray | None = None
    order: np.ndarray | None = None
    words: np.ndarray | None = None

    def mark_class(self, name: str) -> np.ndarray:
        """Return the mask of the valid units of a class: one of `CLASS_BITS`, or "any"."""
        if name == ANY:
            return self.valid
        if self.tags is None:
            raise ValueError(f"These units carry no tags, so none can be selected by the class {name!r}.")
        return self.valid & (self.tags & CLASS_BITS[name] != 0)
