"""What a pretraining or fine-tuning run trains, and on which data."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from .errors import InputError, check_positive

PRETRAIN, TRANSLATION = "pretrain", "translation"
ALL_CANDIDATES = "all"
STRATEGY_SETTINGS = frozenset(
    """
    strategy mask_rate mask_share mask_rate_schedule mask_rate_range class_rates mask_replace_prob random_replace_prob
    """.split()
)


def option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def parse_candidates(text: str) -> int | str:
    return ALL_CANDIDATES if text.lower() == ALL_CANDIDATES else int(text)


@dataclass
class RunSettings:
    """What to train, and on what. A setting that names a model family is rejected for the others."""

    if TYPE_CHECKING:  # The subclasses define these.
        task: str = field(init=False)
        model_type: str | None = field(init=False)

    dataset: str | None = option(
        None,
        "Prepared data, or captions with images: a Hub ID, a file or a directory. Default: the toy corpus.",
    )
    features: str | None = option(None, "A feature store to use instead of the dataset's.")
    images: str | None = option(None, "For a model that reads pixels: a directory or dataset with the images.")
    image_column: str | None = option(None, "For data that is not prepared: the column with the image or its name.")
    text_column: str | None = option(None, "For data that is not prepared: the column with the captions.")
    spacy_model: str | None = option(None, "For data that is not prepared: the spaCy pipeline, or none.")
    streaming: bool = option(False, "Read and annotate --dataset during training. It needs --max_steps.")
    data_fraction: float = option(1.0, "Train on this fraction of the images. The subsets are nested.")
    subset_seed: int = option(0, "The seed that selects the images of --data_fraction.")
    max_eval_samples: int | None = option(None, "Evaluate on a fixed random sample of the validation sentences.")
    max_length: int | None = option(
        None,
        "The maximum tokens per sentence, special ones included. Default: the model's position limit. Longer "
        "sentences are truncated, and longer pairs are dropped.",
    )

    languages: list[str] | None = option(None, "Pairs: source and target. Default: the checkpoint's or the data's.")
    text_form: Literal["plain", "tokenized", "moses"] | None = option(
        None,
        "Pairs: tokenized is also lower-cased, and moses also accent-free. Default: the checkpoint's or the data's.",
    )
    pronouns: list[str] | None = option(
        None, "Pairs: gendered (default), personal, inclusive or sato; or LANGUAGE=SET or LANGUAGE=FILE."
    )

    model_name_or_path: str | None = option(None, "The starting checkpoint: a directory or a Hub ID.")
    text_model: str | None = option(None, "For a new fusion model: a pretrained masked language model.")
    vision_model: str | None = option(None, "With --text_model: a pretrained vision transformer, such as SigLIP.")
    model_size: Literal["small", "base"] | None = option(None, "For a new model. Default: base; toy corpus: small.")
    config_overrides: dict[str, Any] | None = option(None, "Model settings, as hidden_size=256,text_only=true.")
    on_new_extractor: Literal["error", "reset", "keep"] = option(
        "error", "If the checkpoint was trained on other features: fail, or reset or keep the feature layers."
    )
    checkpoint_answers: str | None = option(None, "lxmert_mlm: the checkpoint's answer table, such as all_ans.json.")
    tokenizer: str | None = option(None, "A tokenizer to use instead of the checkpoint's or the data's.")
    vocab_size: int | None = option(None, "Train a tokenizer of this size on the training split.")
    overwrite_output_dir: bool = option(False, "Replace an earlier run in --output_dir, even a resumable one.")

    @property
    def size(self) -> str:
        return self.model_size or ("base" if self.dataset or self.text_model else "small")

    @property
    def text_checkpoint(self) -> str | None:
        """The checkpoint that determines the vocabulary."""
        return self.model_name_or_path or self.text_model

    def __post_init__(self) -> None:
        check_positive("max_length", self.max_length)
        if self.vision_model and not self.text_model:
            raise InputError("`vision_model` needs `text_model`. Set both.")
        if self.text_model and (self.model_name_or_path or self.model_size or self.vocab_size):
            raise InputError(
                "`text_model` determines the model. Unset `model_name_or_path`, `model_size` and `vocab_size`."
            )
        if (self.streaming or self.images) and self.dataset is None:
            raise InputError("`streaming` and `images` do not apply to the toy corpus. Set `dataset`.")


@dataclass
class PretrainSettings(RunSettings):
    """The architecture, its losses, and what to mask."""

    task = PRETRAIN
    model_type: str | None = option(
        None,
        "The model family: lxmert_mlm, vtlm, vilt, bridgetower, flava, modernvbert, visual_bert, "
        "vision_text_fusion, seq2seq, masked_lm or a registered one. Default: the checkpoint's, but seq2seq for a "
        "translator, and lxmert_mlm for BERT and without a checkpoint.",
    )
    strategy: str = option(
        "baseline", "A preset, such as objects or people, or a strategy's JSON file. --text_model has its own default."
    )
    mask_rate: float | None = option(None, "Overrides the strategy's text masking rate, if it has one.")
    mask_share: str | None = option(None, "The share of people or pronouns among masked units, as 1/2 or 0.5.")
    mask_rate_schedule: list[float] | None = option(
        None, "The text's rates at evenly spaced points from the first step to the last, as 0.3 0.15."
    )
    mask_rate_range: list[float] | None = option(None, "For variable_rate: the lowest and highest rate, as 0.3 1.")
    class_rates: list[str] | None = option(None, "For baseline or whole_word: rates by class, as object=0.5 stop=0.")
    mask_replace_prob: float | None = option(None, "The fraction of selected units that is masked. Presets: 0.8.")
    random_replace_prob: float | None = option(
        None, "The fraction that is replaced at random. Presets: 0.1, or what --mask_replace_prob leaves if less."
    )
    image_need: str | None = option(None, "For image_need: a delta-image-loss probe of the train split.")
    score_column: str | None = option(None, "For image_need or top_concrete: a column with one score per word.")
    people: list[str] | None = option(None, "The labels that count as people. Default: those of the label set.")
    mismatch_probability: float = option(0.5, "lxmert_mlm: the probability of a mismatched image and sentence.")
    losses: list[str] | None = option(
        None, "Any of mlm and obj; for lxmert_mlm also matched, attr, feat and qa. Default: all that have labels."
    )


@dataclass
class FinetuneSettings(RunSettings):
    """The task, and how to search and score."""

    task: str = option(TRANSLATION, "translation, vqa, gqa, nlvr2 or retrieval, if the model family supports it.")
    model_type: str | None = option(None, "The model family. Default: the checkpoint's, or the first with the task.")
    transfer_answers: bool = option(True, "vqa and gqa: copy the checkpoint's weights for the answers that it has.")
    num_negatives: int | None = option(None, "retrieval: negative images per caption in training (default: 3).")
    num_candidates: int | str | None = option(
        None,
        "retrieval: all, which also trains a contrastive head, or the images in an evaluation pool. Default: all for "
        "LXMERT and the fusion model, else 50.",
    )
    num_beams: int = option(8, "translation: the number of beams, which is saved with the model.")
    length_penalty: float = option(1.0, "A translation's score is its log-probability / length ** this.")
    metrics: list[str] | None = option(
        None, "Any of bleu, chrf, meteor, meteor_no_synonyms and pronoun_accuracy. Default: all but meteor."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        is_translation = self.task == TRANSLATION
        for name in (
            ("num_negatives", "num_candidates") if is_translation else ("num_beams", "length_penalty", "metrics")
        ):
            if getattr(self, name) != getattr(type(self), name):
                raise InputError(f"`{name}` does not apply to `task={self.task}`. Change one of the two.")
