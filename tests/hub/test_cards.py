from dataclasses import replace
from pathlib import Path

import pytest
from hub_cases import extract_code_blocks
from huggingface_hub import ModelCard
from launching import read_result, run_without_package

from hf_vlmask import MaskingStrategy
from hf_vlmask.hub.cards import render_card

EXAMPLE_CARDS = Path(__file__).parents[2] / "model_cards"
RUNS = {
    "lxmert": ["pretrain", "--strategy", "objects"],
    "text_only": ["pretrain", "--config_overrides", "text_only=true", "--do_train", False],
    **{task: ["finetune", "--task", task] for task in ("vqa", "nlvr2", "retrieval")},
    "vtlm": ["pretrain", "--model_type", "vtlm", "--strategy", "people_pronouns"],
    "mmt": ["finetune", "--num_beams", 1],
    "nmt": ["finetune", "--num_beams", 1, "--config_overrides", "text_only=true"],
}


@pytest.mark.slow
def test_run_writes_card_with_results_and_runnable_snippet(vlmask, pretrain_flags, vtlm_flags, tmp_path):
    code = []
    for name, (command, *flags) in RUNS.items():
        make_flags = vtlm_flags if name in ("vtlm", "mmt", "nmt") else pretrain_flags
        vlmask(command, *make_flags(tmp_path / name, *flags, "--max_eval_samples", 8))
        card, result = ModelCard.load(tmp_path / name / "README.md"), read_result(tmp_path / name)
        assert card.data.eval_results
        for score in card.data.eval_results:
            assert score.metric_value == pytest.approx(result["metrics"][f"eval_{score.metric_type}"], abs=1e-4)
        assert "synthetic toy corpus, and does not generalize" in card.text
        assert result["data"]["fingerprint"] in card.text
        if name in ("lxmert", "vtlm"):
            assert f"strategy **{flags[-1]}**" in card.text
            assert f"{result['masking']['rate']:.1%} of the tokens" in card.text
        code += extract_code_blocks(card.text)
    assert run_without_package("print('next')\n".join(["", *code]), tmp_path).count("next\n") == len(RUNS)


def test_card_escapes_user_supplied_names(run, tmp_path):
    markup = "<img src=x> | [a](b) *c*\n# d ```"
    replace(MaskingStrategy.load("baseline"), name=markup).save_pretrained(tmp_path)
    card = render_card(run("run", "--strategy", tmp_path)[1], f'{markup}"')
    assert r"**\<img src=x\> \| \[a\](b) \*c\* \# d \`\`\`**" in card
    variables = {}
    exec(next(line for line in extract_code_blocks(card)[0].splitlines() if line.startswith("name =")), variables)
    assert variables["name"] == ModelCard(card).data.model_name == f'{markup}"'


@pytest.mark.parametrize("has_training_result", [False, True])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "dimension 8, from detr"),
        ({"task": "vqa", "extractor": None, "masking_strategy": None}, "fine-tuned for the task vqa"),
        ({"visual_feat_dim": None, "extractor": None}, "| Image input | Pixels |"),
        ({"text_only": True}, "text-only baseline"),
    ],
)
def test_family_without_template_gets_generic_card(values, expected, has_training_result):
    result = read_result(EXAMPLE_CARDS / "lxmert_mlm") if has_training_result else {}
    model = {"task": "pretrain", "model_type": "toy", "text_only": False, "visual_feat_dim": 8}
    model |= {"extractor": {"name": "detr", "kind": "detector"}}
    model |= {"masking_strategy": MaskingStrategy.load("objects").to_dict()}
    text = ModelCard(render_card(result | {"model": model | values}, "ada/toy")).text
    assert "A toy model" in text and expected in text and not text.rstrip().endswith("Citations")
    (code,) = extract_code_blocks(text)
    compile(code, "card", "exec")


@pytest.mark.parametrize("family", ["lxmert_mlm", "vtlm", "fusion", "fusion_retrieval", "seq2seq"])
def test_example_cards_match_templates(family):
    directory = EXAMPLE_CARDS / family
    assert (directory / "README.md").read_text() == render_card(read_result(directory), family)
