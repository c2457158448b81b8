"""LoRA through PEFT. The model keeps its class, and its state dict has merged weights under their usual names."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import InputError, import_optional
from ..models.common.operations import Linear
from .arguments import VlmaskTrainingArguments
from .modules import find_modules, is_trainable, match_modules

ADAPTER_DIRECTORY = "adapter"
ADAPTER_NAME = "default"
PEFT_PREFIX = "base_model.model."
FACTOR_KEYS = (f"lora_A.{ADAPTER_NAME}.weight", f"lora_B.{ADAPTER_NAME}.weight")


class LoraAdapter:
    """Adds LoRA layers to `model`, and freezes all else except its heads and `new_module_patterns`.

    Attributes:
        saves_factors: Whether state dicts also contain the low-rank factors, which a resume needs.
    """

    def __init__(self, model: PreTrainedModel, args: VlmaskTrainingArguments, new_module_patterns: Iterable[str]):
        peft = import_optional("peft")
        if hasattr(model, "peft_config"):
            raise InputError("The model already has adapters. Save it and load it again, or unset `lora_rank`.")
        self.model, self.saves_factors = model, False
        modules = _find_new_modules(model, new_module_patterns)
        modules |= find_modules(model, args.lora_modules_to_save or (), "lora_modules_to_save")
        prefixes = tuple(f"{name}." for name in modules)
        self._saved_modules = {name: module for name, module in modules.items() if not name.startswith(prefixes)}
        saved_parameters = [parameter for module in self._saved_modules.values() for parameter in module.parameters()]
        saved_parameters = [parameter for parameter in saved_parameters if parameter.requires_grad]
        _validate_tied_weights(model, prefixes, set(saved_parameters))
        targets = _find_targets(model, args.lora_target_modules, saved_parameters)
        self.config = peft.LoraConfig(
            r=args.lora_rank, lora_alpha=args.lora_alpha or args.lora_rank, target_modules=targets
        )
        peft.inject_adapter_in_model(self.config, model)
        for parameter in saved_parameters:
            parameter.requires_grad_()
        for layer in map(model.get_submodule, targets):
            layer.register_state_dict_post_hook(lambda *arguments: self._merge_weights(*arguments))
            layer.register_load_state_dict_pre_hook(_split_weights)
        self._targets = targets

    @torch.no_grad()
    def _merge_weights(self, layer: Any, state: dict[str, Tensor], prefix: str, _: Any) -> None:
        for name, _parameter in layer.base_layer.named_parameters():
            state[prefix + name] = state.pop(f"{prefix}base_layer.{name}")
        state[f"{prefix}weight"] = state[f"{prefix}weight"] + layer.get_delta_weight(ADAPTER_NAME)
        for key in () if self.saves_factors else FACTOR_KEYS:
            del state[prefix + key]

    def save(self, output_directory: Path) -> None:
        """Write the adapter as `PeftModel.from_pretrained` reads it."""
        names = (f"{target}.{key}" for target in self._targets for key in FACTOR_KEYS)
        state = {name.replace(f".{ADAPTER_NAME}.", "."): self.model.get_parameter(name) for name in names}
        for name, module in self._saved_modules.items():
            state |= module.state_dict(prefix=f"{name}.")
        directory = output_directory / ADAPTER_DIRECTORY
        replace(self.config, modules_to_save=list(self._saved_modules) or None).save_pretrained(str(directory))
        tensors = {PEFT_PREFIX + name: tensor.detach().cpu().clone() for name, tensor in state.items()}
        save_file(tensors, directory / "adapter_model.safetensors", {"format": "pt"})


def _find_new_modules(model: PreTrainedModel, patterns: Iterable[str]) -> dict[str, nn.Module]:
    """A head is a top-level module that shares no weight with the encoder."""
    encoder_weights = set(model.base_model.parameters())
    modules = {name: child for name, child in model.named_children() if encoder_weights.isdisjoint(child.parameters())}
    for pattern in patterns:
        modules |= match_modules(model, pattern)
    return {name: module for name, module in modules.items() if is_trainable(module)}


def _validate_tied_weights(model: nn.Module, saved_prefixes: tuple[str, ...], saved: set[nn.Parameter]) -> None:
    """PEFT loads a saved module as a copy, so a tied weight outside that module would keep its initial value."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in saved and not name.startswith(saved_prefixes):
            raise InputError(
                f"{name} is tied to a weight of `lora_modules_to_save`. Add {name.rpartition('.')[0]} to that list."
            )


def _find_targets(
    model: nn.Module, patterns: Sequence[str] | None, saved_parameters: Iterable[nn.Parameter]
) -> list[str]:
    """Return the trainable linear layers within `patterns`, except the tied ones and those of `saved_parameters`."""
    roots = find_modules(model, patterns, "lora_target_modules").values() if patterns else [model]
    selected = {layer for root in roots for layer in root.modules()}
    use_counts = Counter(
        [*(weight for _, weight in model.named_parameters(remove_duplicate=False)), *saved_parameters]
    )
    targets = [
        name
        for name, layer in model.named_modules()
        if layer in selected and type(layer) in (nn.Linear, Linear)
        if use_counts[layer.weight] == 1 and is_trainable(layer)
    ]
    if not targets:
        raise InputError("LoRA has no trainable linear layer to adapt. Change `lora_target_modules`.")
    return targets


@torch.no_grad()
def _split_weights(layer: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Undo `_merge_weights`. Subtracting the factors' product would round, so the layer keeps its base weight."""
    if f"{prefix}weight" not in state:
        return
    merged, base = state.pop(f"{prefix}weight"), layer.base_layer.weight
    if f"{prefix}bias" in state:
        state[f"{prefix}base_layer.bias"] = state.pop(f"{prefix}bias")
    if prefix + FACTOR_KEYS[0] not in state:
        lora_a, lora_b = map(layer.get_parameter, FACTOR_KEYS)
        state |= {f"{prefix}base_layer.weight": merged, prefix + FACTOR_KEYS[0]: lora_a}
        state[prefix + FACTOR_KEYS[1]] = torch.zeros_like(lora_b)
        return
    lora_a, lora_b = (state[prefix + key].to(base.device) for key in FACTOR_KEYS)
    if not torch.allclose(base + lora_b @ lora_a * layer.scaling[ADAPTER_NAME], merged.to(base.device), 1e-3, 1e-4):
        raise InputError(f"The checkpoint's {prefix}weight has another base weight or `lora_alpha`. Use its settings.")
    state[f"{prefix}base_layer.weight"] = base
