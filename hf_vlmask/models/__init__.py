"""The model families. Importing this package registers their classes with the Auto classes."""

import transformers

from .fusion.modeling_vision_text_fusion import (
    VisionTextFusionConfig,
    VisionTextFusionForMaskedLM,
    VisionTextFusionForSequenceClassification,
    VisionTextFusionModel,
)
from .lxmert.classes_lxmert_mlm import (
    LxmertMlmConfig,
    LxmertMlmForImageAndTextRetrieval,
    LxmertMlmForImagesAndTextClassification,
    LxmertMlmForPreTraining,
    LxmertMlmForQuestionAnswering,
    LxmertMlmModel,
)
from .seq2seq.modeling_visual_seq2seq import VisualSeq2SeqConfig, VisualSeq2SeqForConditionalGeneration
from .vtlm.classes_vtlm import VtlmConfig, VtlmForConditionalGeneration, VtlmForPreTraining, VtlmModel

for _config_class in (LxmertMlmConfig, VisionTextFusionConfig, VisualSeq2SeqConfig, VtlmConfig):
    for _auto_name, _name in _config_class.auto_classes.items():
        _key = _config_class.model_type if _auto_name == "AutoConfig" else _config_class
        getattr(transformers, _auto_name).register(_key, globals()[_name], exist_ok=True)
