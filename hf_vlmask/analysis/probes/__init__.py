"""Probes of whether a model uses the image. Each returns a result, and saves it to `output_dir` if that is set."""

from .contrastive import ContrastivePairs
from .data import ProbeData
from .degraded import degraded_source
from .delta import delta_image_loss
from .masked_model import MaskedModel
from .prompts import prompt_objects
from .swapped import swapped_images
from .tagging import tagging_accuracy
from .word_classes import word_classes
