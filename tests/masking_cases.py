"""A tagged sentence, and checks of selection frequencies."""

import numpy as np
from scipy import stats
from transformers import BertTokenizer

from hf_vlmask import DataCollatorForInformedMasking
from hf_vlmask.masking import Tag

STOP, CONTENT = Tag.STOP, Tag.CONTENT
OBJECT, ATTRIBUTE, RELATION = CONTENT | Tag.OBJECT, CONTENT | Tag.ATTRIBUTE, CONTENT | Tag.RELATIONSHIP
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ALPHA = 1e-4
WORDS = {  # word: (tokens, tags, concreteness)
    "a": (["a"], STOP, 1.5),
    "brown": (["brown"], ATTRIBUTE, 4.4),
    "dog": (["dog"], OBJECT, 4.8),
    "cat": (["cat"], OBJECT, 4.8),
    "catches": (["catches"], RELATION, 4.1),
    "frisbee": (["fr", "##is", "##bee"], OBJECT, 4.7),
    "on": (["on"], STOP | Tag.RELATIONSHIP, 4.9),
    "zonked": (["zonked"], CONTENT, float("nan")),
    "x": (["x"], 0, float("nan")),
    "☃": (["[UNK]"], OBJECT, 5.0),
}
VOCABULARY = dict.fromkeys(SPECIAL + [token for tokens, *_ in WORDS.values() for token in tokens])

SAMPLE_COUNT = 20_000
TOKENIZER = BertTokenizer(vocab={token: index for index, token in enumerate(VOCABULARY)})
SENTENCE = "a brown dog catches a frisbee on"


def make_row(sentence):
    words = sentence.split()
    return {
        "input_ids": TOKENIZER.encode(sentence),
        "word_ids": [-1, *(index for index, word in enumerate(words) for _ in WORDS[word][0]), -1],
        "word_tags": [WORDS[word][1] for word in words],
        "word_scores": [WORDS[word][2] for word in words],
        "image_need": [len(word) for word in words],
        "collocations": [int(word == "dog") for word in words],
        "token_scores": np.array([len(token) for token in VOCABULARY], np.float32),
        "word_order": [sorted(words).index(word) for word in words],
    }


def select_tokens(strategy, sentence, **options):
    return (collate_sentence(strategy, sentence, **options)["labels"] != -100).numpy()


def assert_frequencies(counts, probabilities):
    counts, probabilities = np.asarray(counts), np.asarray(probabilities) / np.sum(probabilities)
    assert not counts[probabilities == 0].any()
    if np.count_nonzero(probabilities) > 1:
        assert (
            stats.chisquare(counts[probabilities > 0], counts.sum() * probabilities[probabilities > 0]).pvalue > ALPHA
        )


def collate_sentence(strategy, sentence, **options):
    return DataCollatorForInformedMasking(TOKENIZER, strategy, seed=0, **options)([make_row(sentence)] * SAMPLE_COUNT)
