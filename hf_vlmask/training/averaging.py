"""Averages the weights of a run's last checkpoints."""

import logging
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import TrainerState, TrainingArguments

from .checkpoints import STATE_FILE, Checkpoint

logger = logging.getLogger(__name__)


def load_average(model: nn.Module, directory: Path, last_step: int, count: int) -> None:
    """Load the mean of the last `count` checkpoints up to `last_step` into `model`."""
    checkpoints = [
        checkpoint
        for checkpoint in Checkpoint.list_in_directory(directory)
        if checkpoint.step <= last_step and (checkpoint.path / STATE_FILE).exists()
    ][-count:]
    steps = ", ".join(str(checkpoint.step) for checkpoint in checkpoints)
    if len(checkpoints) < count:
        logger.warning(f"{directory} has only {len(checkpoints)} of the {count} checkpoints to average.")
    if not checkpoints:
        return
    logger.info(f"The final model is the mean of the checkpoints at steps {steps}.")
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))  # A constant stays exact.
    for path in (path for checkpoint in checkpoints for path in checkpoint.path.glob("model*.safetensors")):
        for name, weight in load_file(path).items():
            sums[name] = sums[name] + weight.double()
    model.load_state_dict({name: total.div_(len(checkpoints)) for name, total in sums.items()}, strict=False)


def get_save_interval(args: TrainingArguments, state: TrainerState) -> int:
    """Return the steps between two scheduled checkpoints."""
    return round(state.global_step / state.epoch) if args.save_strategy == "epoch" else state.save_steps
