"""The probes, compared with unbatched loops over the transformers models and with hand-computed examples."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import probe_cases as cases
import pyarrow.parquet as pq
import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from launching import read_result
from scipy import stats
from transformers import LxmertConfig, LxmertForPreTraining

from hf_vlmask import InputError, annotate, load_corpus, train_joint_tokenizer, train_tokenizer
from hf_vlmask.analysis.probes import (
    ContrastivePairs,
    MaskedModel,
    ProbeData,
    batch_reader,
    delta_image_loss,
    prompt_objects,
    swapped_images,
    tagging_accuracy,
    word_classes,
)
from hf_vlmask.analysis.probes.intervals import MeansByImage
from hf_vlmask.analysis.probes.prompts import PROMPTS
from hf_vlmask.corpora.toy_scenes import FEATURE_DIM
from hf_vlmask.preparation.subsets import choose_other_images
from hf_vlmask.training import parse_pretrain_arguments, pretrain

RELEASED_COLUMNS = """
    sent img_id_with_img lm_label_token loss_gap ind_loss_with_img ind_loss_false_img conf_gap conf_of_label_with_img
    conf_of_label_false_img top_5_preds_token_with_img top_5_preds_token_false_img tagged_pos label_in_top_5_with_img
    label_in_top_5_false_img
""".split()


@pytest.fixture
def data(toy, toy_dir, monkeypatch):
    monkeypatch.setattr(batch_reader, "BATCH_ROW_COUNT", 5)
    return ProbeData.load(toy_dir, max_sentences=12)


@pytest.fixture(scope="module")
def wordpiece(toy):
    """A small vocabulary, so that most words have several tokens."""
    return train_tokenizer([*toy.splits["train"]["text"][:], *PROMPTS], 90)


@pytest.fixture(scope="module")
def joint(toy):
    return train_joint_tokenizer([text for pair in toy.splits["train"]["translation"] for text in pair.values()], 330)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    flags = "--use_cpu --disable_tqdm true --max_steps 400 --learning_rate 2e-3 --mask_rate 0.3 --losses mlm obj"
    flags += " --max_eval_samples 8 --config_overrides hidden_size=64,intermediate_size=64,l_layers=1,x_layers=1"
    flags += ",hidden_dropout_prob=0,attention_probs_dropout_prob=0,initializer_range=0.1"
    pretrain(*parse_pretrain_arguments([*flags.split(), "--output_dir", str(directory)]))
    AcceleratorState._reset_state(reset_partial_state=True)
    return directory


def build_reference_model(model):
    reference = LxmertForPreTraining(LxmertConfig(vocab_size=len(model.tokenizer), **cases.LXMERT_SIZES))
    reference.load_state_dict(model.model.state_dict())
    return reference.eval()


def build_image_inputs(store, image_id, is_zeroed=False):
    regions = {name: torch.from_numpy(values).float()[None] for name, values in store[image_id].items()}
    return {"visual_feats": regions["features"] * (not is_zeroed), "visual_pos": regions["boxes"]}


def compute_reference_logits(reference, ids, image):
    """Without an image, the cross-attention blocks return their input unchanged."""
    blocks = [] if image else [layer.visual_attention for layer in reference.lxmert.encoder.x_layers]
    hooks = [block.register_forward_hook(lambda _, inputs, output: (inputs[0],)) for block in blocks]
    dummy_image = {"visual_feats": torch.rand(1, 2, FEATURE_DIM), "visual_pos": torch.rand(1, 2, 4)}
    logits = reference(ids[None], **image or dummy_image).prediction_logits[0].detach()
    for hook in hooks:
        hook.remove()
    return logits


def read_table(directory):
    return pq.read_table(directory / "delta_image_loss.parquet").to_pylist()


def assert_row(row, view, logits, labels, tokenizer):
    top = logits.topk(5).indices
    assert row[f"ind_loss_{view}"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4)
    assert row[f"conf_of_label_{view}"] == pytest.approx(logits.gather(1, labels[:, None]).mean().item(), abs=1e-4)
    assert row[f"top_5_preds_token_{view}"] == [
        " ".join(tokenizer.convert_ids_to_tokens(ids)) for ids in top.T.tolist()
    ]
    assert row[f"label_in_top_5_{view}"] == (top == labels[:, None]).any(1).all()
    assert row["lm_label_token"] == " ".join(tokenizer.convert_ids_to_tokens(labels.tolist()))
    assert row["loss_gap"] == pytest.approx(row["ind_loss_false_img"] - row["ind_loss_with_img"], abs=1e-5)
    assert row["conf_gap"] == pytest.approx(row["conf_of_label_with_img"] - row["conf_of_label_false_img"], abs=1e-5)


@pytest.mark.parametrize(
    ("without", "unit"), [("removed", "word"), ("zeroed", "word"), ("swapped", "word"), ("removed", "piece")]
)
def test_delta_image_loss_matches_transformers_lxmert_loop(without, unit, data, wordpiece, tmp_path):
    model = replace(cases.lxmert(wordpiece), max_length=64)
    delta_image_loss(model, data, tmp_path / "probe", without=without, unit=unit)
    reference, table = build_reference_model(model), read_table(tmp_path / "probe")
    assert list(table[0])[:14] == RELEASED_COLUMNS
    assert any(" " in row["lm_label_token"] for row in table) == (unit == "word")
    for index, sentence in enumerate(data.rows):
        encoded, words = wordpiece(sentence["text"]), sentence["text"].split()
        ids, word_ids = torch.tensor(encoded.input_ids), np.array(encoded.word_ids()[1:-1])
        groups = [np.flatnonzero(word_ids == word) + 1 for word in range(len(words))]
        groups = groups if unit == "word" else [[position] for group in groups for position in group]
        for row, positions in zip((row for row in table if row["sentence_index"] == index), groups, strict=True):
            assert (row["sent"], row["word"]) == (sentence["text"], words[word_ids[positions[0] - 1]])
            assert row["img_id_with_img"] == sentence["image_id"] != row["img_id_false_img"]
            masked = ids.index_fill(0, torch.tensor(positions), wordpiece.mask_token_id)
            other = row["img_id_false_img"] or sentence["image_id"]
            images = {"with_img": build_image_inputs(data.store, sentence["image_id"])}
            images["false_img"] = without != "removed" and build_image_inputs(data.store, other, without == "zeroed")
            for view, image in images.items():
                assert_row(
                    row, view, compute_reference_logits(reference, masked, image)[positions], ids[positions], wordpiece
                )


def build_pair_inputs(tokenizer, source, target):
    token_ids = [tokenizer(text).input_ids for text in (source, target)]
    langs, positions = (
        [2] * len(token_ids[0]) + [0] * len(token_ids[1]),
        [*range(len(token_ids[0])), *range(len(token_ids[1]))],
    )
    return torch.tensor(token_ids[0] + token_ids[1]), {
        "langs": torch.tensor([langs]),
        "position_ids": torch.tensor([positions]),
    }


def find_token_positions(tokenizer, text, start, end):
    offsets = tokenizer(text, return_offsets_mapping=True).offset_mapping
    return [index for index, (first, last) in enumerate(offsets) if start - 1 <= first < end and last > first]


@torch.no_grad()
def test_delta_image_loss_matches_vtlm_loop(data, joint, tmp_path):
    model = cases.vtlm(joint)
    delta_image_loss(model, data, tmp_path / "probe", without="removed")
    table = read_table(tmp_path / "probe")
    assert len(table) == sum(len(text.split()) for pair in data.rows["translation"] for text in pair.values())
    for row in table:
        source, target = row["sent"].split("\n")
        ids, position_inputs = build_pair_inputs(joint, source, target)
        in_target = row["language"] == "en"
        start = row["word_start"] - in_target * (len(source) + 1)
        positions = find_token_positions(joint, target if in_target else source, start, start + len(row["word"]))
        positions = torch.tensor(positions) + in_target * len(joint(source).input_ids)
        masked = ids.index_fill(0, positions, joint.mask_token_id)[None]
        views = {"with_img": build_image_inputs(data.store, row["img_id_with_img"]), "false_img": {"text_only": True}}
        for view, image in views.items():
            assert_row(
                row, view, model.model(masked, **position_inputs, **image).logits[0, positions], ids[positions], joint
            )
        assert (row["tagged_pos"] is not None) == in_target


@pytest.mark.parametrize("family", ["lxmert", "vtlm"])
def test_removed_image_has_no_effect_and_text_only_model_has_zero_gap(family, data, joint, make_store, tmp_path):
    build = getattr(cases, family)
    other = replace(data, store=make_store(list(data.store), width=FEATURE_DIM))
    for name, probe_data in (("first", data), ("second", other)):
        delta_image_loss(build(joint), probe_data, tmp_path / name, without="removed")
    for first, second in zip(read_table(tmp_path / "first"), read_table(tmp_path / "second"), strict=True):
        assert all(first[name] == second[name] for name in RELEASED_COLUMNS if name.endswith("false_img"))
        assert first["ind_loss_with_img"] != second["ind_loss_with_img"]
    for without in ("removed", "zeroed", "swapped"):
        delta_image_loss(build(joint, text_only=True), data, tmp_path / without, without=without)
        assert {row["loss_gap"] for row in read_table(tmp_path / without)} == {0}


def test_delta_image_loss_skips_truncated_words(data, wordpiece, tmp_path):
    result = delta_image_loss(replace(cases.lxmert(wordpiece), max_length=7), data, tmp_path / "probe")
    assert result["data"]["probed"]["cut_sentences"] == 12
    words = sum(len(text.split()) for text in data.rows["text"])
    assert result["data"]["probed"]["skipped_words"] == words - len(read_table(tmp_path / "probe"))
    for row in read_table(tmp_path / "probe"):
        assert row["lm_label_token"].replace(" ##", "") == row["word"]


def test_objects_rank_above_stop_words_on_toy_corpus(trained, vlmask, tmp_path):
    assert "Δ image loss by class" in vlmask("probe", "delta-image-loss", trained, "--output_dir", tmp_path / "probe")
    classes = {entry["name"]: entry for entry in read_result(tmp_path / "probe")["classes"]}
    assert classes["object"]["gap_interval"][0] > classes["stop"]["gap_interval"][1]
    assert (
        classes["object, grounded"]["count"] == classes["concreteness 4 to 5"]["count"] - classes["attribute"]["count"]
    )

    table = pq.read_table(tmp_path / "probe/delta_image_loss.parquet").to_pandas()
    by_image = table[table.word == "the"].groupby("img_id_with_img").loss_gap.mean().astype(float)  # 5 per image.
    words = {row["word"]: row for row in pq.read_table(tmp_path / "probe/words.parquet").to_pylist()}
    assert words["the"]["gap_interval"] == pytest.approx(
        stats.ttest_1samp(by_image, 0).confidence_interval(), abs=1e-5
    )
    assert set(table[table.word == "hat"].tagged_pos) == {"NOUN"}


def test_intervals_cover_true_mean_with_correlated_words():
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(300):
        images = np.sort(rng.integers(40, size=400))
        values, means = (rng.normal(size=40)[images] + rng.normal(size=400))[:, None], MeansByImage(["gap"])
        for indices in np.array_split(np.arange(400), 57):  # Most images span two batches.
            means.add(["all"] * len(indices), images[indices], values[indices])
        summary = means.summarize()["all"]
        assert (summary["gap"], summary["images"]) == (pytest.approx(values.mean()), len(set(images)))
        covered_count += summary["gap_interval"][0] < 0 < summary["gap_interval"][1]
    assert 0.91 < covered_count / 300 < 0.98


def test_word_classes_match_delta_table_and_share_masks_between_models(data, wordpiece, tmp_path):
    is_kept = [text.startswith("what color") for text in data.rows["text"]]  # One object each.
    data, model = replace(data, rows=data.rows.select(np.flatnonzero(is_kept))), cases.lxmert(wordpiece)
    multimodal, text_only = word_classes([model, cases.lxmert(wordpiece, text_only=True)], data, without="removed")[
        "models"
    ]
    delta_image_loss(model, data, tmp_path / "probe", without="removed")
    objects = [row for row in read_table(tmp_path / "probe") if "object" in row["classes"]]
    token_counts = [len(row["lm_label_token"].split()) for row in objects]
    scores = next(entry for entry in multimodal["masks"] if entry["name"] == "one object")
    loss = np.average([row["ind_loss_with_img"] for row in objects], weights=token_counts)
    assert (scores["count"], scores["perplexity_with_image"]) == (
        sum(token_counts),
        pytest.approx(np.exp(loss), rel=1e-4),
    )
    assert scores["gap"] == pytest.approx(
        np.average([row["loss_gap"] for row in objects], weights=token_counts), abs=1e-4
    )
    assert [(entry["name"], entry["count"], 0) for entry in multimodal["masks"]] == [
        (entry["name"], entry["count"], entry["gap"]) for entry in text_only["masks"]
    ]


def test_prompt_scores_match_transformers_lxmert_loop(toy, toy_dir, tmp_path):
    tokenizer, data = train_tokenizer([*toy.splits["train"]["text"][:], *PROMPTS], 1000), ProbeData.load(toy_dir)
    graphs = load_corpus("scene_graphs", cases.write_toy_graphs(tmp_path / "graphs.json"))["train"]
    model, names = cases.lxmert(tokenizer), dict(zip(graphs["image_id"], graphs["objects"], strict=True))
    result, reference = prompt_objects(model, data, annotations=graphs, max_k=60), build_reference_model(model)
    images = sorted(set(data.rows["image_id"]))
    for prompt, scored in zip(PROMPTS, result["prompts"], strict=True):
        ids = torch.tensor(tokenizer(prompt).input_ids)
        for condition in ("image", "removed"):
            hits = []
            for image_id in images:
                logits = compute_reference_logits(
                    reference, ids, condition == "image" and build_image_inputs(data.store, image_id)
                )
                predictions = tokenizer.convert_ids_to_tokens(
                    logits[ids == tokenizer.mask_token_id][0].topk(60).indices
                )
                hits.append(np.isin(predictions, names[image_id]).cumsum())
            recall = np.mean(np.array(hits) / [[len(names[image])] for image in images], axis=0)
            assert recall[-1] > 0
            assert scored["curves"][condition]["recall"] == pytest.approx(recall)
            assert scored["curves"][condition]["precision"] == pytest.approx(np.mean(hits, axis=0) / np.arange(1, 61))
    most_frequent = max(sum(name in names[image] for image in images) for name in data.store.label_names)
    assert result["prompts"][0]["curves"]["commonest"]["precision"][0] == pytest.approx(most_frequent / len(images))


def test_prompts_of_trained_model_outperform_all_controls(trained, vlmask, tmp_path):
    vlmask("probe", "prompts", trained, "--prompt", "a [MASK] holds a hat .", "--output_dir", tmp_path / "probe")
    curves = read_result(tmp_path / "probe")["prompts"][0]["curves"]
    lower_bound = curves.pop("image")["precision_interval"][0][0]
    assert len(curves) == 3 and all(lower_bound > curve["precision_interval"][0][1] for curve in curves.values())


def test_prompts_score_against_coco_boxes_without_text(make_store, wordpiece, vlmask, tmp_path):
    store = make_store(["val2017/000000000007", "val2017/000000000008", "val2017/000000000009"], width=FEATURE_DIM)
    boxes = {
        "images": [{"id": number, "file_name": f"{number:012}.jpg"} for number in (7, 8, 9, 10)],
        "categories": [{"id": 1, "name": "Dog"}, {"id": 2, "name": "hot dog"}],
        "annotations": [
            {"image_id": image, "category_id": category}
            for image, category in ((7, 1), (7, 1), (8, 1), (8, 2), (10, 2))
        ],
    }
    (tmp_path / "instances.json").write_text(json.dumps(boxes))
    build_reference_model(cases.lxmert(wordpiece)).save_pretrained(tmp_path / "reference")
    wordpiece.save_pretrained(tmp_path / "tokenizer")
    flags = ["prompts", tmp_path / "reference", "--features", store.directory, "--coco", tmp_path / "instances.json"]
    assert "--tokenizer" in vlmask("probe", *flags, fails=True)
    vlmask("probe", *flags, "--tokenizer", tmp_path / "tokenizer", "--max_k", 2, "--output_dir", tmp_path / "probe")
    most_frequent = read_result(tmp_path / "probe")["prompts"][0]["curves"]["commonest"]
    assert (most_frequent["precision"], most_frequent["recall"]) == ([1, 0.75], [0.75, 1])


@torch.no_grad()
def test_vtlm_encodes_prompt_as_english_sentence(data, joint):
    model = cases.vtlm(joint)
    (example, *_) = prompt_objects(model, data, prompts=["a [MASK] holds a hat ."])["prompts"][0]["examples"]
    ids = torch.tensor([[*joint("a").input_ids[:-1], joint.mask_token_id, *joint("holds a hat .").input_ids[1:]]])
    logits = model.model(
        ids, langs=torch.zeros_like(ids), **build_image_inputs(data.store, example["image_id"])
    ).logits
    best = logits[ids == joint.mask_token_id][0].topk(5).indices
    assert example["guesses"] == [joint.decode(token_id).strip().lower() for token_id in best]


def test_tagging_accuracy_matches_hand_computed_scores(make_store, wordpiece, tmp_path):
    graph = {"objects": {"0": {"name": "dog", "attributes": ["brown", "wet"], "relations": []}, "1": {"name": "it"}}}
    (tmp_path / "graphs.json").write_text(json.dumps({"1": graph}))
    texts = ["A brown dog and a black cat are on it", "A dog"]
    rows = annotate(Dataset.from_dict({"image_id": ["1", "2"], "text": texts}), wordpiece)
    graphs = load_corpus("scene_graphs", tmp_path / "graphs.json")["train"]
    result = tagging_accuracy(ProbeData(rows, make_store(["1", "2"])), graphs)
    scores = [(entry["accuracy"], entry["precision"], entry["recall"]) for entry in result["classes"]]
    assert scores == [(0.8, 0.5, 0.5), (0.9, 0.5, 1), (0.9, 0, None)]
    assert result["data"]["probed"] == {"sentences": 1, "words": 10, "without_graph": 1}


@torch.no_grad()
def test_masked_last_word_accuracy_matches_loop(trained):
    model, data = MaskedModel.from_pretrained(trained, "cpu"), ProbeData.load(max_sentences=60)
    (score,), swapped_ids, hits = swapped_images(model, data, shuffles=1)["scores"], data.choose_other_images(0), []
    for row in data.rows:
        *start, last, _ = row["text"].split()
        ids = torch.tensor([model.tokenizer(" ".join([*start, "[MASK]"])).input_ids])
        images = (
            build_image_inputs(data.store, image_id) for image_id in (row["image_id"], swapped_ids[row["image_id"]])
        )
        hits.append(
            [model.tokenizer.decode(model.model(ids, **image).logits[0, -2].argmax()) == last for image in images]
        )
    assert [score["right"], score["wrong"]] == pytest.approx(100 * np.mean(hits, axis=0))
    assert score["right"] > 0


@pytest.mark.parametrize("build", [cases.vtlm, cases.translator])
def test_last_words_of_pairs_exclude_trailing_punctuation(build, data):
    pairs = [{"pt": "o cão.", "en": "the hat !"}, {"pt": "o hat", "en": "hat dog"}, {"pt": "hat?!", "en": "a hat"}]
    tokenizer = train_joint_tokenizer([text for pair in pairs * 2 for text in pair.values()])
    model = build(tokenizer)
    model.model.lm_head.bias.data[tokenizer.encode("hat")[1]] = 100
    rows = Dataset.from_dict({"image_id": list(data.store)[:3], "translation": pairs})
    scores = {
        entry["name"]: entry["right"] * 3 / 100 for entry in swapped_images(model, replace(data, rows=rows))["scores"]
    }
    masked = {"last word, source": 2, "last word, target": 2, "last words, both": 1}
    expected = masked if build is cases.vtlm else {"last word": 2}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


@torch.no_grad()
def test_contrastive_accuracy_matches_loop_and_is_50_without_image(data, joint, tmp_path):
    pairs, images, rows = data.rows["translation"][:], list(data.store), []
    for index, (first, second) in enumerate(pairwise(pairs)):
        rows += [(first["pt"], first["en"], second["en"], images[index])]
        rows += [(first["pt"], second["en"], first["en"], images[-index - 1])]
    contrastive = ContrastivePairs.load(cases.write_contrastive(tmp_path / "pairs", rows), ("pt", "en"), data.store)
    translator = cases.translator(joint)
    for layer in translator.model.decoder.layer:  # So that the image matters.
        layer.crossattention.output.dense.weight.mul_(100)
    scores, accuracies = swapped_images(translator, None, contrastive=contrastive)["contrastive"], []
    for source, *targets, image_id in rows:
        inputs = {"input_ids": torch.tensor([joint.encode(source)]), **build_image_inputs(data.store, image_id)}
        correct, incorrect = (
            translator.model(**inputs, labels=torch.tensor([joint.encode(text)[1:]])).loss for text in targets
        )
        accuracies.append(100 * bool(correct < incorrect))
    assert scores["right"] == pytest.approx(np.mean(accuracies)) != 50
    text_only = contrastive.score(cases.translator(joint, text_only=True))
    assert scores["removed"] == text_only["right"] == text_only["removed"] == 50


@pytest.mark.parametrize(
    ("row", "message"),
    [(("a", "b", "c", "absent.jpg"), r"img.order, line 2: .* 'absent'"), (("a", "", "c", "d"), "correct.en, line 2")],
)
def test_invalid_contrastive_files_report_line_number(row, message, data, tmp_path):
    valid_row = ("a", "b", "c", "toy-00001.jpeg")
    directory = cases.write_contrastive(tmp_path / "pairs", [valid_row, row, valid_row])
    with pytest.raises(InputError, match=message):
        ContrastivePairs.load(directory, ("pt", "en"), data.store)
    with pytest.raises(InputError, match=r"no file .*src\.en"):
        ContrastivePairs.load(directory, ("en", "de"), data.store)


@pytest.mark.parametrize("video_count", [1, 2, 7])
def test_swapped_image_comes_from_another_video(video_count):
    images = [f"-video{min(number, video_count - 1):05}_{number}" for number in range(30)]
    swapped_ids = choose_other_images(Dataset.from_dict({"image_id": images * 2}), seed=0)
    prefix = slice(None) if video_count == 1 else slice(11)
    assert sorted(swapped_ids) == sorted(images) and all(
        image[prefix] != other[prefix] for image, other in swapped_ids.items()
    )


def test_probe_overwrites_only_probe_directories_with_overwrite(trained, vlmask, monkeypatch, tmp_path):
    command = ["probe", "delta-image-loss", trained, "--max_sentences", 5, "--output_dir"]
    assert "is not a probe's directory" in vlmask(*command, trained, "--overwrite", fails=True)
    vlmask(*command, tmp_path / "probe")
    before = {path.name: path.read_bytes() for path in (tmp_path / "probe").iterdir()}
    assert "add --overwrite" in vlmask(*command, tmp_path / "probe", fails=True)
    assert "Increase" in vlmask(*command, tmp_path / "probe", "--overwrite", "--max_length", 2, fails=True)
    (tmp_path / "probe/notes.txt").touch()
    assert "would delete notes.txt" in vlmask(*command, tmp_path / "probe", "--overwrite", fails=True)
    assert {name: (tmp_path / "probe" / name).read_bytes() for name in before} == before
    assert [path.name for path in tmp_path.iterdir()] == ["probe"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["delta-image-loss", "--split", "dev"], "It has: train, validation, test"),
        (["delta-image-loss", "--max_sentences", 0], "1 or more"),
        (["delta-image-loss", "--max_sentences", 1, "--without", "swapped"], "two images or more"),
        (["prompts", "--prompt", "a photo"], "must contain [MASK] once"),
        (["prompts", "--max_k", 5000], "--max_k must be"),
        (["swapped-images", "--metrics", "bleu"], "for a translator"),
        (["swapped-images", "--contrastive", "pairs"], "not a translator"),
    ],
)
def test_invalid_probe_flags_report_fix(flags, message, trained, vlmask):
    assert message in vlmask("probe", flags[0], trained, *flags[1:], fails=True)


def test_probe_rejects_other_features_and_missing_mlm_head(trained, make_store, vlmask, tmp_path):
    store = make_store(["toy-02000"], width=FEATURE_DIM)
    assert "other features" in vlmask("probe", "word-classes", trained, "--features", store.directory, fails=True)
    model = MaskedModel.from_pretrained(trained, "cpu")
    for component in (model.model.lxmert, model.tokenizer):
        component.save_pretrained(tmp_path / "bare")
    assert "is missing cls.predictions.bias" in vlmask("probe", "word-classes", tmp_path / "bare", fails=True)
