"""Choose what to mask in vision-language pretraining. Importing this package registers its Auto classes."""

from importlib import import_module
from typing import Any

from .errors import InputError
from .startup import pause_gc
from .version import __version__

with pause_gc():
    from .masking import MaskingStrategy
    from .models import (
        LxmertMlmConfig,
        LxmertMlmForImageAndTextRetrieval,
        LxmertMlmForImagesAndTextClassification,
        LxmertMlmForPreTraining,
        LxmertMlmForQuestionAnswering,
        LxmertMlmModel,
        VisionTextFusionConfig,
        VisionTextFusionForMaskedLM,
        VisionTextFusionForSequenceClassification,
        VisionTextFusionModel,
        VisualSeq2SeqConfig,
        VisualSeq2SeqForConditionalGeneration,
        VtlmConfig,
        VtlmForConditionalGeneration,
        VtlmForPreTraining,
        VtlmModel,
    )

# Imported on first use, so that loading a model does not wait for `datasets`.
_LAZY = {
    "DataCollatorForImagePairs": "collators",
    "DataCollatorForInformedMasking": "collators",
    "DataCollatorForLxmertMlm": "models.lxmert.collator",
    "DataCollatorForQuestionAnswering": "collators",
    "DataCollatorForRetrieval": "collators",
    "DataCollatorForTranslation": "models.vtlm.translation_collator",
    "DataCollatorForVtlm": "models.vtlm.collator",
    "FeatureStore": "features",
    "ImageNeed": "text",
    "Lexicon": "text",
    "ImageSource": "features",
    "PixelSource": "features",
    "TransformersFamily": "models.native.family",
    "MaskingTrainer": "training",
    "ModelFamily": "models.family",
    "get_model_family": "models.registry",
    "register_model_family": "models.registry",
    "Predictor": "tasks",
    "Translator": "tasks.translator",
    "add_collocations": "text",
    "annotate": "text",
    "annotate_pairs": "text",
    "ground": "text",
    "load_answers": "corpora",
    "load_corpus": "corpora",
    "train_joint_tokenizer": "text",
    "train_tokenizer": "text",
}


__all__ = [*_LAZY, *(name for name in dir() if name.startswith(("InputError", "Lxmert", "Masking", "Vis", "Vtlm")))]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY[name]}", __name__), name)
