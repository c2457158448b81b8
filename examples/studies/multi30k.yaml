# The strategies of Sato et al. with a small VTLM, Portuguese to English. docs/results.md has the commands and the scores.
title: Multi30k, Portuguese to English
dataset: pairs/
seeds: [0, 1, 2]

pretrain:
  recipe: ../configs/vtlm_multi30k_small.yaml
  mask_rate: null  # The paper's 15%.
strategies:
  baseline:
  people:
  pronouns:
  people_pronouns:
  people_67: {strategy: people, mask_share: 2/3}
  text_only: {strategy: baseline, config_overrides: {text_only: true}}
  from_scratch: {strategy: baseline, do_train: false, finetune: {max_steps: 5000}}  # As long as both stages.

tasks:
  translation:
    recipe: ../configs/translation_multi30k_small.yaml
    max_steps: 2500
    scores: [bleu, chrf, meteor_no_synonyms, pronoun_accuracy]
