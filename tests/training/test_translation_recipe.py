"""Checkpoint averaging, batches by token budget, shared embeddings, and consistency regularization."""

import shutil

import pytest
import torch
from corpus_cases import interrupt_run
from safetensors.torch import load_file
from torch.nn import functional

from hf_vlmask import InputError, VtlmConfig, VtlmForConditionalGeneration, VtlmForPreTraining
from hf_vlmask.training import VlmaskTrainingArguments
from hf_vlmask.training.lora import LoraAdapter


def test_final_model_is_the_mean_of_the_last_checkpoints_also_after_a_resume(vlmask, vtlm_flags, tmp_path):
    flags = ["--max_steps", 8, "--save_steps", 2, "--eval_strategy", "no", "--max_eval_samples", 4, "--num_beams", 1]
    flags += ["--average_last_checkpoints", 3, "--max_tokens_per_batch", 300, "--learning_rate", 0.01]
    flags += ["--config_overrides", "consistency_weight=1,share_encoder_decoder_embeddings=true"]
    flags += ["--text_form", "tokenized", "--muon"]
    vlmask("finetune", *vtlm_flags(tmp_path / "run", *flags))
    final = load_file(tmp_path / "run/model.safetensors")
    checkpoints = [load_file(tmp_path / f"run/checkpoint-{step}/model.safetensors") for step in (4, 6, 8)]
    torch.testing.assert_close(final, {name: sum(weights[name] for weights in checkpoints) / 3 for name in final})
    assert not final["lm_head.bias"].allclose(checkpoints[-1]["lm_head.bias"])

    shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    interrupt_run(tmp_path / "resumed", last_step=6)
    changed = [*flags, "--max_tokens_per_batch", 200]
    assert "was 300, and is 200" in vlmask("finetune", *vtlm_flags(tmp_path / "resumed", *changed), fails=True)
    shutil.copytree(tmp_path / "run/checkpoint-4", tmp_path / "resumed/checkpoint-5")  # As SIGTERM would save.
    vlmask("finetune", *vtlm_flags(tmp_path / "resumed", *flags))
    torch.testing.assert_close(load_file(tmp_path / "resumed/model.safetensors"), final, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--average_last_checkpoints 2 --save_strategy no", "needs --save_strategy"),
        ("--average_last_checkpoints 2 --load_best_model_at_end", "cannot be combined"),
        ("--max_tokens_per_batch 100 --sentences_per_image 2", "cannot be combined"),
    ],
)
def test_conflicting_settings_are_rejected(flags, message, vlmask, vtlm_flags, tmp_path):
    assert message in vlmask("finetune", *vtlm_flags(tmp_path, *flags.split()), fails=True)


def test_consistency_loss_equals_two_passes_and_their_symmetric_kl_divergence():
    sizes = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    model = VtlmForConditionalGeneration(VtlmConfig(**sizes, text_only=True, hidden_dropout_prob=0.3)).train()
    inputs = {"input_ids": torch.tensor([[1, 7, 8, 1]] * 2), "labels": torch.tensor([[9, 10, 1], [11, 1, -100]])}
    torch.manual_seed(0)
    passes = [model(**inputs) for _ in range(2)]
    first, second = (output.labelled_logits.log_softmax(1) for output in passes)
    pairs = (first, second), (second, first)
    divergence = sum(functional.kl_div(*pair, reduction="batchmean", log_target=True) for pair in pairs) / 2
    assert divergence > 0.01

    model.config.consistency_weight = 3.0
    torch.manual_seed(0)
    torch.testing.assert_close(model(**inputs).loss, (passes[0].loss + passes[1].loss) / 2 + 3 * divergence)
    assert list(model.eval()(**inputs).losses) == ["translation"]


def test_shared_embeddings_stay_one_table_after_loading_and_resizing(tmp_path):
    sizes = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    pretrained = VtlmForPreTraining(VtlmConfig(**sizes, text_only=True))
    separate, _ = VtlmForConditionalGeneration.from_vtlm(pretrained)
    shared, _ = VtlmForConditionalGeneration.from_vtlm(pretrained, share_encoder_decoder_embeddings=True)
    shared.save_pretrained(tmp_path)
    loaded = VtlmForConditionalGeneration.from_pretrained(tmp_path)
    inputs = {"input_ids": torch.tensor([[1, 7, 8, 1]]), "labels": torch.tensor([[9, 10, 1]])}
    torch.testing.assert_close(loaded(**inputs).loss, separate(**inputs).loss)
    assert separate.num_parameters() - loaded.num_parameters() == 12 * 16

    loaded.resize_token_embeddings(14, mean_resizing=False)
    assert loaded.lm_head.weight.shape == (14, 16)
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert loaded.lm_head.weight is loaded.decoder.embeddings.word_embeddings.weight
    with pytest.raises(ValueError, match="separate word embeddings"):
        shared.copy_weights(separate)


def test_lora_rejects_saving_only_some_modules_of_a_tied_weight(tmp_path):
    sizes = {"vocab_size": 12, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    model = VtlmForConditionalGeneration(VtlmConfig(**sizes, text_only=True, share_encoder_decoder_embeddings=True))
    args = VlmaskTrainingArguments(tmp_path, lora_rank=2, lora_modules_to_save=["decoder", "lm_head"])
    with pytest.raises(InputError, match=r"Add vtlm\.embeddings\.word_embeddings to that list"):
        LoraAdapter(model, args, ())
    args.lora_modules_to_save.append("vtlm.embeddings.word_embeddings")
    LoraAdapter(model, args, ())
    assert model.lm_head.weight.requires_grad
