"""`MaskingTrainer` on raw rows, against a plain `Trainer` with `DataCollatorForLanguageModeling` and the processor.

The weights are random and the images synthetic. Both run in one process, so they share the allocator's setting.
Only `MaskingTrainer` groups by length, as `vlmask pretrain` does by default.
"""

import argparse
import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from family_inputs import BaselineInputs, BaselineModel, add_family_options, build_rows, save_checkpoint
from machine import count_operations, profile_operators
from timing import print_report, wait_for_exclusive_use

from hf_vlmask import MaskingTrainer
from hf_vlmask.hardware import disable_malloc_trim, get_loader_worker_count

CPU_WORKLOADS = {
    "vilt": (10, 1),
    "visual_bert": (32, 2),
    "bert": (32, 5),
}  # The batch size and steps of a round.


def collate_baseline(inputs, collator, rows):
    batch = inputs(rows)
    special = [inputs.tokenizer.get_special_tokens_mask(ids, None, True) for ids in batch["input_ids"].tolist()]
    is_special = batch["input_ids"].new_tensor(special).bool()
    if inputs.name == "modernvbert":  # The collator would mask the image's tokens, or draw one as a replacement.
        is_special |= batch["input_ids"] >= inputs.tokenizer.convert_tokens_to_ids("<fake_token_around_image>")
    batch["input_ids"], batch["labels"] = collator.torch_mask_tokens(batch["input_ids"], is_special)
    return batch


class StepTimer(transformers.TrainerCallback):
    """Times a call of `train` from the start of its loop to the end of its last step."""

    def on_epoch_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, args, state, *_, **__):
        if state.global_step == state.max_steps:
            torch.zeros(1, device=args.device).item()  # Waits for a GPU.
            self.seconds = time.perf_counter() - self.start


def time_training(trainer):
    """Each call reads other rows, so no image is cached."""
    trainer.args.data_seed += 1
    trainer.add_callback(timer := StepTimer())
    trainer.train()
    trainer.remove_callback(timer)
    return timer.seconds


def run_family(name, directory, args):
    batch_size, step_count = (args.batch_size, args.steps) if args.batch_size else CPU_WORKLOADS.get(name, (5, 1))
    rows = build_rows(args, max(200, 2 * step_count * batch_size // args.captions_per_image), args.captions_per_image)
    store, checkpoint = save_checkpoint(name, directory, rows, args), directory / "model"
    rows = rows if name not in ("visual_bert", "bert") else rows.remove_columns("image")

    def build_arguments(sampling):
        options = {"max_steps": step_count, "per_device_train_batch_size": batch_size, "data_seed": 0}
        options |= {"use_cpu": args.device == "cpu", "bf16": args.precision == "bf16", "optim": "adamw_torch_fused"}
        options |= {"save_strategy": "no", "remove_unused_columns": False, "logging_nan_inf_filter": False}
        options |= {"dataloader_num_workers": get_loader_worker_count(torch.device(args.device))}
        return transformers.TrainingArguments(directory / "run", train_sampling_strategy=sampling, **options)

    inputs = BaselineInputs(name, checkpoint, store)
    collator = transformers.DataCollatorForLanguageModeling(inputs.tokenizer, random_replace_prob=0.0)
    collate = partial(collate_baseline, inputs, collator)
    trainers = {
        "stock": transformers.Trainer(BaselineModel(name, checkpoint), build_arguments("random"), collate, rows)
    }
    options = {"features": store.directory, "image_column": "name"} if store else {}
    trainers["hf_vlmask"] = MaskingTrainer(
        checkpoint, build_arguments("group_by_length"), None, rows, spacy_model="none", **options
    )
    notes, rates = {}, {key: [] for key in trainers}
    for key, trainer in trainers.items():
        trainer.remove_callback(transformers.ProgressCallback)
        if args.device == "cpu":  # It also warms up.
            operations = count_operations(partial(time_training, trainer)) / (step_count * batch_size)
            notes[key] = {"note": f"{operations / 1e9:.1f} GFLOP a sentence"}
        else:
            time_training(trainer)
    wait_for_exclusive_use()
    for _ in range(args.rounds):
        for key, trainer in trainers.items():
            rates[key].append(step_count * batch_size / time_training(trainer))
    if args.device == "cpu":
        notes["hf_vlmask"]["note"] += f", {profile_operators(partial(time_training, trainers['hf_vlmask']))}"
    title = f"{name}, batch {batch_size}, {args.captions_per_image} captions an image, {args.precision}"
    print_report(title, "sentences", rates, notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_family_options(parser)
    parser.add_argument("--batch_size", type=int, help="(default: one that suits a CPU)")
    parser.add_argument("--steps", type=int, default=50, help="in each round, with --batch_size")
    parser.add_argument("--captions_per_image", type=int, default=5)
    args = parser.parse_args()
    disable_malloc_trim()
    for name in args.families:
        with tempfile.TemporaryDirectory() as directory:
            run_family(name, Path(directory), args)
        gc.collect()


if __name__ == "__main__":
    main()
