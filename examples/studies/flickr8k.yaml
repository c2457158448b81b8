# The strategies of Bitton et al. with a small LXMERT on DETR's regions. The training is too short to converge.
# docs/results.md has the commands that prepare the data, under "Smaller experiments".
title: Flickr8k
dataset: data/
seeds: [0, 1, 2]
data_fractions: [0.25, 1]

pretrain:
  recipe: ../configs/lxmert_flickr8k_small.yaml
  max_length: 20  # As in the paper.
  max_eval_samples: 200
strategies:
  baseline:
  no_pretraining: {strategy: baseline, do_train: false, config_overrides: {initializer_range: 0.09}}
  uniform_40: {strategy: baseline, mask_rate: 0.4}
  whole_word_40: {strategy: whole_word, mask_rate: 0.4}
  random_word:
  content_words:
  objects:
  top_concrete:
  image_need: {image_need_from: {strategy: baseline, max_sentences: 5000}}
  content_heavy:

tasks:
  retrieval:
    recipe: ../configs/retrieval_flickr8k_small.yaml
    max_length: 20
    max_steps: 800
    learning_rate: 5.0e-4
    max_eval_samples: 50
probes:
  delta-image-loss: {without: removed, max_sentences: 1500}
  prompts:
