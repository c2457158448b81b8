from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate import skip_first_batches
from datasets import Dataset

from hf_vlmask.processes import Processes
from hf_vlmask.training.sampling import (
    EpochIndexedDataset,
    EpochLoader,
    EpochSampler,
    TokenBudgetSampler,
    prefetch_batches,
)


@pytest.mark.parametrize("sentences_per_image", [1, 3])
def test_epoch_visits_each_example_once_in_new_order(sentences_per_image):
    images = np.random.default_rng(0).permutation(np.arange(120) // 6)
    sampler = EpochSampler(images, seed=0, batch_size=7, sentences_per_image=sentences_per_image)
    first = [example for batch in sampler for _, example in batch]
    sampler.set_epoch(1)
    second = [key for batch in sampler for key in batch]
    assert sorted(second) == [(1, example) for example in range(120)]
    assert [example for _, example in second] != first
    groups = images[first].reshape(-1, sentences_per_image)
    assert (groups == groups[:, :1]).all()


def test_batches_have_similar_lengths():
    lengths = np.random.default_rng(0).integers(5, 100, 1003)
    order = EpochSampler(np.arange(1003), seed=0, lengths=lengths, batch_size=8).compute_order(0)
    assert sorted(order) == list(range(1003))
    batches = lengths[order[:1000]].reshape(-1, 8)
    assert batches.sum() / (8 * batches.max(1).sum()) > 0.95
    assert abs(np.corrcoef(batches.mean(1), np.arange(125))[0, 1]) < 0.3


@pytest.mark.parametrize("seed", range(40))
def test_step_examples_are_independent_of_ranks_and_accumulation(seed):
    rng = np.random.default_rng(seed)
    size, (batch_size, accumulation, world_size) = rng.integers(64, 200), rng.integers(1, 5, 3).tolist()
    options = {"images": rng.integers(30, size=size), "seed": seed, "epoch": 2, "drop_last": seed % 2 == 1}
    options |= [{}, {"lengths": rng.integers(50, size=size)}, {"sentences_per_image": 3}][seed % 3]
    expected = [
        batch.examples.tolist() for batch in EpochSampler(batch_size=batch_size * accumulation * world_size, **options)
    ]
    options |= {"batch_size": batch_size, "accumulation": accumulation}
    samplers = [EpochSampler(processes=Processes(rank, world_size), **options) for rank in range(world_size)]
    rounds = list(zip(*samplers, strict=True))
    steps = [rounds[first : first + accumulation] for first in range(0, len(samplers[0]), accumulation)]
    assert [[example for batches in step for batch in batches for _, example in batch] for step in steps] == expected
    assert samplers[-1].get_step_examples(3 * len(expected)).tolist() == expected[-1]


def test_resume_reads_no_earlier_row():
    read_rows = []
    rows = Dataset.from_dict({"row": range(1000)}).with_transform(lambda rows: read_rows.extend(rows["row"]) or rows)
    sampler = EpochSampler(np.arange(1000), seed=0, batch_size=10)
    loader = skip_first_batches(EpochLoader(EpochIndexedDataset(rows), batch_sampler=sampler, collate_fn=list), 98)
    assert len(list(loader)) == 2
    assert read_rows == sampler.compute_order(0)[980:].tolist()


def get_label_mask(batch):
    inputs = batch["packed_batch"].load("cpu")
    packing = inputs.text.stream.packing
    is_label = torch.zeros(packing.row_count, 1).index_fill(0, inputs.word_targets.rows, 1)
    return packing.restore(is_label)[:, :, 0].bool()


def test_masks_depend_on_epoch_but_not_on_workers(run):
    masks = {}
    for workers, flags in ((0, []), (2, ["--dataloader_persistent_workers"])):
        flags += ["--dataloader_num_workers", workers, "--data_fraction", 0.1, "--losses", "mlm", "--mask_rate", 0.5]
        loader = run(str(workers), *flags, "--do_train", False)[0].get_train_dataloader()
        for epoch in range(2):
            loader.set_epoch(epoch)
            labels = torch.nn.utils.rnn.pad_sequence([row for batch in loader for row in get_label_mask(batch)])
            masks[workers, epoch] = labels.T[loader.batch_sampler.compute_order(epoch).argsort()]
    assert masks[0, 0].equal(masks[2, 0])
    assert masks[0, 1].equal(masks[2, 1])
    assert (masks[2, 0] != masks[2, 1]).any(1).float().mean() > 0.9


def test_prefetch_preserves_order_and_stops_at_deadline(monkeypatch):
    collated = []
    monkeypatch.setattr("hf_vlmask.training.sampling.time", SimpleNamespace(monotonic=lambda: 0.004 * len(collated)))
    batches = prefetch_batches(collated.append(number) or number for number in range(10))
    assert (next(batches), collated) == (0, [0, 1, 2, 3])
    assert list(batches) == list(range(1, 10))


@pytest.mark.parametrize("seed", range(10))
def test_token_budget_batches_are_nearly_full_and_cover_each_epoch_once(seed):
    rng, budget = np.random.default_rng(seed), 200
    lengths, (accumulation, world_size) = np.append(rng.integers(3, 30, 2000), 500), rng.integers(1, 3, 2).tolist()
    options = {"images": np.arange(2001), "seed": seed, "batch_size": budget, "lengths": lengths}
    orders = []
    for epoch in (0, 1):
        samplers = [
            TokenBudgetSampler(
                accumulation=accumulation, processes=Processes(rank, world_size), epoch=epoch, **options
            )
            for rank in range(world_size)
        ]
        batches = [batch.examples for batches in zip(*samplers, strict=True) for batch in batches]
        assert len(batches) == world_size * len(samplers[0])
        assert all(len(batch) <= 1 or len(batch) * lengths[batch].max() <= budget for batch in batches)
        assert lengths.sum() / len(batches) > 0.85 * budget
        first_step = np.concatenate(batches[: accumulation * world_size])
        assert sorted(first_step) == sorted(samplers[0].get_step_examples(epoch * samplers[0].steps_in_epoch + 1))
        orders.append(np.concatenate(batches).tolist())
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(2001))
    assert orders[0] != orders[1]
