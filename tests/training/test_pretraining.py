import json

import numpy as np
import pytest
import torch
from launching import EXAMPLES, python, read_result, weights
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForPreTraining, BertConfig, BertForPreTraining

from hf_vlmask import DataCollatorForLxmertMlm, InputError, MaskingStrategy, train_tokenizer
from hf_vlmask.training import MaskingTrainer, parse_pretrain_arguments, pretrain
from hf_vlmask.training.evaluation import EvaluationCollator
from hf_vlmask.training.optimizer import skip_bias_correction
from hf_vlmask.training.sampling import EpochIndexedDataset


@pytest.mark.slow
def test_example_learns_nouns_from_images_and_loads_with_auto_model(tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--num_processes", 1, EXAMPLES / "run_pretrain.py"]
    flags = ["--strategy", "objects", "--losses", "mlm", "--max_steps", 250, "--output_dir", tmp_path]
    assert "With its image" in python(*launch, *flags)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["metrics"]["eval_noun_top5"] > 0.9
    assert result["metrics"]["eval_noun_swapped_top5"] < 0.6
    assert result["masking"]["object_share"] == 1
    assert MaskingStrategy.load(tmp_path) == MaskingStrategy.load("objects")
    load = f"import hf_vlmask, transformers; print(type(transformers.AutoModel.from_pretrained({str(tmp_path)!r})))"
    assert "LxmertMlmModel" in python("-c", load)


def test_pretraining_imports_no_spacy_timm_or_metrics(pretrain_flags, tmp_path):
    blocked = "import sys; sys.modules.update(spacy=None, timm=None)"
    check = "import hf_vlmask.training; assert 'hf_vlmask.metrics' not in sys.modules"
    flags = ["pretrain", *pretrain_flags(tmp_path, "--vocab_size", 80)]
    python("-c", f"{blocked}; {check}; from hf_vlmask.cli import main; sys.exit(main({flags}))")
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 80


def test_losses_and_masking_rates_are_logged(run):
    trainer, _ = run("run", "--logging_steps", 2, "--strategy", "stop_words", "--gradient_accumulation_steps", 2)
    for logs in trainer.state.log_history[:2]:
        parts = [logs[f"{name}_loss"] for name in ("mlm", "matched", "obj", "attr", "feat", "qa")]
        assert sum(parts) == pytest.approx(logs["loss"], rel=1e-4)
        assert (logs["masked/stop_share"], logs["masked/content_rate"]) == (1, 0)
        assert 0 < logs["masked/region_rate"] < 0.3


def test_evaluation_matches_per_sentence_loop(run):
    trainer, result = run("run", "--bf16", False, "--max_steps", 30, "--learning_rate", 1e-2)
    store, losses, hits = trainer.data_collator.store, [], []
    rows = EpochIndexedDataset(trainer.eval_dataset).__getitems__(
        [(0, index) for index in range(len(trainer.eval_dataset))]
    )
    views = EvaluationCollator(trainer.family, trainer.data_collator, trainer.eval_dataset)(rows)
    for row, input_ids in zip(trainer.eval_dataset, views["noun"]["input_ids"], strict=True):
        input_ids, regions = input_ids[None, : len(row["input_ids"])], store[row["image_id"]]
        (position,) = (input_ids[0] == trainer.processing_class.mask_token_id).nonzero()[:, 0].tolist()
        output = trainer.model(input_ids, *(torch.tensor(regions[name])[None] for name in ("features", "boxes")))
        scores, target = output.prediction_logits[0, position].log_softmax(0), row["input_ids"][position]
        losses.append(-scores[target].item())
        hits.append((scores > scores[target]).sum() < 5)
    assert result["metrics"]["eval_noun_loss"] == pytest.approx(np.mean(losses), abs=1e-5)
    assert result["metrics"]["eval_noun_top5"] == pytest.approx(np.mean(hits))
    correct, swapped = (views[name]["visual_pos"][views[name]["image_index"]] for name in ("noun", "noun_swapped"))
    assert (correct[:, 0] != swapped[:, 0]).any(1).all()


def test_validation_masks_are_independent_of_strategy_and_seed(run):
    first, second = (
        [
            [leaf for leaf in tree_leaves(batch.layout) if leaf is not None]
            for views in run(strategy, "--strategy", strategy, "--seed", seed)[0].get_eval_dataloader()
            for batch in views.values()
        ]
        for seed, strategy in enumerate(["objects", "baseline"])
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_text_only_model_scores_are_independent_of_image(run):
    _, result = run("run", "--config_overrides", "text_only=true")
    assert result["losses"] == ["mlm", "qa"]
    assert result["metrics"]["eval_noun_loss"] == result["metrics"]["eval_noun_swapped_loss"]


def test_best_checkpoint_is_kept(run, tmp_path):
    every_step = ["--eval_strategy", "steps", "--eval_steps", 1, "--save_steps", 1, "--learning_rate", 1e-2]
    worst_is_best = ["--load_best_model_at_end", "--metric_for_best_model", "noun_loss", "--greater_is_better", True]
    trainer, result = run("run", *every_step, *worst_is_best)
    losses = [logs["eval_noun_loss"] for logs in trainer.state.log_history if "eval_noun_loss" in logs]
    assert result["metrics"]["eval_noun_loss"] == max(losses) != losses[3]
    assert MaskingStrategy.load(trainer.state.best_model_checkpoint).name == "baseline"


@pytest.mark.parametrize("feature_dim", [32, 16])
def test_features_of_another_extractor_are_rejected(feature_dim, run, toy, make_store, tmp_path):
    run("first")
    store = make_store(toy.open_store(), width=feature_dim)
    flags = ["--model_name_or_path", tmp_path / "first", "--features", store.directory, "--learning_rate", 0]
    with pytest.raises(InputError, match="name 'toy' against 'test'"):
        run("second", *flags)
    with pytest.raises(InputError, match="extractor was"):
        run("second", "--features", store.directory, "--resume_from_checkpoint", tmp_path / "first/checkpoint-4")
    run("second", *flags, "--on_new_extractor", "reset")
    before, after = weights(tmp_path / "first"), weights(tmp_path / "second")
    changed = {name.rsplit(".", 1)[0] for name in after if not after[name].equal(before[name])}
    assert changed == {"lxmert.encoder.visn_fc.visn_fc", "obj_predict_head.decoder_dict.feat"}
    assert AutoModelForPreTraining.from_pretrained(tmp_path / "second").config.extractor == store.extractor


def test_pretrain_from_checkpoint_preserves_weights(run, tmp_path):
    run("first")
    run("second", "--model_name_or_path", tmp_path / "first", "--learning_rate", 0)
    torch.testing.assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), atol=0, rtol=0)
    for change in ("l_layers=2", "l_layers=0", "intermediate_size=8"):
        with pytest.raises(InputError, match="do not fit"):
            run("third", "--model_name_or_path", tmp_path / "first", "--config_overrides", change)


def test_checkpoint_fixes_tokenizer_and_features_but_not_losses(run, toy, make_store, tmp_path):
    trainer, _ = run("first", "--losses", "mlm")
    assert len(run("second", "--model_name_or_path", tmp_path / "first")[1]["losses"]) == 6
    train_tokenizer(["a dog"], vocab_size=20).save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="other ids"):
        run("third", "--model_name_or_path", tmp_path / "first", "--tokenizer", tmp_path / "other")
    collator = DataCollatorForLxmertMlm(toy.tokenizer, make_store(["a"], width=32))
    with pytest.raises(InputError, match="trained on other features"):
        MaskingTrainer(trainer.model, parse_pretrain_arguments([])[1], collator)


def test_pretrain_from_bert_uses_its_tokenizer(run, toy, tmp_path):
    tokenizer = train_tokenizer(toy.splits["train"]["text"][:], vocab_size=90)
    tokenizer.save_pretrained(tmp_path / "bert")
    config = BertConfig(vocab_size=90, hidden_size=24, intermediate_size=8, num_hidden_layers=9)
    BertForPreTraining(config).save_pretrained(tmp_path / "bert")
    trainer, _ = run("run", "--model_name_or_path", tmp_path / "bert", "--learning_rate", 0)
    assert trainer.train_dataset[0]["input_ids"] == tokenizer.encode(trainer.train_dataset[0]["text"])
    name = "encoder.layer.8.output.dense.weight"
    assert weights(tmp_path / "run")[f"lxmert.{name}"].equal(weights(tmp_path / "bert")[f"bert.{name}"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--strategy", "nouns"], "Unknown strategy"),
        (["--data_fraction", 25], "write 0.25"),
        (["--losses", "mlm", "words"], "Unknown.*losses.*words"),
        (["--losses", "obj", "--config_overrides", "text_only=true"], "Every loss is off"),
        (["--config_overrides", "hiden_size=3"], "cannot set hiden_size"),
        (["--config_overrides", "hidden_size=big"], "hidden_size"),
        (["--metric_for_best_model", "bleu"], "noun_top5"),
        (["--dataloader_drop_last", "--per_device_train_batch_size", 5000], "do not fill one batch"),
        (["--learning_rate", 1e30, "--save_strategy", "no"], "is not finite"),
        (["--report_to", "tensorbord"], "tensorbord is not supported"),
        (["--dataset", "captions.csv"], "captions.csv does not exist"),
    ],
)
def test_invalid_settings_write_no_model(flags, message, run, tmp_path):
    with pytest.raises(InputError, match=message):
        run("run", *flags)
    assert not list(tmp_path.glob("run/*"))


def test_flags_override_yaml_file(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "learning_rate: 1e-5\nseed: 1\nsave_strategy: no\nconfig_overrides:\n  l_layers: 2\n  r_layers: 2"
    )
    settings, args = parse_pretrain_arguments([str(recipe), "--seed", "2", "--config_overrides", "r_layers=3"])
    assert (args.learning_rate, args.seed, args.save_strategy) == (1e-5, 2, "no")
    assert settings.config_overrides == {"l_layers": 2, "r_layers": 3}
    assert parse_pretrain_arguments([str(recipe), "--seed", "null"])[1].seed == 42
    recipe.write_text("learning_rat: 1")
    with pytest.raises(InputError, match=r"recipe\.yaml.*Did you mean 'learning_rate'"):
        parse_pretrain_arguments([str(recipe)])


@pytest.mark.parametrize("recipe", sorted(EXAMPLES.glob("configs/lxmert*.yaml")), ids=lambda path: path.stem)
def test_recipe_runs(recipe, pretrain_flags, tmp_path):
    trainer, result = pretrain(*parse_pretrain_arguments([str(recipe), *pretrain_flags(tmp_path)]))
    assert np.isfinite(result["metrics"]["eval_loss"])
    undecayed = [group["params"] for group in trainer.optimizer.param_groups if not group["weight_decay"]]
    assert (undecayed == [[]]) == (recipe.stem == "lxmert_bitton")


@pytest.mark.parametrize("fused", [True, False])
def test_bert_adam_matches_original_update(fused):
    torch.manual_seed(0)
    weight = torch.randn(20, requires_grad=True)
    expected, mean, square = weight.detach().clone(), 0, 0
    optimizer = torch.optim.AdamW([weight], lr=0.01, eps=1e-6, weight_decay=0.01, fused=fused)
    skip_bias_correction(optimizer)
    for _ in range(12):
        weight.grad = torch.randn(20)
        mean, square = 0.9 * mean + 0.1 * weight.grad, 0.999 * square + 0.001 * weight.grad**2
        expected -= 0.01 * (mean / (square.sqrt() + 1e-6) + 0.01 * expected)
        optimizer.step()
    torch.testing.assert_close(weight.detach(), expected)


def test_recommendation_is_printed_only_without_a_strategy(vlmask, pretrain_flags, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("strategy: baseline\nmask_replace_prob: 1.0")
    assert "--mask_rate 0.4" in vlmask("pretrain", *pretrain_flags(tmp_path / "default"))
    assert "--mask_rate 0.4" not in vlmask("pretrain", recipe, *pretrain_flags(tmp_path / "recipe"))
    assert read_result(tmp_path / "recipe")["strategy"]["corruption"] == {"mask": 1.0, "random": 0.0}
