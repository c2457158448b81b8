"""The masking engine: which units to select, and how to corrupt them, for an entire batch at once."""

from .base import Rule
from .corruption import Corruption
from .counts import count_masking, count_region_masking, summarize_masking
from .randomness import MASK_KEY, PROGRESS, KeyedRandomGenerator
from .rules import OneOf, Quota, Rate, RateByClass, Span, VariableRate
from .scored_rules import Adaptive, Collocations, ScoredRule, TopRanked, Weighted
from .sentences import Sentences, pad
from .strategy import PRESETS, MaskingStrategy
from .units import (
    COLLOCATIONS,
    CONCRETENESS,
    GROUNDED,
    IMAGE_NEED,
    LISTED_CLASSES,
    PERSON,
    PRONOUN,
    TOKEN_SCORES,
    WORD_CLASSES,
    Tag,
    Units,
)
