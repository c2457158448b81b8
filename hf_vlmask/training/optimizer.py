"""Changes to the optimizer that `Trainer` creates."""

from collections.abc import Container, Iterable
from typing import Any

import torch

from ..errors import InputError

STEPS_PAST_BIAS_CORRECTION = 2.0**23


def skip_bias_correction(optimizer: torch.optim.Optimizer) -> None:
    """Turn torch's AdamW, fused or not, into BertAdam: start at a step count where the bias correction is 1."""
    if not isinstance(optimizer, torch.optim.AdamW):
        raise InputError("`bert_adam` changes torch's AdamW. Use it with `optim=adamw_torch_fused` or adamw_torch.")
    for group in optimizer.param_groups:
        for weight in group["params"]:
            step = torch.tensor(STEPS_PAST_BIAS_CORRECTION, device=weight.device if group["fused"] else "cpu")
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": step, **moments}


def set_module_learning_rates(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module, rates: Iterable[tuple[str, float]]
) -> None:
    for name, rate in rates:
        move_to_new_groups(optimizer, set(model.get_submodule(name).parameters()), lr=rate)


def move_to_new_groups(optimizer: torch.optim.Optimizer, parameters: Container[torch.Tensor], **options: Any) -> None:
    """Set `options` for `parameters`, which keep the other options of their groups."""
    for group in list(optimizer.param_groups):
        if moved := [parameter for parameter in group["params"] if parameter in parameters]:
            group["params"] = [parameter for parameter in group["params"] if parameter not in parameters]
            optimizer.add_param_group(group | options | {"params": moved})
