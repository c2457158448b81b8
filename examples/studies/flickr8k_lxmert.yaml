# Masking strategies for a small LXMERT that is trained from scratch. docs/results.md has the commands and the scores.
title: Flickr8k, LXMERT
dataset: grid/
seeds: [0, 1, 2]
data_fractions:
  0.1: {max_steps: 400}
  0.25: {max_steps: 900}
  1: {max_steps: 2400}

pretrain:
  model_size: small
  vocab_size: 4000
  losses: [mlm]
  config_overrides: {intermediate_size: 256, x_layers: 1, initializer_range: 0.06, attention_probs_dropout_prob: 0.0}
  per_device_train_batch_size: 128
  train_sampling_strategy: group_by_length
  muon: true
  learning_rate: 6.0e-3
  weight_decay: 0.1
  max_eval_samples: 2000
strategies:
  baseline:
  baseline_long: {strategy: baseline, max_steps: 800}  # Twice as long as the others at 10%.
  uniform_40: {strategy: baseline, mask_rate: 0.4}
  uniform_60: {strategy: baseline, mask_rate: 0.6}
  variable_rate:
  content_heavy:
  adaptive:
  objects:
  pmi:
  text_only:
    strategy: baseline
    mask_rate: 0.4
    config_overrides: {text_only: true}
    finetune: {config_overrides: {text_only: false}}
  no_pretraining: {strategy: baseline, do_train: false, finetune: {max_steps: 420}}  # As long as both stages at 10%.

tasks:
  retrieval:
    data_fraction: 0.1  # Only the pretraining data varies.
    scores: [image_recall@10, image_recall@1, text_recall@1]
    num_candidates: all
    num_negatives: 1
    per_device_train_batch_size: 128
    max_steps: 120
    muon: true
    learning_rate: 3.0e-3
    weight_decay: 0.1
    eval_strategy: "no"
    max_eval_samples: 50
probes:
  delta-image-loss: {max_sentences: 500}
