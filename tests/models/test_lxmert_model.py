import math

import numpy as np
import pytest
import torch
from lxmert_cases import SIZES, assert_same, compute_loss_and_gradients, make_batch, make_models
from scipy import stats
from torch.utils._pytree import tree_map
from transformers import AutoModel, AutoModelForPreTraining, BertConfig, BertForPreTraining, LxmertForPreTraining

from hf_vlmask import LxmertMlmConfig, LxmertMlmForPreTraining, LxmertMlmModel
from hf_vlmask.models.common.operations import HAS_ONEDNN, Dropout, has_cpu_bf16, packed_weights

INPUTS = ("input_ids", "attention_mask", "token_type_ids", "visual_feats", "visual_pos")
BY_IMAGE = ("visual_feats", "visual_pos", "visual_attention_mask", "obj_labels")
SWITCHES = {
    "task_mask_lm": {"mlm"},
    "task_matched": {"matched"},
    "task_qa": {"qa"},
    "task_obj_predict": {"obj", "attr", "feat"},
    "visual_obj_loss": {"obj"},
    "visual_attr_loss": {"attr"},
    "visual_feat_loss": {"feat"},
}
ALL_LOSSES = set().union(*SWITCHES.values())


def select_inputs(batch):
    return {name: batch[name] for name in INPUTS}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [{}, {"hidden_size": 512, "intermediate_size": 512, "initializer_range": 0.02}])
def test_loss_and_gradients_equal_reference(seed, sizes):
    model, reference = make_models(**sizes)
    batch = make_batch(seed, size=6 + 10 * seed)
    assert set(model(**batch).losses) == ALL_LOSSES
    assert_same(compute_loss_and_gradients(model, batch), compute_loss_and_gradients(reference, batch))


@pytest.mark.parametrize(("switch", "losses"), SWITCHES.items())
def test_config_disables_individual_losses(switch, losses):
    model, reference = make_models(**{switch: False})
    batch = make_batch()
    assert set(model(**batch).losses) == ALL_LOSSES - losses
    assert_same(compute_loss_and_gradients(model, batch), compute_loss_and_gradients(reference, batch))


@torch.no_grad()
def test_inference_equals_reference_at_valid_positions():
    model, reference = (model.eval() for model in make_models())
    batch = make_batch()
    regions = torch.arange(5) < torch.tensor([[1], [5], [3], [2], [5], [4]])
    inputs = select_inputs(batch) | {"visual_attention_mask": regions.long(), "output_hidden_states": True}
    actual, expected, words = model(**inputs), reference(**inputs), batch["attention_mask"].bool()
    assert_same(actual.prediction_logits[words], expected.prediction_logits[words])
    assert_same(actual.cross_relationship_score, expected.cross_relationship_score)
    assert_same(actual.question_answering_score, expected.question_answering_score)
    for name, is_valid in (("language_hidden_states", words), ("vision_hidden_states", regions)):
        assert_same([states[is_valid] for states in actual[name]], [states[is_valid] for states in expected[name]])
    labelled = model(**inputs, labels=batch["labels"]).labelled_logits
    assert_same(labelled, expected.prediction_logits[batch["labels"] != -100])


@pytest.mark.parametrize("is_training", [False, True])
def test_attention_probabilities_equal_reference(is_training):
    model, reference = (model.train(is_training) for model in make_models())
    inputs = select_inputs(make_batch())
    actual, expected = (part(**inputs, output_attentions=True) for part in (model, reference))
    assert_same(actual.prediction_logits, (fused := model(**inputs)).prediction_logits)
    assert fused.language_attentions is None
    assert_same(list(actual.vision_attentions), list(expected.vision_attentions))
    for name in ("language_attentions", "cross_encoder_attentions"):
        rows = [
            [layer.transpose(1, 2)[inputs["attention_mask"].bool()] for layer in side[name]]
            for side in (actual, expected)
        ]
        assert_same(*rows)


def test_start_from_bert_infers_the_layer_count(tmp_path):
    config = BertConfig(vocab_size=9, hidden_size=8, num_attention_heads=2, intermediate_size=8, num_hidden_layers=3)
    BertForPreTraining(config).save_pretrained(tmp_path)
    assert len(LxmertMlmModel.from_bert(tmp_path, x_layers=1, r_layers=1).encoder.layer) == 3


def test_extra_padding_preserves_loss_and_gradients():
    model, _ = make_models()
    batch = make_batch(size=20)
    fills = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}
    padded = batch | {name: torch.nn.functional.pad(batch[name], (0, 5), value=fill) for name, fill in fills.items()}
    assert model(**select_inputs(padded)).prediction_logits.shape == (20, 14, 50)
    assert_same(compute_loss_and_gradients(model, padded), compute_loss_and_gradients(model, batch))


def test_layers_skip_padding_and_unused_outputs():
    model, _ = make_models(task_obj_predict=False)
    batch, encoder, rows = make_batch(size=64), model.lxmert.encoder, []
    last = encoder.x_layers[-1]
    for module in (encoder.layer[0].intermediate, last.lang_inter, last.visn_inter, model.cls.predictions):
        module.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    model(**batch)
    labelled = batch["labels"] != -100
    output_row_count = 64 + labelled.sum()
    assert rows == [
        32 * math.ceil(batch["attention_mask"].sum() / 32),
        32 * math.ceil(output_row_count / 32),
        labelled.sum(),
    ]


def test_inputs_embeds_equal_input_ids():
    model, _ = make_models()
    batch = make_batch()
    embedded = batch | {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(batch["input_ids"])}
    assert_same(model(**embedded).loss, model(**batch).loss)


def test_batch_without_targets_has_finite_loss_and_gradients():
    model, _ = make_models()
    batch = make_batch()
    for targets, fill_value in ((batch["labels"], -100), (batch["ans"], -100), (batch["obj_labels"]["feat"][1], 0)):
        targets.fill_(fill_value)
    output = model(**batch)
    output.loss.backward()
    assert output.loss.isfinite()
    assert output.losses["mlm"] == output.losses["qa"] == output.losses["feat"] == 0
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_padded_regions_are_ignored():
    model, _ = make_models()
    batch = make_batch(regions=7) | {"visual_attention_mask": (torch.arange(7) < 4).expand(6, 7)}
    trimmed = batch | {name: tree_map(lambda tensor: tensor[:, :4], batch[name]) for name in BY_IMAGE}
    batch["visual_feats"][:, 4:] = torch.nan
    assert_same(compute_loss_and_gradients(model, batch), compute_loss_and_gradients(model, trimmed))


def test_shared_image_is_encoded_once():
    model, _ = make_models()
    batch = make_batch() | {"visual_attention_mask": torch.arange(5) < torch.tensor([[3], [5], [1], [1], [1], [1]])}
    index = torch.tensor([0, 1, 1, 0, 1, 1])
    repeated = batch | {name: tree_map(lambda tensor: tensor[index], batch[name]) for name in BY_IMAGE}
    shared = batch | {name: tree_map(lambda tensor: tensor[:2], batch[name]) for name in BY_IMAGE}
    rows = []
    model.lxmert.encoder.r_layers[0].register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    assert_same(
        compute_loss_and_gradients(model, shared | {"image_index": index}), compute_loss_and_gradients(model, repeated)
    )
    assert rows == [3 + 5, 2 * 3 + 4 * 5]


def test_mlm_can_skip_mismatched_pairs():
    model, reference = make_models()
    model.config.mlm_loss_on_mismatched_pairs = False
    batch = make_batch()
    filtered = batch | {"labels": batch["labels"].where(batch["matched_label"][:, None] == 1, -100)}
    assert_same(compute_loss_and_gradients(model, batch), compute_loss_and_gradients(reference, filtered))


def test_label_losses_can_skip_unmasked_regions():
    model, reference = make_models()
    model.config.label_loss_on_unmasked_regions = False
    batch = make_batch()
    selected = batch["obj_labels"]["feat"][1]
    weighted = {name: (target, weight * selected) for name, (target, weight) in batch["obj_labels"].items()}
    assert_same(
        compute_loss_and_gradients(model, batch),
        compute_loss_and_gradients(reference, batch | {"obj_labels": weighted}),
    )


def test_text_only_equals_reference_without_cross_attention():
    model, reference = make_models()
    for layer in reference.lxmert.encoder.x_layers:
        layer.visual_attention.forward = lambda states, *_, **__: (states,)
    batch = make_batch()
    expected = reference(**select_inputs(batch), labels=batch["labels"], ans=batch["ans"]).loss
    assert_same(model(**batch, text_only=True).loss, expected)
    model.config.text_only = True
    text_only_output = model(**batch | {"visual_feats": None, "visual_pos": None})
    assert set(text_only_output.losses) == {"mlm", "qa"}
    assert_same(text_only_output.loss, expected)


@pytest.mark.parametrize("training", [True, False])
def test_fully_masked_image_does_not_affect_logits(training):
    model = make_models()[0].train(training)
    inputs = select_inputs(make_batch()) | {"visual_attention_mask": torch.zeros(6, 5)}
    with torch.set_grad_enabled(training):
        other = model(**inputs | {"visual_feats": torch.randn(6, 5, 12)}).prediction_logits
        assert model(**inputs).prediction_logits.equal(other)


def test_gradient_checkpointing_recomputes_the_same_gradients_with_dropout():
    model, _ = make_models(hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
    calls = []
    model.lxmert.encoder.x_layers[0].lang_inter.register_forward_hook(lambda *_: calls.append(1))
    plain = compute_loss_and_gradients(model, make_batch())
    model.gradient_checkpointing_enable()
    assert_same(compute_loss_and_gradients(model, make_batch()), plain, 1e-6)
    assert len(calls) == 3


@pytest.mark.slow
def test_model_compiles_to_one_graph():
    model, _ = make_models(l_layers=1, r_layers=1, x_layers=1)
    expected = compute_loss_and_gradients(model, make_batch())
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(compute_loss_and_gradients(model, make_batch()), expected)


def test_bf16_error_is_comparable_to_reference():
    def compute_error(model):
        exact = compute_loss_and_gradients(model, make_batch())
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        rounded = compute_loss_and_gradients(model, make_batch())
        return torch.cat([(exact[name] - rounded[name]).flatten() for name in exact]).norm()

    model_error, reference_error = map(compute_error, make_models())
    assert 0 < model_error < 1.5 * reference_error


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_independent_and_preserves_mean(rate):
    torch.manual_seed(0)
    output = Dropout(rate)(torch.ones(2000, 800))
    dropped = (output == 0).long()
    for axis in (0, 1):  # Row and column totals spread as binomials do.
        assert dropped.sum(axis).float().var() == pytest.approx(dropped.shape[axis] * rate * (1 - rate), rel=0.2)
    patterns = dropped[::2, ::2] + 2 * dropped[::2, 1::2] + 4 * dropped[1::2, ::2] + 8 * dropped[1::2, 1::2]
    probabilities = [rate ** pattern.bit_count() * (1 - rate) ** (4 - pattern.bit_count()) for pattern in range(16)]
    assert stats.chisquare(patterns.flatten().bincount(), np.multiply(probabilities, patterns.numel())).pvalue > 1e-4
    assert_same(output.unique(), torch.tensor([0, 1 / (1 - rate)]), 1e-6)


def test_checkpoints_load_in_reference_and_auto_classes(tmp_path):
    reference = make_models()[1].eval()
    reference.save_pretrained(tmp_path / "reference")
    batch = make_batch()
    LxmertMlmForPreTraining.from_pretrained(tmp_path / "reference").save_pretrained(tmp_path / "saved")
    model = AutoModelForPreTraining.from_pretrained(tmp_path / "saved")
    assert type(model) is LxmertMlmForPreTraining
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_same(model(**batch).loss, reference(**batch).loss)
    assert_same(LxmertForPreTraining.from_pretrained(tmp_path / "saved")(**batch).loss, reference(**batch).loss)
    backbone = AutoModel.from_pretrained(tmp_path / "saved")
    assert type(backbone) is LxmertMlmModel
    assert_same(backbone(**select_inputs(batch)).pooled_output, reference.lxmert(**select_inputs(batch)).pooled_output)


def test_base_model_has_published_parameter_count():
    with torch.device("meta"):
        model = LxmertMlmForPreTraining(LxmertMlmConfig())
    assert (model.lxmert.num_parameters(), model.num_parameters()) == (207_936_768, 228_051_752)


def test_from_bert_reproduces_first_bert_layers(tmp_path):
    sizes = {name: SIZES[name] for name in ("vocab_size", "hidden_size", "num_attention_heads", "intermediate_size")}
    bert = BertForPreTraining(BertConfig(**sizes, num_hidden_layers=3, initializer_range=0.1)).eval()
    bert.save_pretrained(tmp_path)
    model = LxmertMlmForPreTraining.from_bert(tmp_path, l_layers=2, r_layers=0, x_layers=0, text_only=True).eval()
    input_ids = torch.randint(1, 50, (2, 6))
    states = bert(input_ids, output_hidden_states=True).hidden_states[2]
    output = model(input_ids)
    assert_same(
        (output.prediction_logits, output.cross_relationship_score), bert.cls(states, bert.bert.pooler(states))
    )
    with pytest.raises(ValueError, match="has 3 layers"):
        LxmertMlmForPreTraining.from_bert(tmp_path, l_layers=4)


def test_resize_token_embeddings_preserves_logits():
    model, _ = make_models()
    inputs = select_inputs(make_batch())
    before = model(**inputs).prediction_logits
    model.resize_token_embeddings(55, pad_to_multiple_of=8)
    after = model(**inputs).prediction_logits
    assert after.shape[2] == model.config.vocab_size == 56
    assert_same(after[..., :50], before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"visual_feats": torch.zeros(6, 5, 13)}, "has size 13"),
        ({"visual_feats": None}, "text_only=True"),
        ({"image_index": torch.tensor([0, 1])}, "6 sentences and 2 images"),
        ({"attention_mask": torch.ones(6, 3)}, "does not fit"),
        ({"obj_labels": {}}, "visual_obj_loss=False"),
    ],
)
def test_invalid_inputs_raise_value_error(change, message):
    with pytest.raises(ValueError, match=message):
        make_models()[0](**make_batch() | change)


@pytest.mark.skipif(not (HAS_ONEDNN and has_cpu_bf16()), reason="needs bfloat16 instructions")
@torch.no_grad()
def test_packed_weights_error_is_comparable_to_plain_bf16():
    model, reference = make_models(hidden_size=512, intermediate_size=512, initializer_range=0.04)
    batch = {name: value for name, value in make_batch().items() if name.startswith(("input", "attention", "visual"))}
    expected, model = reference.eval().lxmert(**batch).vision_output, model.eval().bfloat16().lxmert
    plain = model(**batch).vision_output
    with packed_weights(model):
        packed = model(**batch).vision_output
    assert not packed.equal(plain)
    assert (packed - expected).abs().mean() < 1.1 * (plain - expected).abs().mean() < 0.03
