import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForPreTraining, AutoModelForSeq2SeqLM
from vtlm_cases import (
    EOS,
    MASK,
    build_reference_xlm,
    get_xlm_name,
    make_model,
    make_pairs,
    make_sources,
    make_translator,
    select_row,
)

from hf_vlmask import VtlmConfig, VtlmForConditionalGeneration, VtlmForPreTraining, VtlmModel


def build_torch_layer(layer):
    """The same weights in PyTorch's post-norm encoder or decoder layer."""
    is_decoder = hasattr(layer, "crossattention")
    layer_class = nn.TransformerDecoderLayer if is_decoder else nn.TransformerEncoderLayer
    reference = layer_class(16, 2, 64, dropout=0.0, activation="gelu", layer_norm_eps=1e-12)
    blocks = [(reference.self_attn, layer.attention.self, layer.attention.output)]
    blocks += [(reference.multihead_attn, layer.crossattention.att, layer.crossattention.output)] if is_decoder else []
    for target, source, output in blocks:
        target.in_proj_weight.data = torch.cat([source.query.weight, source.key.weight, source.value.weight])
        target.in_proj_bias.data = torch.cat([source.query.bias, source.key.bias, source.value.bias])
        target.out_proj = output.dense
    for number, output in enumerate([*(block[2] for block in blocks), layer.output], 1):
        setattr(reference, f"norm{number}", output.LayerNorm)
    reference.linear1, reference.linear2 = layer.intermediate.dense, layer.output.dense
    return reference


def embed(embeddings, ids, langs, positions):
    tables = (embeddings.word_embeddings, embeddings.lang_embeddings, embeddings.position_embeddings)
    return embeddings.LayerNorm(
        sum(table.weight[index] for table, index in zip(tables, (ids, langs, positions), strict=True))
    )


def encode_reference(model, row):
    row = {name: value[0] for name, value in row.items()}
    words, regions = model.embeddings, model.region_embeddings
    features = regions.features(row["visual_feats"]).relu()
    if "masked_regions" in row:
        features = features.where(~row["masked_regions"][:, None], words.word_embeddings.weight[MASK])
    image = features + regions.boxes(row["visual_pos"]).relu() + words.lang_embeddings.weight[1]
    positions = row.get("position_ids", torch.arange(len(row["input_ids"])))
    states = torch.cat([image, embed(words, row["input_ids"], row.get("langs", 2), positions)])
    for layer in model.layer:
        states = build_torch_layer(layer)(states)
    return states


@torch.no_grad()
def test_attention_probabilities_equal_those_of_torch():
    model = make_model().eval().vtlm
    row = select_row(make_sources(), 0)
    outputs = model(**row, output_attentions=True, output_hidden_states=True)
    torch.testing.assert_close(outputs.last_hidden_state, model(**row).last_hidden_state)
    for layer, states, actual in zip(model.layer, outputs.hidden_states[:-1], outputs.attentions, strict=True):
        _, expected = build_torch_layer(layer).self_attn(*[states[0]] * 3, average_attn_weights=False)
        torch.testing.assert_close(actual[0], expected)


def test_paper_config_has_expected_parameter_count_and_initialization():
    model = VtlmForPreTraining(VtlmConfig(vocab_size=49_209))
    assert model.num_parameters() == 45_521_042
    embeddings = model.get_input_embeddings().weight
    assert model.lm_head.weight is embeddings
    assert embeddings.std().item() == pytest.approx(512**-0.5, rel=0.01)
    assert not embeddings[2].any()
    assert model.vtlm.layer[0].output.dense.weight.std().item() == pytest.approx(
        nn.Linear(2048, 512).weight.std().item(), rel=0.01
    )


@pytest.mark.parametrize("seed", range(3))
def test_text_encoder_equals_reference_xlm_in_states_loss_and_gradients(seed):
    model, batch = make_model(seed=seed, text_only=True), make_pairs(seed, regions=False)
    reference = build_reference_xlm(model)
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    states, expected = (
        encoder(**inputs, output_hidden_states=True) for encoder in (model.vtlm, reference.transformer)
    )
    torch.testing.assert_close(states.hidden_states, expected.hidden_states, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(model(**inputs).logits, reference(**inputs).logits, atol=1e-5, rtol=1e-4)

    losses = [module(**batch).loss for module in (model, reference)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    gradients = {get_xlm_name(name): weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, {name: weight.grad for name, weight in reference.named_parameters()})


@pytest.mark.parametrize("seed", range(3))
def test_pretraining_loss_equals_unpadded_torch_layers(seed):
    model, batch = make_model(seed=seed), make_pairs(seed)
    words, regions = [], []
    for index in range(5):
        row = select_row(batch, index)
        image, text = encode_reference(model.vtlm, row).tensor_split([row["visual_pos"].shape[1]])
        words.append((model.lm_head(text), row["labels"][0]))
        regions.append((model.region_head(image), row["region_labels"][0]))
    expected = {
        name: functional.cross_entropy(*map(torch.cat, zip(*parts, strict=True)))
        for name, parts in (("mlm", words), ("obj", regions))
    }
    output = model(**batch)
    torch.testing.assert_close(output.losses, expected)
    torch.testing.assert_close(output.loss, expected["mlm"] + expected["obj"])
    assert output.logits is None
    assert len(output.labelled_logits) == (batch["labels"] != -100).sum()


def test_translation_loss_equals_unpadded_torch_layers():
    model, batch = make_translator(label_smoothing=0.3), make_sources()
    targets = make_sources(1)
    logits, labels = [], []
    for index in range(5):
        source, target = (
            encode_reference(model.vtlm, select_row(batch, index)),
            select_row(targets, index)["input_ids"][0],
        )
        states = embed(model.decoder.embeddings, torch.tensor([EOS, *target[:-1]]), 0, torch.arange(len(target)))
        for layer in model.decoder.layer:
            states = build_torch_layer(layer)(
                states, source, nn.Transformer.generate_square_subsequent_mask(len(target))
            )
        logits.append(model.lm_head(states))
        labels.append(target)
    batch["labels"] = targets["input_ids"].where(targets["attention_mask"].bool(), -100)
    torch.testing.assert_close(model(**batch).loss, functional.cross_entropy(torch.cat(logits), torch.cat(labels)))
    model.training = True  # Smoothing, but no dropout.
    smoothed = functional.cross_entropy(torch.cat(logits), torch.cat(labels), label_smoothing=0.3)
    torch.testing.assert_close(model(**batch).loss, smoothed)


def test_batch_without_targets_has_zero_loss_and_finite_gradients():
    model, batch = make_model().train(), make_pairs()
    loss = model(**batch | {name: torch.full_like(batch[name], -100) for name in ("labels", "region_labels")}).loss
    loss.backward()
    assert loss == 0
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_masked_regions_and_text_only_hide_features():
    model, batch = make_model(), make_pairs()
    changed = batch | {"visual_feats": batch["visual_feats"] + batch["masked_regions"][:, :, None]}
    assert model(**changed).loss == model(**batch).loss
    other = batch | {"visual_feats": batch["visual_feats"] + 1}
    assert model(**other).loss != model(**batch).loss
    assert model(**other, text_only=True).loss == model(**batch, text_only=True).loss


@pytest.mark.parametrize("model_class", [VtlmForPreTraining, VtlmForConditionalGeneration])
def test_gradient_checkpointing_preserves_gradients(model_class):
    batch = (
        make_pairs()
        if model_class is VtlmForPreTraining
        else make_sources() | {"labels": make_sources(1)["input_ids"]}
    )
    gradients = []
    for checkpointing in (False, True):
        model = make_model(model_class).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model(**batch).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_from_vtlm_copies_weights_and_initializes_cross_attention(tmp_path):
    pretrained = make_model()
    pretrained.save_pretrained(tmp_path)
    model, report = VtlmForConditionalGeneration.from_vtlm(tmp_path, hidden_dropout_prob=0.2)
    for original, encoder, decoder in zip(pretrained.vtlm.layer, model.vtlm.layer, model.decoder.layer, strict=True):
        for expected, actual in (
            (original, encoder),
            (original.attention, decoder.attention),
            (original.attention.self, decoder.crossattention.att),
            (original.attention.output, decoder.crossattention.output),
            (original.output, decoder.output),
        ):
            torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(model.lm_head.state_dict(), pretrained.lm_head.state_dict(), atol=0, rtol=0)
    assert model.lm_head.weight is model.decoder.embeddings.word_embeddings.weight
    assert len({weight.data_ptr() for weight in model.state_dict().values()}) == len(model.state_dict()) - 1
    assert report.copied.keys() == model.state_dict().keys()
    assert str(report).endswith(
        "20 of them from self-attention into cross-attention. Fresh: nothing. Unused: region_head."
    )
    assert model.config.hidden_dropout_prob == 0.2


def test_from_vtlm_reports_uncopied_and_unused_visual_layers():
    _, report = VtlmForConditionalGeneration.from_vtlm(make_model(text_only=True), text_only=False)
    assert "Fresh: vtlm.region_embeddings.features, vtlm.region_embeddings.boxes." in str(report)
    _, report = VtlmForConditionalGeneration.from_vtlm(make_model(), text_only=True)
    assert "Unused: vtlm.region_embeddings.features, vtlm.region_embeddings.boxes, region_head." in str(report)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"num_attention_heads": 4},
        {"source_language": "de"},
        {"dropout": 0},
    ],
)
def test_from_vtlm_rejects_incompatible_settings(settings):
    with pytest.raises(ValueError, match=r"source model|no setting"):
        VtlmForConditionalGeneration.from_vtlm(make_model(), **settings)


def test_auto_classes_load_matching_architecture_only(tmp_path):
    pretrained, translator, batch = make_model(), make_translator(), make_sources()
    translator.set_search(num_beams=3, length_penalty=0.6)
    for model, auto in ((pretrained, AutoModelForPreTraining), (translator, AutoModelForSeq2SeqLM)):
        directory = tmp_path / auto.__name__
        model.save_pretrained(directory)
        loaded = auto.from_pretrained(directory)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert loaded.lm_head.weight is getattr(loaded, "decoder", loaded.vtlm).embeddings.word_embeddings.weight
        encoder = AutoModel.from_pretrained(directory)
        assert isinstance(encoder, VtlmModel)
        torch.testing.assert_close(encoder(**batch)[0], model.vtlm(**batch)[0])
    search = loaded.generation_config
    assert (search.num_beams, search.length_penalty, search.early_stopping) == (3, 0.6, "never")
    with pytest.raises(ValueError, match="from_vtlm"):
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "AutoModelForPreTraining")
    with pytest.raises(ValueError, match="is a translator"):
        AutoModelForPreTraining.from_pretrained(tmp_path / "AutoModelForSeq2SeqLM")


def test_resize_token_embeddings_updates_encoder_decoder_and_head():
    model = make_translator()
    model.resize_token_embeddings(50, mean_resizing=False)
    batch = make_sources()
    batch["input_ids"][:, 1] = 49
    assert model(**batch, decoder_input_ids=batch["input_ids"]).logits.shape[2] == 50
    assert model.lm_head.weight is model.decoder.embeddings.word_embeddings.weight
