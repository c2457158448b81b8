"""The fusion family, against the transformers classes that it joins. All checkpoints are tiny and random."""

import json

import datasets
import numpy as np
import pytest
import torch
import transformers
from corpus_cases import write_store
from family_cases import (
    COLORS,
    build_color_dataset,
    build_color_tokenizer,
    encode_color_image,
    save_text_model,
)
from forking import run_ranks
from hub_cases import extract_code_blocks
from launching import finish, read_result, start
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, TrainingArguments

import hf_vlmask.pipelines  # noqa: F401
from hf_vlmask import (
    InputError,
    MaskingTrainer,
    VisionTextFusionForMaskedLM,
    VisionTextFusionForSequenceClassification,
    VisionTextFusionModel,
    get_model_family,
)
from hf_vlmask.analysis.probes import MaskedModel, ProbeData, delta_image_loss
from hf_vlmask.masking import Corruption, MaskingStrategy, Rate
from hf_vlmask.models.fusion import cache, modeling_vision_text_fusion

TEXTS = ["a red box", "this green car is near a tree", "the wall is blue"]
SIZES = {"hidden_size": 24, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
VISION_SIZES = SIZES | {"image_size": 32, "patch_size": 8}
VISION_WEIGHT = "fusion.vision_model.embeddings.patch_embeddings.projection.weight"


def save_vision_model(model_type, directory):
    """Save it as the published checkpoints are: with a text tower, or with a classifier and no pooler."""
    torch.manual_seed(0)
    if model_type in ("siglip", "clip"):
        text_sizes = SIZES | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(model_type, text_config=text_sizes, vision_config=VISION_SIZES)
    else:
        config = transformers.AutoConfig.for_model(model_type, **VISION_SIZES)
    model_class = transformers.AutoModelForImageClassification if model_type == "vit" else transformers.AutoModel
    model = model_class.from_config(config).eval()
    for part in (model, transformers.ViTImageProcessor(size={"height": 32, "width": 32})):
        part.save_pretrained(directory)
    return getattr(model, "vision_model", model.base_model)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """The directories of a vision model and a text model."""
    directory = tmp_path_factory.mktemp("encoders")
    save_vision_model("vit", directory / "vision")
    return directory / "vision", save_text_model("roberta", build_color_tokenizer(), directory / "text")


@pytest.fixture
def encoded_counts(monkeypatch, tmp_path):
    """The size of each batch that reaches the vision encoder, with an empty cache."""
    counts, encode = [], modeling_vision_text_fusion.encode_pixels

    def count_images(model, pixels, grid_size):
        counts.append(len(pixels))
        return encode(model, pixels, grid_size)

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for module in (cache, modeling_vision_text_fusion):
        monkeypatch.setattr(module, "encode_pixels", count_images)
    return counts


def build_trainer(encoders, directory, rows, options=(), **config_values):
    torch.manual_seed(0)
    model = VisionTextFusionForMaskedLM.from_vision_text_pretrained(*encoders, **config_values)
    settings = {"max_steps": 4, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    strategy = MaskingStrategy("colors", Rate(1.0, among="attribute", unit="word"), corruption=Corruption(1.0, 0.0))
    return MaskingTrainer(
        model, TrainingArguments(directory, **settings | dict(options)), None, rows, strategy=strategy
    )


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert"])
def test_text_model_is_unchanged_and_masked_logits_equal_forward(model_type, encoders, tmp_path):
    tokenizer, family = build_color_tokenizer(), get_model_family("vision_text_fusion")
    directory = save_text_model(model_type, tokenizer, tmp_path / "text", initializer_range=0.3)
    VisionTextFusionForMaskedLM.from_vision_text_pretrained(encoders[0], directory).save_pretrained(
        tmp_path / "joined"
    )
    model = family.load_model("pretrain", tmp_path / "joined")
    text = dict(tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False))
    is_token, pixels = text["attention_mask"].bool(), torch.randn(2, 3, 32, 32)
    expected = AutoModelForMaskedLM.from_pretrained(directory)(**text).logits
    torch.testing.assert_close(model(**text).logits[is_token], expected[is_token])

    index, labels = torch.tensor([1, 0, 1]), text["input_ids"].where(is_token, -100)
    expected = model(**text, pixel_values=pixels[index], labels=labels)
    left_padded = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    actual = model(**left_padded, pixel_values=pixels[index]).logits[left_padded["attention_mask"].bool()]
    torch.testing.assert_close(actual, expected.logits[is_token], atol=1e-4, rtol=0)
    family.configure_model(model, tokenizer)
    batch = family.build_packer(model)(text | {"labels": labels, "pixel_values": pixels, "image_index": index}).load(
        "cpu"
    )
    torch.testing.assert_close(family.compute_losses(model, batch, family.count_targets(batch))["loss"], expected.loss)
    assert model.fusion.text_model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model(torch.full((1, min(600, model.config.max_text_length)), 7), pixel_values=pixels[:1])


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["siglip", "clip", "dinov2", "vit"])
def test_image_features_are_the_pooled_vector_and_the_quadrant_means(model_type, encoders, tmp_path):
    pixels = torch.randn(2, 3, 32, 32)
    outputs = save_vision_model(model_type, tmp_path)(pixel_values=pixels)
    grid = outputs.last_hidden_state[:, -16:].reshape(2, 4, 4, -1)
    quadrants = [grid[:, row : row + 2, column : column + 2].mean((1, 2)) for row in (0, 2) for column in (0, 2)]
    pooled = outputs.last_hidden_state[:, 0] if model_type == "vit" else outputs.pooler_output
    model = VisionTextFusionModel.from_vision_text_pretrained(tmp_path, encoders[1])
    torch.testing.assert_close(model.get_image_features(pixels), torch.stack([pooled, *quadrants], 1))


@torch.no_grad()
def test_eager_attention_returns_probabilities_over_visual_tokens_and_words(encoders):
    model = VisionTextFusionForMaskedLM.from_vision_text_pretrained(*encoders)
    inputs = {"input_ids": torch.tensor([[2, 7, 8, 3]]), "pixel_values": torch.randn(1, 3, 32, 32)}
    expected = model(**inputs).logits
    model.set_attn_implementation("eager")
    outputs = model(**inputs, output_attentions=True)
    torch.testing.assert_close(outputs.logits, expected)
    assert outputs.attentions[0].shape[2:] == (5 + 4, 5 + 4)


def test_frozen_encoder_runs_once_per_image_and_the_cache_changes_no_result(
    encoders, encoded_counts, tmp_path, monkeypatch
):
    weights = []
    for name in ("first", "second", "damaged", "uncached"):
        if name == "damaged":
            next(tmp_path.glob("cache/hf_vlmask/image_features/*/*.safetensors")).write_bytes(b"damaged")
        if name == "uncached":
            family_class = type(get_model_family("vision_text_fusion"))
            monkeypatch.setattr(family_class, "cache_images", lambda _, source, *__, **___: source)
        encoded_counts.clear()
        trainer = build_trainer(
            encoders, tmp_path, build_color_dataset(range(12)), {"optim": "sgd", "learning_rate": 0.1}
        )
        trainer.train()
        weights.append(trainer.model.state_dict())
        assert sum(encoded_counts) == {"first": 12, "second": 0, "damaged": 12}.get(name) or sum(encoded_counts) > 24
    torch.testing.assert_close(weights[0], weights[1], atol=0, rtol=0)
    torch.testing.assert_close(weights[0], weights[3], atol=1e-5, rtol=1e-4)


def test_cache_follows_the_weights_the_processor_and_the_image(encoders, encoded_counts, tmp_path):
    save_vision_model("vit", vision := tmp_path / "vision")
    build_trainer((vision, encoders[1]), tmp_path, build_color_dataset(range(4)))
    build_trainer((vision, encoders[1]), tmp_path, build_color_dataset(range(5), "renamed"))
    assert encoded_counts == [4, 1]
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_std=[1, 1, 1]).save_pretrained(vision)
    build_trainer((vision, encoders[1]), tmp_path, build_color_dataset(range(2)))
    transformers.ViTModel(transformers.ViTConfig.from_pretrained(vision)).save_pretrained(vision)
    build_trainer((vision, encoders[1]), tmp_path, build_color_dataset(range(3)))
    assert encoded_counts == [4, 1, 2, 3]


@pytest.mark.parametrize("rate", [None, 1e-5])
def test_vision_encoder_has_its_own_learning_rate(rate, encoders, tmp_path):
    options = {"max_steps": 1, "learning_rate": 1e-3}
    trainer = build_trainer(
        encoders, tmp_path, build_color_dataset(range(4)).to_iterable_dataset(), options, vision_learning_rate=rate
    )
    initial = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    # Adam's first step changes a weight by its learning rate.
    changes = {name: (weight - initial[name]).abs().max().item() for name, weight in trainer.model.named_parameters()}
    assert changes[VISION_WEIGHT] == pytest.approx(rate or 0, rel=0.01)
    assert changes["fusion.visual_embeddings.projection"] == pytest.approx(1e-3, rel=0.01)
    assert changes["fusion.text_model.roberta.embeddings.word_embeddings.weight"] == 0


def test_model_learns_the_word_that_only_the_image_determines(encoders, tmp_path):
    options = {"max_steps": 150, "learning_rate": 3e-3, "per_device_train_batch_size": 24}
    trainer = build_trainer(encoders, tmp_path, build_color_dataset(range(48)), options, freeze_word_embeddings=False)
    trainer.train()
    trainer.save_model()
    data = ProbeData.load({"train": build_color_dataset(range(48, 64))}, "train")
    result = delta_image_loss(MaskedModel.from_pretrained(tmp_path), data)
    colors = next(row for row in result["classes"] if row["name"] == "attribute")
    assert colors["loss_with_image"] < 0.3 < torch.tensor(len(COLORS)).log() < colors["loss_without_image"]


def test_command_trains_a_model_that_loads_without_the_package(encoders, hub, vlmask, tmp_path):
    build_color_dataset(range(24)).to_parquet(tmp_path / "train.parquet")
    flags = ["--dataset", tmp_path / "train.parquet", "--max_steps", 2, "--output_dir", tmp_path / "run"]
    vlmask("pretrain", "--vision_model", encoders[0], "--text_model", encoders[1], *flags, "--bf16", False)
    vlmask("push", tmp_path / "run", "ada/model")
    assert not any(bytes(encoders[0].parent) in file for file in hub.repos["models/ada/model"].files().values())
    (tmp_path / "photo.png").write_bytes(encode_color_image(0))
    script = f"""import sys; sys.modules["hf_vlmask"] = None
{extract_code_blocks((tmp_path / "run/README.md").read_text())[0]}
inputs = tokenizer("a [MASK] box", return_tensors="pt") | processor(images="photo.png", return_tensors="pt")
print(model(**inputs).logits[0, 2].softmax(0).max().item())"""
    output = finish(start("-c", script, cwd=tmp_path, environment={"HF_HOME": tmp_path / "home"}))
    (best,) = transformers.pipeline("visual-fill-mask", str(tmp_path / "run"))(
        tmp_path / "photo.png", "a [MASK] box", top_k=1
    )
    assert float(output.splitlines()[-1]) == pytest.approx(best["score"], abs=1e-6)


def test_model_reads_a_feature_store(encoders, vlmask, tmp_path):
    store = write_store(tmp_path / "features", {index: index for index in range(24)})
    build_color_dataset(range(24)).to_parquet(tmp_path / "train.parquet")
    data = ["--dataset", tmp_path / "train.parquet", "--features", store.directory]
    flags = ["pretrain", "--text_model", encoders[1], "--max_steps", 2, "--output_dir", tmp_path / "run"]
    assert "omit it if the data has region features" in vlmask(
        *flags, *data, "--vision_model", encoders[0], fails=True
    )
    assert "Set --vision_model" in vlmask(*flags, *data[:2], fails=True)
    vlmask(*flags, *data)
    assert not any("vision_model" in name for name in load_file(tmp_path / "run/model.safetensors"))
    assert json.loads((tmp_path / "run/config.json").read_text())["visual_feat_dim"] == store.feature_dim
    vlmask(
        "probe", "delta-image-loss", tmp_path / "run", *data, "--split", "train", "--output_dir", tmp_path / "probe"
    )
    assert read_result(tmp_path / "probe")["metrics"]["gap"] != 0
    tuning = ["--task", "retrieval", "--model_name_or_path", tmp_path / "run", "--max_steps", 1, "--do_train"]
    message = vlmask("finetune", *tuning, *data[:2], "--output_dir", tmp_path / "tuned", fails=True)
    assert "reads region features" in message


def test_unsuitable_checkpoint_is_rejected(encoders, tmp_path):
    transformers.AutoModel.from_pretrained(encoders[1]).save_pretrained(tmp_path / "headless")
    join = VisionTextFusionForMaskedLM.from_vision_text_pretrained
    for model_type in ("resnet", "convnext", "swin", "vit_mae"):
        transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / model_type)
        with pytest.raises(ValueError, match="must be a vision transformer"):
            join(tmp_path / model_type, encoders[1])
    with pytest.raises(ValueError, match="no setting 'vision_lr'"):
        join(*encoders, vision_lr=1e-5)
    with pytest.raises(ValueError, match="has no lm_head"):
        join(encoders[0], tmp_path / "headless")


def test_statistics_standardize_the_training_images_and_are_set_once(encoders, tmp_path):
    trainer = build_trainer(encoders, tmp_path, build_color_dataset([0, 1]))
    embeddings = trainer.model.fusion.visual_embeddings
    features = trainer.data_collator.store.load_batch(np.arange(2))["visual_feats"]
    torch.testing.assert_close(embeddings.feature_mean, features.mean(0))
    torch.testing.assert_close(embeddings.feature_scale, (features[0] - features[1]).abs() / 2, atol=1e-3, rtol=0)
    MaskingTrainer(trainer.model, trainer.args, None, build_color_dataset([2, 3]))
    torch.testing.assert_close(embeddings.feature_mean, features.mean(0))

    model = VisionTextFusionForMaskedLM.from_vision_text_pretrained(*encoders).train()  # As in another training loop.
    model(torch.tensor([[5, 6]]), pixel_values=torch.zeros(1, 3, 32, 32))
    MaskingTrainer(model, trainer.args, None, build_color_dataset([2, 3]))
    assert not model.fusion.visual_embeddings.feature_mean.any()


@pytest.mark.slow
def test_two_processes_share_the_cache_and_fine_tune_without_pretraining(encoders, tmp_path):
    build_color_dataset(range(40)).to_parquet(tmp_path / "train.parquet")
    flags = ["--task", "retrieval", "--vision_model", encoders[0], "--text_model", encoders[1], "--max_steps", 2]
    flags += ["--dataset", tmp_path / "train.parquet", "--per_device_train_batch_size", 4, "--use_cpu"]
    run_ranks("-m", "hf_vlmask", "finetune", *flags, "--output_dir", tmp_path / "run")
    assert read_result(tmp_path / "run")["processes"] == 2
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "run").config.num_labels == 1


def test_trained_vision_encoder_resumes_exactly(encoders, tmp_path):
    """ViT's weights are published under other names than those in memory."""
    weights, options = [], {"save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-3}
    for name, checkpoint in (("first", None), ("second", str(tmp_path / "first/checkpoint-2"))):
        trainer = build_trainer(
            encoders, tmp_path / name, build_color_dataset(range(8)), options, vision_learning_rate=1e-3
        )
        trainer.train(checkpoint)
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    loaded = VisionTextFusionForMaskedLM.from_pretrained(tmp_path / "second/checkpoint-4")
    torch.testing.assert_close(loaded.state_dict(), weights[0], atol=0, rtol=0)

    path = tmp_path / "first/checkpoint-2/model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if name != VISION_WEIGHT}, path)
    with pytest.raises(InputError, match="The checkpoint has no fusion"):
        trainer.train(str(path.parent))


def test_unfrozen_model_trains_with_the_collator_of_a_frozen_one(encoders, encoded_counts, tmp_path):
    frozen = build_trainer(encoders, tmp_path, build_color_dataset(range(4)))
    model, initial = frozen.model, frozen.model.get_parameter(VISION_WEIGHT).clone()
    model.config.vision_learning_rate = 1e-3
    (trainer := MaskingTrainer(model, frozen.args, frozen.data_collator, frozen.train_dataset)).train()
    assert trainer.data_collator.store.cached_features is None is not frozen.data_collator.store.cached_features
    assert not model.get_parameter(VISION_WEIGHT).equal(initial)
    encoded_counts.clear()
    frozen.evaluate(build_color_dataset(range(4, 7)))
    assert encoded_counts == [3]
    assert len(list(tmp_path.glob("cache/hf_vlmask/image_features/*"))) == 1


def test_model_takes_the_usual_arguments_of_transformers(encoders):
    model = VisionTextFusionForSequenceClassification.from_vision_text_pretrained(*encoders, num_labels=3)
    inputs = {"input_ids": torch.tensor([[5, 6], [7, 8]]), "pixel_values": torch.zeros(1, 3, 32, 32)}
    outputs = model(**inputs, labels=(labels := torch.tensor([0, 2])), output_hidden_states=True, return_dict=True)
    torch.testing.assert_close(outputs.loss, torch.nn.functional.cross_entropy(outputs.logits, labels))
    assert outputs.hidden_states[-1].shape[:2] == (2, 5 + 2)
    model = VisionTextFusionForMaskedLM.from_vision_text_pretrained(*encoders)
    model.resize_token_embeddings(300, mean_resizing=False)
    assert model(**inputs, return_dict=False)[0].shape == (2, 2, model.config.text_config.vocab_size) == (2, 2, 300)
