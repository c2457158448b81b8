"""Retrieval over a whole split, against a full sort and against the stock CLIP and SigLIP."""

import json

import numpy as np
import pytest
import torch
import transformers
from launching import read_result
from PIL import Image

from hf_vlmask import Predictor
from hf_vlmask.models.common.contrastive import compute_contrastive_loss_sum, compute_reranking_loss
from hf_vlmask.tasks import TASKS
from hf_vlmask.tasks.ranking import Embeddings, Ranking

SIZES = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}


def compute_expected_recalls(similarities, logits, is_positive, shortlist_size):
    """Sort each query's candidates in full. The arrays are `[captions, images]`."""
    recalls = {}
    for modality, transpose in (("image", np.asarray), ("text", np.transpose)):
        ranks = []
        for similarity, logit, positives in zip(*map(transpose, (similarities, logits, is_positive)), strict=True):
            order = list(np.argsort(-similarity))
            order[:shortlist_size] = sorted(order[:shortlist_size], key=lambda index: -(similarity + logit)[index])
            ranks.append(positives[order].argmax())
        recalls |= {f"{modality}_recall@{rank}": 100 * np.mean(np.array(ranks) < rank) for rank in (1, 5, 10)}
    return recalls


@pytest.mark.parametrize(("image_count", "shortlist_size"), [(40, 1), (40, 5), (40, 15), (3, 5), (300, 4)])
def test_reranking_equals_a_full_sort_and_scores_each_pair_once(image_count, shortlist_size):
    generator, scored = np.random.default_rng(image_count), []
    image_indices = generator.permutation(3 * image_count) % image_count
    images = generator.normal(size=(image_count, 4))
    captions = images[image_indices] + generator.normal(size=(len(image_indices), 4))
    is_positive = image_indices[:, None] == np.arange(image_count)
    logits = 3 * generator.normal(size=is_positive.shape) + 4 * is_positive - 50

    def score_pairs(rows, columns):
        scored.extend((rows[:, None] * image_count + columns).flatten())
        return logits[rows[:, None], columns]

    ranking = Ranking.from_embeddings(Embeddings(torch.tensor(captions), torch.tensor(images)), shortlist_size)
    actual = ranking.rerank(score_pairs, shortlist_size).compute_recalls(image_indices)
    assert actual == pytest.approx(compute_expected_recalls(captions @ images.T, logits, is_positive, shortlist_size))
    assert len(scored) == len(set(scored))


def test_contrastive_loss_equals_clip_loss_and_ignores_shared_images():
    texts, images = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    logits, labels = texts @ images.T, torch.arange(6)
    expected = sum(torch.nn.functional.cross_entropy(side, labels) for side in (logits, logits.T)) / 2
    torch.testing.assert_close(compute_contrastive_loss_sum(texts, images, labels) / 6, expected)
    assert compute_contrastive_loss_sum(texts, images, torch.zeros(6)) == 0


def test_reranking_loss_uses_the_hardest_negatives_in_both_directions():
    similarities = torch.tensor([[9.0, 1, 2], [8, 0, 0], [3, 9, 0], [4, 0, 9]])  # Texts 0 and 1 share image 0.
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    loss = compute_reranking_loss(lambda *pair: logits[pair], similarities, torch.tensor([0, 0, 1, 2]), 1, 1)
    expected = torch.nn.functional.softplus(torch.stack([logits[0, 2], logits[3, 0]]) - logits[0, 0]).mean()
    torch.testing.assert_close(loss, expected)
    # A batch of one text has no negative text.
    loss = compute_reranking_loss(lambda *pair: logits[pair], similarities[:1], torch.tensor([0]), 1, 2)
    torch.testing.assert_close(loss, -logits[0].log_softmax(0)[0] / 2)


@pytest.mark.parametrize("model_type", ["lxmert_mlm", "vision_text_fusion"])
def test_default_run_learns_embeddings_and_ranks_the_whole_split(model_type, vlmask, toy, tmp_path):
    flags = ["--task", "retrieval", "--max_steps", 100, "--per_device_train_batch_size", 32, "--num_negatives", 1]
    flags += ["--eval_strategy", "no", "--max_eval_samples", 20, "--bf16", False, "--learning_rate", 2e-3]
    settings = {f"text_config.{name}": size for name, size in SIZES.items()}
    if model_type == "lxmert_mlm":
        settings = {"hidden_size": 32, "intermediate_size": 32, "l_layers": 1, "x_layers": 1}
    flags += ["--model_type", model_type, "--dataset", toy.features.parent, "--model_size", "small"]
    vlmask("finetune", *flags, "--config_overrides", json.dumps(settings), "--output_dir", tmp_path)
    assert "reranking the first 5" in read_result(tmp_path)["scored_by"]

    rows = TASKS["retrieval"].select_examples(toy, "test")
    evaluations = [
        Predictor.from_pretrained(tmp_path, toy.open_store(), "cpu", batch_size=size).evaluate(rows)
        for size in (7, 64)
    ]
    assert evaluations[0].predictions == evaluations[1].predictions
    random_recall = 100 / len(set(rows["image_id"]))
    assert evaluations[0].components["contrastive_head"]["image_recall@1"] > 3 * random_recall


@pytest.mark.parametrize("flags", [[], ["--num_candidates", "all"]])
def test_run_without_training_adds_no_random_head(flags, vlmask, pretrain_flags, tmp_path):
    vlmask("finetune", *pretrain_flags(tmp_path, "--task", "retrieval", "--do_train", False, *flags))
    assert "embeddings" not in read_result(tmp_path)["scored_by"]
    assert not json.loads((tmp_path / "config.json").read_text())["has_contrastive_head"]


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_shortlist_model_alone_equals_its_own_logits(model_type, vlmask, toy, toy_dir, toy_images, tmp_path):
    torch.manual_seed(0)
    text_sizes = SIZES | {"vocab_size": len(toy.tokenizer), "max_position_embeddings": 32, "bos_token_id": None}
    text_sizes |= {"eos_token_id": toy.tokenizer.sep_token_id, "pad_token_id": toy.tokenizer.pad_token_id}
    vision_sizes = SIZES | {"image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(model_type, text_config=text_sizes, vision_config=vision_sizes)
    model = transformers.AutoModel.from_config(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor, toy.tokenizer):
        part.save_pretrained(tmp_path / "dual")
    data_flags = ["--dataset", toy_dir, "--images", toy_images]
    flags = ["--task", "retrieval", "--model_type", "vilt", "--model_size", "small", "--do_train", False]
    with torch.enable_grad():
        vlmask("finetune", *flags, *data_flags, "--max_eval_samples", 4, "--output_dir", tmp_path / "run")
    command = ["evaluate", tmp_path / "run", *data_flags, "--shortlist_size", 1]
    assert "has no embeddings" in vlmask(*command, fails=True)
    assert "with a --shortlist_model" in vlmask(*command, "--shortlist_weight", 2, fails=True)
    assert "do not apply to pools" in vlmask(*command, "--num_candidates", 5, fails=True)
    assert "must be a CLIP or SigLIP" in vlmask(*command, "--shortlist_model", tmp_path / "run", fails=True)
    vlmask(*command, "--shortlist_model", tmp_path / "dual", "--output", tmp_path / "scores.json")

    rows = TASKS["retrieval"].select_examples(toy, "test")
    image_ids = np.unique(rows["image_id"][:])
    inputs = processor(
        [Image.open(toy_images / f"{name}.png").convert("RGB") for name in image_ids], return_tensors="pt"
    )
    options = {"padding": "max_length", "max_length": 32, "return_token_type_ids": False, "return_tensors": "pt"}
    logits = model(**inputs, **toy.tokenizer(rows["text"][:], **options)).logits_per_text.numpy()
    result = json.loads((tmp_path / "scores.json").read_text())
    assert [example["prediction"] for example in result["examples"]] == image_ids[logits.argmax(1)].tolist()
    expected = compute_expected_recalls(logits, logits, np.array(rows["image_id"][:])[:, None] == image_ids, 0)
    assert result["components"]["shortlist_model"]["image_recall@5"] == pytest.approx(expected["image_recall@5"])
