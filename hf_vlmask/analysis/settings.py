"""The settings of evaluations and probes. Each field is also a flag, so this module imports nothing slow."""

from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError
from ..settings import parse_candidates


def _option(default: Any, help: str, **argparse_options: Any) -> Any:
    return field(default=default, metadata={"help": help, **argparse_options})


@dataclass(kw_only=True)
class DataSettings:
    dataset: str | None = _option(None, "prepared data, or captions with images (default: the toy corpus)")
    features: str | None = _option(None, "the feature store (default: that of the dataset)")
    overwrite: bool = _option(False, "replace existing output")


@dataclass(kw_only=True)
class CaptionSettings:
    images: str | None = _option(None, "for a model that reads pixels: a directory or dataset with the images")
    image_column: str | None = _option(None, "for data that is not prepared: the column with the image or its name")
    text_column: str | None = _option(None, "for data that is not prepared: the column with the captions")
    spacy_model: str | None = _option(None, "for data that is not prepared: the spaCy pipeline, or none")

    def get_caption_options(self) -> dict[str, Any]:
        """Return these settings, as arguments of `load_prepared`."""
        return {option.name: getattr(self, option.name) for option in fields(CaptionSettings)}


@dataclass(kw_only=True)
class ModelSettings(DataSettings):
    model: str = _option(MISSING, "a model directory or Hub ID")
    batch_size: int = _option(64, "(default: %(default)s)")
    device: str | None = _option(None, "such as cpu or cuda:1 (default: an accelerator if there is one)")
    bf16: bool = _option(False, "faster, but near ties may then depend on the batch")


@dataclass(kw_only=True)
class TranslatorSettings(ModelSettings):
    languages: list[str] | None = _option(None, "for a Hub translator: source and target (default: the dataset's)")


@dataclass(kw_only=True)
class InferenceSettings(TranslatorSettings):
    """The settings that translation and evaluation share."""

    split: str | None = _option(None, "(default: test if it has labels, or else validation)")
    output: Path | None = _option(None, "a file for the translations (default: print them)")
    num_beams: int | None = _option(None, "translation: the beam size (default: the model's)")
    length_penalty: float | None = _option(None, "translation: the exponent of the length (default: the model's, 1)")


@dataclass(kw_only=True)
class EvaluationSettings(CaptionSettings, InferenceSettings):
    """The settings of `evaluate`."""

    output: Path | None = _option(None, "a JSON file for the scores, settings and predictions")
    metrics: list[str] | None = _option(None, "translation: bleu, chrf, meteor, meteor_no_synonyms, pronoun_accuracy")
    pronouns: list[str] | None = _option(None, "translation: a set (default: gendered), LANGUAGE=SET or LANGUAGE=FILE")
    submission: Path | None = _option(None, "write a file for the task's evaluation server", metavar="FILE")
    num_candidates: int | str | None = _option(
        None, "retrieval: all, or the images in a pool (default: all with embeddings, else 50)", type=parse_candidates
    )
    shortlist_size: int | None = _option(None, "retrieval: the candidates that are reranked per query (default: 5)")
    shortlist_model: str | None = _option(None, "retrieval: a pretrained CLIP or SigLIP that adds its embeddings")
    shortlist_weight: float | None = _option(None, "retrieval: the weight of that model's logits (default: 3)")
    max_length: int | None = _option(
        None, "except for translation: truncate to this many tokens (default: as trained)"
    )


@dataclass(kw_only=True)
class ProbeSettings(CaptionSettings, DataSettings):
    split: str = _option("validation", "(default: validation)")
    output_dir: str | None = _option(None, "a directory for result.json and any tables (default: only print)")


@dataclass(kw_only=True)
class SentenceProbeSettings(ProbeSettings):
    max_sentences: int | None = _option(None, "probe a fixed random sample of this size")


@dataclass(kw_only=True)
class ModelProbeSettings(ProbeSettings, ModelSettings):
    batch_size: int = _option(128, "(default: %(default)s)")
    tokenizer: str | None = _option(None, "for a pretrained checkpoint that has none")
    max_length: int | None = _option(
        None, "truncate sentences, but not pairs, to this many tokens (default: as trained)"
    )
    seed: int = _option(0, "seeds the masks, the swapped images and the examples")


@dataclass(kw_only=True)
class AblationSettings:
    without: Literal["removed", "zeroed", "swapped"] | None = _option(
        None, "the image ablation: no image, zeroed features or another image (the default)"
    )


@dataclass(kw_only=True)
class UnitSettings:
    unit: Literal["word", "piece"] = _option(
        "word", "mask all tokens of a word together (the default), or one token, as the papers do"
    )


@dataclass(kw_only=True)
class DeltaImageLossSettings(UnitSettings, AblationSettings, SentenceProbeSettings, ModelProbeSettings):
    data_fraction: float = _option(1.0, "probe only the images of a run with this data_fraction")
    subset_seed: int = _option(0, "that run's subset_seed")


@dataclass(kw_only=True)
class WordClassesSettings(AblationSettings, SentenceProbeSettings, ModelProbeSettings):
    model: list[str] = _option(MISSING, "model directories or Hub IDs")  # type: ignore[assignment]


@dataclass(kw_only=True)
class PromptsSettings(ModelProbeSettings):
    prompt: list[str] | None = _option(
        None, "a sentence with one [MASK]; can be repeated (default: the paper's three)", action="append", nargs=None
    )
    scene_graphs: list[str] | None = _option(None, "the true objects (default: caption nouns)", metavar="FILE")
    coco: list[str] | None = _option(None, "the true objects, from COCO's instances_*.json", metavar="FILE")
    max_k: int = _option(20, "the number of predictions to score (default: 20)")
    max_images: int | None = _option(None, "probe a random sample of this size")

    def __post_init__(self) -> None:
        if self.scene_graphs and self.coco:
            raise InputError("Specify `scene_graphs` or `coco`, not both.")


@dataclass(kw_only=True)
class SwappedImagesSettings(UnitSettings, SentenceProbeSettings, ModelProbeSettings, TranslatorSettings):
    shuffles: int = _option(3, "the number of image permutations (default: 3)")
    contrastive: str | None = _option(None, "pairs in CoMMuTE's format, such as its en-de/", metavar="DIRECTORY")
    contrastive_features: str | None = _option(None, "the feature store of those pairs (default: the dataset's)")
    metrics: list[str] | None = _option(None, "as in `vlmask evaluate`")
    pronouns: list[str] | None = _option(None, "as in `vlmask evaluate`")

    def __post_init__(self) -> None:
        if self.contrastive_features and not self.contrastive:
            raise InputError("`contrastive_features` needs `contrastive`. Specify both, or neither.")


@dataclass(kw_only=True)
class DegradedSourceSettings(SentenceProbeSettings, TranslatorSettings):
    words: str = _option("colors", "what to mask: colors (the default), people, nouns, or a file of words")
    control: str | None = _option(None, "a text-only translator to score on the same sources", metavar="MODEL")
    num_beams: int | None = _option(None, "the beam size of both models (default: the first model's)")
    seed: int = _option(0, "seeds the wrong images")


@dataclass(kw_only=True)
class TaggingSettings(SentenceProbeSettings):
    scene_graphs: list[str] | None = _option(None, "GQA's or Visual Genome's", metavar="FILE", required=True)


PROBE_SETTINGS: dict[str, type[ProbeSettings]] = {
    "delta-image-loss": DeltaImageLossSettings,
    "word-classes": WordClassesSettings,
    "prompts": PromptsSettings,
    "swapped-images": SwappedImagesSettings,
    "degraded-source": DegradedSourceSettings,
    "tagging": TaggingSettings,
}
