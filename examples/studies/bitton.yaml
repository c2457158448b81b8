# The full grid of Bitton et al. 2021: 4 strategies by 4 fractions, each fine-tuned on 3 tasks.
# It needs LXMERT's released data and a GPU. docs/papers.md has the commands that prepare the data.
title: Bitton et al. 2021
dataset: corpus/
seeds: [0, 1, 2]
data_fractions:
  0.1: {per_device_train_batch_size: 64}
  0.2: {per_device_train_batch_size: 64}
  0.5: {per_device_train_batch_size: 100}
  1: {per_device_train_batch_size: 256}

pretrain:
  recipe: ../configs/lxmert_bitton.yaml
strategies: [baseline, objects, content_words, top_concrete]

tasks:
  vqa: {recipe: ../configs/vqa_bitton.yaml, dataset: vqa/, split: validation}  # minival
  gqa: {recipe: ../configs/gqa_bitton.yaml, dataset: gqa/, split: validation}  # testdev
  nlvr2: {recipe: ../configs/nlvr2_bitton.yaml, dataset: nlvr2/, scores: [accuracy, consistency]}  # test-P
probes:
  delta-image-loss: {without: removed, unit: piece, max_sentences: 20000}
  prompts:  # Against the captions' nouns. For the paper's scene graphs, add {scene_graphs: [FILE, ...]}.
