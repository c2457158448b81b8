# t5-small on masked sources, so that it learns to use the image. docs/seq2seq.md has the commands and scores.
model_name_or_path: google-t5/t5-small
config_overrides:
  text_config.dropout_rate: 0.0
freeze_modules: ["*.shared"]

strategy: whole_word
class_rates: [attribute=0.85, object=0.2]
mask_rate: 0.0
mask_replace_prob: 1.0

per_device_train_batch_size: 16
num_train_epochs: 2
learning_rate: 5.0e-4
module_learning_rates: [visual_embeddings=1e-4]
