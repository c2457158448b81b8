# Retrieval with DistilBERT and a frozen SigLIP. docs/fusion.md has the commands and scores.
task: retrieval
text_model: distilbert/distilbert-base-uncased
vision_model: google/siglip-base-patch16-224
num_negatives: 1
config_overrides:
  text_config.dropout: 0.0
  reranker_fraction: 0.125
freeze_modules: ["*.distilbert.embeddings", "*.transformer.layer.[01]"]

per_device_train_batch_size: 96
train_sampling_strategy: group_by_length
num_train_epochs: 1
learning_rate: 1.5e-4
module_learning_rates: [contrastive_head=2e-3]
max_eval_samples: 200
eval_strategy: "no"  # Only at the end.
