"""Model cards from results, and dataset cards from records. User-supplied strings are escaped."""

import json
import logging
import math
import re
from pathlib import Path
from typing import Any

from huggingface_hub import CardData, EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader
from transformers import PreTrainedConfig

from ..files import escape_markdown, write_text
from ..models.family import ModelFamily
from ..models.registry import find_model_family
from ..preparation import is_synthetic
from ..results import TIMINGS, add_versions
from .edits import CARD_FILE, add_checksum, decode_card, get_backup_name, is_unedited, read_metadata, update_metadata
from .languages import get_language_metadata, get_primary_subtag
from .privacy import remove_quoted_paths, sanitize_result

logger = logging.getLogger(__name__)

CARD_MARKER = "<!-- Written by hf_vlmask."
NAME_LINE = re.compile(r'(?m)^name = ".*"$')
PIPELINE_TAGS = {"pretrain": "fill-mask", "translation": "translation"}
PIPELINE_TAGS |= dict.fromkeys(("vqa", "gqa"), "visual-question-answering")
EXAMPLES = {
    "en": "she holds a dog",
    "pt": "ela segura um cachorro",
    "de": "sie sieht einen hund",
    "fr": "elle voit un chien",
}
# Metadata that describes one particular model, and so is not carried over from the previous card on the Hub.
MODEL_METADATA = {"language", "language_bcp47", "pipeline_tag", "base_model", "datasets", "model-index"}
CONFIG_ATTRIBUTES = (
    "model_type text_only visual_feat_dim extractor masking_strategy source_language target_language text_form "
    "architectures"
)


class _Code(str):
    """A Python literal, for a code block."""


def _format_code(value: Any) -> _Code:
    return _Code(json.dumps(value).replace("`", r"\u0060"))


def _format_text(value: Any) -> str:
    return value if isinstance(value, _Code) else escape_markdown(str(value))


def render_template(template: str | list[str], metadata: CardData, **values: Any) -> str:
    """Render a card. Of a list of templates, the first that exists is used."""
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    environment = Environment(loader=PackageLoader(__package__), finalize=_format_text, **options)
    environment.filters |= {"code": _format_code, "identifier": lambda name: _Code(re.sub(r"\W", "", name))}
    return f"---\n{metadata.to_yaml()}\n---\n\n{environment.get_or_select_template(template).render(values)}"  # type: ignore[arg-type]


def describe_model(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the "model" section of a result: the task, and the attributes of `config` that a card shows."""
    attributes = {name: getattr(config, name) for name in CONFIG_ATTRIBUTES.split() if hasattr(config, name)}
    family = find_model_family(config.model_type)  # An mBART may have been trained as a text-only masked model.
    default_task = (
        "translation" if config.is_encoder_decoder and family and "translation" in family.tasks else "pretrain"
    )
    return {"task": getattr(config, "finetuning_task", None) or default_task, **attributes}


def render_card(result: dict[str, Any], name: str) -> str:
    """Return the model card for `result`. `name` is the model's directory or Hub ID."""
    result = sanitize_result(result)
    model, data = result["model"], result.get("data", {})
    metrics = {
        key.removeprefix("eval_"): value
        for key, value in result.get("metrics", {}).items()
        if key.startswith("eval_") and not key.endswith(TIMINGS) and value is not None
    }
    hub_id = data.get("hub_id", "").partition("@")[0]
    corpus = hub_id or ("synthetic toy corpus" if is_synthetic(data) else data.get("corpus") or "unpublished data")
    tag, title = PIPELINE_TAGS.get(model["task"]), name.rpartition("/")[2]
    scope = {"task_type": tag or model["task"], "dataset_type": corpus.replace(" ", "-"), "dataset_name": corpus}
    scores = [
        EvalResult(**scope, dataset_split="validation", metric_type=key, metric_value=round(value, 4))  # type: ignore[arg-type]
        for key, value in metrics.items()
        if math.isfinite(value)
    ]
    languages = [model[key] for key in ("source_language", "target_language") if key in model]
    languages = languages or [data.get("language") or "en"]
    metadata = ModelCardData(
        model_name=title,
        library_name="transformers",
        pipeline_tag=tag,
        **get_language_metadata(languages),  # type: ignore[arg-type]
        tags=["hf_vlmask", model["model_type"], "vision-language"],
        base_model=result.get("base_model"),
        datasets=[hub_id] if hub_id else None,
        eval_results=scores or None,
    )
    values = {"name": name, "title": title, "corpus": corpus, "is_synthetic": is_synthetic(data)}
    values |= {
        "example": EXAMPLES.get(get_primary_subtag(languages[0]), "..."),
        "other_language": languages[0] if get_primary_subtag(languages[0]) != "en" else None,
        "training_metrics": result.get("metrics"),
    }
    family = find_model_family(model["model_type"]) or ModelFamily
    values["masks_regions"] = "people" in family.option_names and not model.get("text_only")
    return render_template(family.card_template, metadata, **result | values | {"metrics": metrics})


def read_generated_card(directory: Path) -> str | None:
    """Return the card in `directory` with any edits, or None if it is missing or hf_vlmask did not generate it."""
    card = decode_card((directory / CARD_FILE).read_bytes()) if (directory / CARD_FILE).is_file() else ""
    return card if CARD_MARKER in card else None


def write_card(directory: Path, result: dict[str, Any], name: str) -> None:
    """Write a model card. An edited card is first moved to a backup, and a user's README is not replaced.

    Args:
        directory: The model directory.
        result: The content of its `result.json`.
        name: The directory name or Hub ID that the card's code loads.
    """
    path, previous = directory / CARD_FILE, read_generated_card(directory)
    if path.exists() and previous is None:
        logger.warning(f"{path} was not generated by hf_vlmask, so it is kept, and no card is written.")
        return
    card = add_checksum(render_card(add_versions(result), name))
    if previous is not None and not is_unedited(previous):
        backup = path.replace(directory / get_backup_name(CARD_FILE, path.read_bytes()))
        logger.warning(
            f"{path} was edited, or has no checksum to verify it by. It is now {backup}. "
            "Copy any edits that you need into the new card."
        )
    write_text(path, card)


def prepare_card(card: str, result: dict[str, Any], repo_id: str, previous_metadata: dict[str, Any]) -> str:
    """Adapt a local card for upload, keeping metadata that the owner set on the Hub, such as the license."""
    prepared = NAME_LINE.sub(lambda _: f"name = {_format_code(repo_id)}", remove_quoted_paths(card, result))
    metadata = read_metadata(prepared)
    updates = {key: value for key, value in previous_metadata.items() if key not in metadata.keys() | MODEL_METADATA}
    languages = _to_list(metadata.get("language"))
    if languages and get_language_metadata(languages)["language"] != languages:  # As release 0.6 could write.
        updates |= get_language_metadata(languages + _to_list(metadata.get("language_bcp47")))
    prepared = update_metadata(prepared, updates)
    return add_checksum(prepared) if is_unedited(card) else prepared


def _to_list(value: Any) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list) else [str(value)] if value else []
