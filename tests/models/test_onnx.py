"""Models that are exported to ONNX give the same logits for other batch sizes and lengths."""

import onnxruntime
import pytest
import torch
from lxmert_cases import make_models
from vtlm_cases import make_model

from hf_vlmask import VisionTextFusionConfig, VisionTextFusionForMaskedLM

SIZES = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}


def make_fusion_model():
    vision_sizes = SIZES | {"image_size": 32, "patch_size": 8}
    return VisionTextFusionForMaskedLM(
        VisionTextFusionConfig(text_config=SIZES | {"vocab_size": 20}, vision_config=vision_sizes)
    )


def make_inputs(config, lengths):
    mask, count = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], len(lengths)
    inputs = {"input_ids": torch.randint(4, 9, mask.shape), "attention_mask": mask.long()}
    if config.visual_feat_dim is None:
        return inputs | {"pixel_values": torch.randn(count, 3, 32, 32)}
    return inputs | {
        "visual_feats": torch.randn(count, 5, config.visual_feat_dim),
        "visual_pos": torch.rand(count, 5, 4),
    }


@torch.no_grad()
@pytest.mark.parametrize(
    "build_model",
    [
        make_fusion_model,
        *(pytest.param(build, marks=pytest.mark.slow) for build in (make_model, lambda: make_models()[0])),
    ],
)
def test_exported_model_gives_the_same_logits(build_model, tmp_path):
    torch.manual_seed(0)
    model = build_model().eval()
    example, dynamic = make_inputs(model.config, [6, 2, 4]), torch.export.Dim.DYNAMIC
    shapes = {name: dict.fromkeys((0, 1) if value.dim() == 2 else (0,), dynamic) for name, value in example.items()}
    torch.onnx.export(model, f=tmp_path / "model.onnx", kwargs=example, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for lengths in ([3, 9], [5]):
        inputs = make_inputs(model.config, lengths)
        actual = torch.tensor(session.run(None, {name: value.numpy() for name, value in inputs.items()})[0])
        is_token = inputs["attention_mask"].bool()
        torch.testing.assert_close(actual[is_token], model(**inputs).logits[is_token], atol=1e-4, rtol=0)
