"""Text is kept up to the model's position limit. Longer text is truncated and counted, or rejected by a pipeline."""

import json

import pytest
import torch
from corpus_cases import TINY_LXMERT, TINY_RUN, build_pairs, prepare_captions

from hf_vlmask import DataCollatorForInformedMasking, DataCollatorForLxmertMlm, InputError, Translator
from hf_vlmask.analysis.probes import MaskedModel, ProbeData, delta_image_loss
from hf_vlmask.models import LxmertMlmConfig, LxmertMlmForQuestionAnswering, VtlmConfig, VtlmForConditionalGeneration
from hf_vlmask.pipelines import VisualQuestionAnsweringPipeline
from hf_vlmask.preparation import prepare_corpus
from hf_vlmask.text import train_joint_tokenizer

LONG_TEXT = " ".join(["a dog runs"] * 10)  # 32 tokens with the special ones.
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("long")


@pytest.fixture(scope="module")
def data(directory):
    return prepare_captions(directory, LONG_TEXT)


def read_sizes(run_directory):
    return json.loads((run_directory / "result.json").read_text())["data"]["trained_on"]


def test_training_evaluation_and_probes_keep_every_token(vlmask, data, directory, tmp_path):
    common = ["--dataset", directory / "data", "--max_steps", 1, *TINY_RUN]
    vlmask("pretrain", *common, "--config_overrides", TINY_LXMERT, "--output_dir", tmp_path / "run")
    assert read_sizes(tmp_path / "run") == {"sentences": 38, "cut_sentences": 0, "truncated_validation_sentences": 0}
    result = delta_image_loss(MaskedModel.from_pretrained(tmp_path / "run"), ProbeData.load(directory / "data"))
    assert (result["data"]["probed"]["words"], result["data"]["probed"]["cut_sentences"]) == (2 * 30, 0)
    collator = DataCollatorForLxmertMlm(data.tokenizer, data.open_store())
    assert collator(data.splits["train"].to_list())["input_ids"].shape == (38, 32)


def test_max_length_truncation_is_counted_and_not_inherited_by_finetuning(vlmask, data, directory, tmp_path):
    common = ["--dataset", directory / "data", "--max_steps", 1, *TINY_RUN]
    overrides = f"{TINY_LXMERT},max_position_embeddings=40"
    vlmask("pretrain", *common, "--config_overrides", overrides, "--max_length", 20, "--output_dir", tmp_path / "run")
    assert read_sizes(tmp_path / "run") == {"sentences": 38, "cut_sentences": 38, "truncated_validation_sentences": 2}
    task = ["--task", "retrieval", "--num_candidates", 2, "--model_name_or_path", tmp_path / "run"]
    vlmask("finetune", *common, *task, "--output_dir", tmp_path / "tuned")
    assert read_sizes(tmp_path / "tuned")["cut_sentences"] == 0
    evaluate = ["evaluate", tmp_path / "tuned", "--dataset", directory / "data", "--num_candidates", 2]
    assert "Sentences truncated to 40 tokens: 0." in vlmask(*evaluate)
    assert "Sentences truncated to 31 tokens: 2." in vlmask(*evaluate, "--max_length", 31)
    assert "40 positions" in vlmask(*evaluate, "--max_length", 41, fails=True)


def test_position_limit_truncation_is_counted(vlmask, data, directory, tmp_path):
    options = ["--config_overrides", f"{TINY_LXMERT},max_position_embeddings=31", "--max_steps", 1, *TINY_RUN]
    vlmask("pretrain", "--dataset", directory / "data", *options, "--output_dir", tmp_path)
    assert read_sizes(tmp_path)["cut_sentences"] == 38


def test_long_pairs_are_kept_by_default(vlmask, tmp_path):
    pairs = [(f"{'Hund ' * 110}{index}", f"chien {index}") for index in range(10)]
    prepare_corpus(build_pairs(train=pairs), None, tmp_path / "data", validation_fraction=0)
    overrides = "hidden_size=16,num_attention_heads=2,intermediate_size=16,num_hidden_layers=1,text_only=true"
    options = ["--model_type", "vtlm", "--config_overrides", overrides, "--max_steps", 1, *TINY_RUN]
    vlmask("pretrain", "--dataset", tmp_path / "data", *options, "--output_dir", tmp_path / "run")
    assert (read_sizes(tmp_path / "run")["sentences"], read_sizes(tmp_path / "run")["too_long"]) == (10, 0)


def test_collator_counts_truncated_sentences(data, caplog):
    collator = DataCollatorForInformedMasking(data.tokenizer, max_length=31)
    collator([data.tokenizer(text) for text in (LONG_TEXT, "a dog", LONG_TEXT)])
    assert collator.truncated_count == 2
    assert "max_length=31 so far: 2" in caplog.text


def test_question_pipeline_reads_the_last_word_and_raises_beyond_the_limit(data, monkeypatch):
    torch.manual_seed(0)
    layers = {"l_layers": 1, "r_layers": 1, "x_layers": 1, "visual_feat_dim": 8, "initializer_range": 0.5}
    config = LxmertMlmConfig(vocab_size=200, answers=["yes", "no"], num_qa_labels=2, **SIZES, **layers)
    pipe = VisualQuestionAnsweringPipeline(
        LxmertMlmForQuestionAnswering(config), tokenizer=data.tokenizer, device="cpu"
    )
    regions = data.open_store()["0"]
    assert pipe(regions, f"{LONG_TEXT} dog") != pipe(regions, f"{LONG_TEXT} runs")
    with pytest.raises(InputError, match=r"513 tokens.*max_text_length=512"):
        pipe(regions, "dog " * 511)
    config.max_text_length = 20
    with pytest.raises(InputError, match=r"32 tokens.*max_text_length=20"):
        pipe(regions, LONG_TEXT)
    # Tensors on the model's device must not be float64, which MPS does not support.
    inputs = pipe.preprocess({"image": regions, "text": "a dog"})
    assert pipe._forward(inputs)["scores"].dtype == torch.float32


def test_translations_at_the_length_limit_are_counted(caplog):
    tokenizer = train_joint_tokenizer(["ein Hund"])
    config = VtlmConfig(vocab_size=len(tokenizer), num_hidden_layers=1, text_only=True, **SIZES)
    config.eos_token_id, config.pad_token_id = tokenizer.eos_token_id, tokenizer.pad_token_id
    model = VtlmForConditionalGeneration(config)
    model.lm_head.bias.data[[config.eos_token_id, 50]] = torch.tensor([100.0, 0.0])
    Translator(model, tokenizer)(["ein Hund", "Hund"])
    assert "truncated" not in caplog.text
    model.lm_head.bias.data[[config.eos_token_id, 50]] = torch.tensor([-100.0, 100.0])
    Translator(model, tokenizer)(["ein Hund", "Hund"])
    assert "length limit: 2." in caplog.text
