"""The Muon optimizer (Jordan et al. 2024), with updates scaled to match AdamW's (Liu et al. 2025).

`torch.optim.Muon` accepts only matrices, and orthogonalizes them one by one in bfloat16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .optimizer import move_to_new_groups

MOMENTUM = 0.95
ADAMW_UPDATE_RMS = 0.2
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    """Updates the weights of a model's linear layers with their orthogonalized momentum.

    Args:
        optimizer: Provides each parameter's learning rate and weight decay, and updates all other parameters.
        model: The model. `optimizer` updates its input and output embeddings.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, model: PreTrainedModel) -> None:
        matrices = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)}
        matrices -= {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
        heads = (part.get_output_embeddings() for part in model.modules() if isinstance(part, PreTrainedModel))
        matrices -= {getattr(head, "weight", None) for head in heads}
        move_to_new_groups(optimizer, matrices, muon=True)
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.base_optimizer = optimizer

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"base_optimizer": self.base_optimizer}

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        # `load_state_dict` replaces both attributes, so they are shared at each step.
        self.base_optimizer.state = self.state
        self.base_optimizer.param_groups = [group for group in self.param_groups if not group.get("muon")]
        loss = self.base_optimizer.step(closure)
        for group in filter(lambda group: group.get("muon"), self.param_groups):
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update_matrices(weights, group["lr"], group["weight_decay"])
        return loss

    def _update_matrices(self, weights: list[Any], learning_rate: float, weight_decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
        gradients = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        updates = orthogonalize(torch.stack(gradients).lerp_(torch.stack(momenta), MOMENTUM))  # Nesterov momentum.
        scale = ADAMW_UPDATE_RMS * max(weights[0].shape) ** 0.5
        torch._foreach_mul_(weights, 1 - learning_rate * weight_decay)
        torch._foreach_add_(weights, updates.unbind(), alpha=-learning_rate * scale)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `[count, rows, columns]` near 1, and keep the singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    values = nn.functional.normalize(matrices.flatten(1)).view(matrices.shape)
    values = values.bfloat16() if values.is_cuda else values
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = values @ values.mT
        values = values.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), values, beta=linear)
    return values.to(matrices.dtype).contiguous()
