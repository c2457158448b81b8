"""Every preset against `DataCollatorForLanguageModeling`, from rows in memory to a batch of tensors."""

import argparse
import random

import numpy as np
from corpus import load_sentences
from timing import run_benchmark
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from hf_vlmask import DataCollatorForInformedMasking, ImageNeed, Lexicon, add_collocations, annotate
from hf_vlmask.masking import PRESETS, TOKEN_SCORES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captions", help="a captions file (default: synthetic sentences)")
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--batch_size", type=int, nargs="+", default=[256, 32, 2560])
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    tokenizer, sentences = AutoTokenizer.from_pretrained(args.tokenizer), load_sentences(args.captions)
    sentences = sentences.take(min(len(sentences), 10_240))
    ratings = {word: random.uniform(1, 5) for text in sentences["text"] for word in text.lower().split()}  # Synthetic.
    rows = ImageNeed(ratings, 1.0).add_to(annotate(sentences, tokenizer, Lexicon(concreteness=ratings)))
    token_scores = np.random.default_rng(0).random(len(tokenizer), np.float32)  # Synthetic.
    rows = [row | {TOKEN_SCORES: token_scores} for row in add_collocations(rows).to_list()]
    tokenized = [
        dict(tokenizer(row["text"], return_special_tokens_mask=True, return_token_type_ids=False)) for row in rows
    ]

    def build_epoch(collator, examples, size):
        return lambda: [collator(examples[start : start + size]) for start in range(0, len(examples), size)]

    for size in args.batch_size:
        baseline = DataCollatorForLanguageModeling(tokenizer)
        implementations = {
            "stock, given the tokenizer's rows": build_epoch(baseline, tokenized, size),
            **{name: build_epoch(DataCollatorForInformedMasking(tokenizer, name), rows, size) for name in PRESETS},
        }
        run_benchmark(f"Masking, batch {size}", "sentences", len(rows), implementations, args.rounds)


if __name__ == "__main__":
    main()
