"""Small synthetic stores and corpora."""

import shutil

import numpy as np
from datasets import Dataset, DatasetDict, Features, Translation, Value

from hf_vlmask.features import FeatureStore, FeatureWriter
from hf_vlmask.preparation import prepare_corpus

TINY_LXMERT = "hidden_size=32,num_attention_heads=2,intermediate_size=32,l_layers=1,r_layers=1,x_layers=1"
TINY_RUN = ["--per_device_train_batch_size", "8", "--disable_tqdm", "true", "--use_cpu"]


def write_store(directory, seeds, extractor=None):
    """`seeds` maps each image ID to the seed of its content. Equal seeds are duplicates."""
    with FeatureWriter(directory, extractor or {"name": "test"}, 8) as writer:
        for image_id, seed in seeds.items():
            # An extractor's rounding differs between batches, so only the checksum identifies its images.
            generator = np.random.default_rng([seed, len(writer.checksums)] if extractor else seed)
            regions = {"features": generator.random((2, 8)), "boxes": np.zeros((2, 4))}
            writer.add(str(image_id), regions, checksum=seed + 1 if extractor else None)
    return FeatureStore.load(directory)


def build_captions(text="a dog runs on the sand", **splits):
    return DatasetDict(
        {
            split: Dataset.from_dict({"image_id": list(map(str, image_ids)), "text": [text] * len(image_ids)})
            for split, image_ids in splits.items()
        }
    )


def build_pairs(**splits):
    """Each split is a list of (German, French) pairs, without images."""
    features = Features(image_id=Value("string"), translation=Translation(["de", "fr"]))
    rows = {
        split: [
            {"image_id": f"{split}-{index}", "translation": {"de": source, "fr": target}}
            for index, (source, target) in enumerate(pairs)
        ]
        for split, pairs in splits.items()
    }
    return DatasetDict({split: Dataset.from_list(pairs, features) for split, pairs in rows.items()})


def prepare_captions(directory, text="a dog runs on the sand", image_count=40, **options):
    """Write `directory`/features and `directory`/data."""
    store = write_store(directory / "features", {index: index for index in range(image_count)})
    options = {"vocab_size": 200, "spacy_model": "none", "language": "en"} | options
    return prepare_corpus(build_captions(text, train=range(image_count)), store, directory / "data", **options)


def interrupt_run(directory, last_step):
    """Reset a finished run to its state after a kill that followed the checkpoint of `last_step`."""
    for path in list(directory.iterdir()):
        if path.is_file():
            path.unlink()
        elif path.name == "adapter" or int(path.name.removeprefix("checkpoint-")) > last_step:
            shutil.rmtree(path)
    (directory / "_unfinished").touch()
