"""The Muon optimizer, against torch's Muon and AdamW."""

import copy

import pytest
import torch

from hf_vlmask import VtlmConfig, VtlmForConditionalGeneration
from hf_vlmask.training.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (1, 5)])
def test_orthogonalize_keeps_singular_vectors_and_moves_singular_values_near_one(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-4, 1, 1e4])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    projected = left.mT @ orthogonalize(matrices) @ right.mT
    values = projected.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(projected, values.diag_embed(), atol=1e-3, rtol=0)
    assert 0.65 < values.min() <= values.max() < 1.25
    assert not orthogonalize(torch.zeros(1, *shape)).any()


def test_updates_equal_those_of_torch_muon_and_adamw():
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 1}
    model = VtlmForConditionalGeneration(VtlmConfig(**sizes, text_only=True))
    initial, reference, options = copy.deepcopy(model), copy.deepcopy(model), {"lr": 0.01, "weight_decay": 0.5}
    weights = dict(reference.named_parameters())
    matrices = {name: weight for name, weight in weights.items() if weight.dim() == 2 and "embeddings" not in name}
    optimizers = [
        Muon(torch.optim.AdamW(model.parameters(), **options), model),
        torch.optim.Muon(matrices.values(), adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW([weight for name, weight in weights.items() if name not in matrices], **options),
    ]
    for _ in range(3):
        for weight, other in zip(model.parameters(), reference.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in model.named_parameters():
        tolerance = 0.06 if name in matrices else 0  # torch orthogonalizes in bfloat16.
        assert (weight - weights[name]).norm() <= tolerance * (weight - initial.get_parameter(name)).norm(), name


@pytest.mark.parametrize("flags", ["--bert_adam", "--optim sgd"])
def test_other_optimizers_are_rejected(flags, vlmask, vtlm_flags, tmp_path):
    assert "--muon needs" in vlmask("finetune", *vtlm_flags(tmp_path, "--muon", *flags.split()), fails=True)
