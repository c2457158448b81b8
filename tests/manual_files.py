"""Synthetic versions of the files and Hub models that the manual names, with the text of the toy corpus."""

import json
import shlex
from pathlib import Path

import numpy as np
import transformers
from corpus_cases import TINY_LXMERT
from datasets import Dataset
from launching import EXAMPLES
from PIL import Image

from hf_vlmask import load_corpus, train_joint_tokenizer, train_tokenizer
from hf_vlmask.cli import main
from hf_vlmask.corpora.toy_scenes import draw_scenes

SCENE_COUNT = 36
TINY_VTLM = "hidden_size=32,num_attention_heads=2,intermediate_size=32,num_hidden_layers=1"
MODEL_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
FEW_STEPS = "--max_steps 2 --per_device_train_batch_size 4 --max_eval_samples 4"
COMMANDS = f"""
    extract photos --output_dir features
    prepare captions captions.csv --features features --output_dir data
    prepare gqa train.json validation=testdev.json --features features --output_dir gqa
    prepare multi30k multi30k --features features --output_dir pairs
    pretrain --dataset data --output_dir run --config_overrides {TINY_LXMERT} {FEW_STEPS}
    finetune --dataset gqa --task gqa --model_name_or_path run --output_dir tuned {FEW_STEPS}
    finetune --dataset pairs --output_dir mmt --config_overrides {TINY_VTLM} --num_beams 2 {FEW_STEPS}
    evaluate mmt --dataset pairs --output first.json
    evaluate mmt --dataset pairs --output second.json --num_beams 1
"""


def create_manual_files(detector):
    """Create the files in the working directory."""
    corpus = {split: rows.to_list() for split, rows in load_corpus("toy", num_images=SCENE_COUNT).items()}
    rows = [row for split_rows in corpus.values() for row in split_rows]
    write_images([*{row["image_id"] for row in rows}, "1007129816", "beach/007"])
    write_text_files(corpus, rows)
    write_image_datasets(rows)
    save_models(detector, [row["text"] for row in rows])
    for command in COMMANDS.strip().splitlines():
        assert main(shlex.split(command)) == 0
    links = {"examples": EXAMPLES, "baseline": "run", "objects": "run", "detr-resnet-50": "facebook/detr-resnet-50"}
    for name, target in links.items():
        Path(name).symlink_to(target)


def write_lines(name, lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def write_images(names):
    Path("photos/beach").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in [*(f"photos/{name}" for name in sorted(names)), "photo"]:
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(f"{name}.jpg")


def write_text_files(corpus, rows):
    write_lines("captions.csv", ["image,caption", *(f"{row['image_id']}.jpg,{row['text']}" for row in rows)])
    write_lines("ratings.txt", ["Word,Conc.M", "ball,5", "red,4"])
    graphs = {scene.image_id: scene.scene_graph() for scene in draw_scenes(0, SCENE_COUNT)}
    write_lines("val_sceneGraphs.json", [json.dumps(graphs)])
    for split, stem, release_name in (
        ("train", "a", "train"),
        ("validation", "b", "val"),
        ("test", "test", "test_2016_flickr"),
    ):
        split_rows = corpus[split]
        write_lines(
            f"{stem}.jsonl", [json.dumps({"image": row["image_id"], "caption": row["text"]}) for row in split_rows]
        )
        for name in (f"{stem}.ids", f"multi30k/image_splits/{release_name}.txt"):
            write_lines(name, [f"{row['image_id']}.jpg" for row in split_rows])
        for language, source in {"en": "en", "pt": "pt", "de": "pt"}.items():  # The German files contain Portuguese.
            for name in (f"{stem}.{language}", f"multi30k/raw/{release_name}.{language}"):
                write_lines(name, [row["translation"][source] for row in split_rows])
    for split, name in (("train", "train.json"), ("test", "testdev.json")):
        questions = [
            {"question_id": f"{split}{index}", "img_id": row["image_id"], "sent": row["text"]}
            | {"label": {row["answers"][0]: 1.0}}
            for index, row in enumerate(corpus[split])
            if row["answers"]
        ]
        write_lines(name, [json.dumps(questions)])


def write_image_datasets(rows):
    captions = {row["image_id"]: row["text"] for row in rows}
    write_lines(
        "photos/metadata.csv", ["file_name,caption", *(f"{name}.jpg,{text}" for name, text in captions.items())]
    )
    images = [{"bytes": Path(f"photos/{name}.jpg").read_bytes(), "path": f"{name}.jpg"} for name in captions]
    Path("parquet").mkdir()
    Dataset.from_dict({"image": images, "caption": list(captions.values())}).to_parquet("parquet/train.parquet")


def save_models(detector, texts):
    """Save tiny models in directories named after Hub IDs, which `from_pretrained` then loads instead."""
    transformers.set_seed(0)
    tokenizer = train_tokenizer(texts, 200)
    tokenizer.save_pretrained("google-bert/bert-base-uncased")
    roberta = transformers.XLMRobertaConfig(
        vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **MODEL_SIZES
    )
    for component in (tokenizer, transformers.XLMRobertaForMaskedLM(roberta)):
        component.save_pretrained("FacebookAI/xlm-roberta-base")
    distilbert = transformers.DistilBertConfig(vocab_size=len(tokenizer), dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    for component in (tokenizer, transformers.DistilBertForMaskedLM(distilbert)):
        component.save_pretrained("distilbert/distilbert-base-uncased")
    siglip = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=32, **MODEL_SIZES))
    for component in (siglip, transformers.SiglipImageProcessor(size={"height": 32, "width": 32})):
        component.save_pretrained("google/siglip-base-patch16-224")
    vilt = transformers.ViltConfig(vocab_size=len(tokenizer), image_size=32, patch_size=16, **MODEL_SIZES)
    processor = transformers.ViltImageProcessor(size={"shortest_edge": 32}, size_divisor=16)
    for component in (tokenizer, processor, transformers.ViltForMaskedLM(vilt)):
        component.save_pretrained("dandelin/vilt-b32-mlm")
    for component in (
        transformers.Dinov2Model(transformers.Dinov2Config(**MODEL_SIZES)),
        transformers.BitImageProcessor(),
    ):
        component.save_pretrained("facebook/dinov2-small")
    prefixes = {"translation_en_to_de": {"prefix": "a: "}}
    translator_tokenizer = train_joint_tokenizer(texts, 300)
    t5_sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 300}
    token_ids = {name: getattr(translator_tokenizer, name) for name in ("eos_token_id", "pad_token_id")}
    t5 = transformers.T5Config(**t5_sizes, **token_ids, task_specific_params=prefixes)
    for component in (translator_tokenizer, transformers.T5ForConditionalGeneration(t5)):
        component.save_pretrained("google-t5/t5-small")
    config = transformers.DetrConfig.from_pretrained(detector, num_queries=36, id2label={0: "person", 1: "dog"})
    detr = transformers.DetrForObjectDetection(config)
    detr.class_labels_classifier.bias.data[0] = 100  # Random weights may detect no person, which `people` requires.
    for component in (detr, transformers.AutoImageProcessor.from_pretrained(detector)):
        component.save_pretrained("facebook/detr-resnet-50")
