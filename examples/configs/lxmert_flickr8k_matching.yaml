# A small LXMERT that also learns to match captions with images, as the starting checkpoint for retrieval.
strategy: objects
model_size: small
vocab_size: 4000
losses: [mlm, matched]
config_overrides:
  hidden_dropout_prob: 0.0
  attention_probs_dropout_prob: 0.0
  mlm_loss_on_mismatched_pairs: false

per_device_train_batch_size: 64
max_steps: 5000
learning_rate: 1.0e-3
warmup_steps: 0.05
weight_decay: 0.01
