"""The accuracy of pretrained models on one masked noun per caption, with the right image and with a wrong one.

The masks are those of the `noun` scores that a run reports for its validation split.
"""

import argparse

import numpy as np
import torch

from hf_vlmask.analysis.probes import MaskedModel, ProbeData
from hf_vlmask.analysis.probes.batch_reader import ProbeBatchReader
from hf_vlmask.analysis.probes.data import ImageAblation
from hf_vlmask.masking import KeyedRandomGenerator
from hf_vlmask.training.evaluation import EVALUATION_MASKS, SEED


def score_nouns(model, data):
    """Return the `[views, 2, tokens]` top-1 and top-5 hits, and whether each token is a whole noun."""
    reader, hits, is_whole_word = ProbeBatchReader(model, data), [], []
    ablation = ImageAblation(data, reader.store, "swapped", SEED)
    for batch in reader.iterate_batches("Nouns"):
        generator = KeyedRandomGenerator.keyed(SEED, np.zeros_like(batch.example_indices), batch.example_indices)
        selected = batch.sentences.select(EVALUATION_MASKS["sentence"]["noun"], generator)
        views = ablation.build_views(batch.image_ids, np.arange(len(batch.rows)))[: 2 if reader.store else 1]
        predictions = model.predict_masked_tokens(batch.inputs, selected, reader.store, views)
        matches = [view.top_ids == batch.inputs["input_ids"][selected][:, None] for view in predictions]
        hits.append([[match[:, 0], match.any(axis=1)] for match in matches])
        token_counts = selected.sum(axis=1)
        is_whole_word.append(token_counts.repeat(token_counts) == 1)
    return np.concatenate(hits, axis=2), np.concatenate(is_whole_word)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", help="directories or Hub IDs")
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    data = ProbeData.load(args.dataset, args.split)
    for name in args.models:
        with torch.inference_mode():
            hits, is_whole_word = score_nouns(MaskedModel.from_pretrained(name), data)
        for unit, selected in (("single-token nouns", hits[:, :, is_whole_word]), ("tokens of all nouns", hits)):
            for view, (top_1, top_5) in zip(("", ", wrong image"), selected.mean(axis=2), strict=False):
                print(f"{name}{view}, {selected.shape[2]:,} {unit}: top-1 {top_1:.1%}, top-5 {top_5:.1%}", flush=True)


if __name__ == "__main__":
    main()
