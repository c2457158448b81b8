# Retrieval on Flickr8k with the small model, in minutes on a CPU.
task: retrieval
num_negatives: 3
num_candidates: 50
config_overrides:
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0

per_device_train_batch_size: 64
max_steps: 1500
learning_rate: 3.0e-4
warmup_steps: 0.05
weight_decay: 0.01
eval_strategy: "no"  # Only at the end, so that the dev captions are not used to select a checkpoint.
