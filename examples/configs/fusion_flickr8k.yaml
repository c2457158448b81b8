# DistilBERT and a frozen SigLIP on Flickr8k, within an hour on two cores. docs/fusion.md has the commands and scores.
text_model: distilbert/distilbert-base-uncased
vision_model: google/siglip-base-patch16-224
max_eval_samples: 500
