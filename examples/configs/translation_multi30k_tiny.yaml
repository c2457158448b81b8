# Multi30k from scratch and without images, with the sizes of Transformer-Tiny (Wu et al. 2021).
# docs/results.md has the commands and the scores.
task: translation
text_form: tokenized
model_size: small
config_overrides:
  text_only: true
  num_hidden_layers: 4
  share_encoder_decoder_embeddings: true
  hidden_dropout_prob: 0.25
  attention_probs_dropout_prob: 0.0
  label_smoothing: 0.1
num_beams: 5
metrics: [bleu, chrf]

max_tokens_per_batch: 8192
max_steps: 4200
muon: true
learning_rate: 6.0e-3
warmup_steps: 200
weight_decay: 0.1
adam_beta2: 0.98
eval_strategy: "no"
save_steps: 100
average_last_checkpoints: 5
