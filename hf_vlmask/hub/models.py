"""Uploads a saved model. Only the files listed here are uploaded: no checkpoint, log or pickle."""

import json
import re
import tempfile
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ..errors import InputError
from ..files import check_weight_files, read_config, read_json
from ..files.uploading import Repository, Snapshot
from ..masking.strategy import STRATEGY_FILE, MaskingStrategy
from ..models.common.remote_code import PREFIX
from ..models.native.family import TransformersFamily
from ..models.registry import find_model_family
from ..results import RESULT_FILE
from ..text import load_tokenizer, serialize_tokenizer
from .cards import CARD_MARKER, describe_model, prepare_card, read_generated_card, render_card
from .edits import CARD_FILE, add_checksum
from .privacy import remove_paths, sanitize_result
from .replacement import Digests, Replacement, read_json_file, read_upload_record

CONFIG_FILE = "config.json"
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
ANY_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter/adapter_config.json", "adapter/adapter_model.safetensors"
JSON_FILES = ("model.safetensors.index.json", "generation_config.json", STRATEGY_FILE, *PROCESSOR_FILES)
# The files that release 0.6 uploaded, except the configs, which an owner may have edited.
LEGACY_FILE = re.compile(
    rf"{WEIGHT_FILE.pattern}(\.index\.json)?|{PREFIX}\w+\.py|tokenizer\.json|{STRATEGY_FILE}|{RESULT_FILE}"
)


def push_model(directory: str | PathLike[str], repository: Repository, message: str = "Upload the model") -> str:
    """Upload a saved model with this release's modeling code. `directory` is not modified.

    Args:
        directory: The output directory of a run, or a checkpoint.
        repository: The destination, which is created if it is missing.
        message: The commit message.

    Returns:
        The repository's full ID.

    Raises:
        InputError: If the model is unsupported, the repository contains another model, or the upload fails.
    """
    directory = Path(directory)
    files: dict[str, Path | bytes] = {
        path.name: path for path in directory.glob("*") if WEIGHT_FILE.fullmatch(path.name)
    }
    if not (_is_uploadable(read_config(directory)) and files):
        raise InputError(f"{directory} contains no weights of an hf_vlmask model. For other models, use `hf upload`.")
    check_weight_files(directory)
    files |= {name: _read_without_paths(directory / name) for name in JSON_FILES if (directory / name).is_file()}
    if (directory / ADAPTER_WEIGHTS).is_file():
        files[ADAPTER_WEIGHTS] = directory / ADAPTER_WEIGHTS
        files[ADAPTER_CONFIG] = _read_without_paths(directory / ADAPTER_CONFIG)
    files |= serialize_tokenizer(load_tokenizer(str(directory)))
    config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if STRATEGY_FILE in files and not getattr(config, "masking_strategy", None):
        config.masking_strategy = MaskingStrategy.load(directory).to_dict()
    result = {"model": describe_model(config)}
    if (directory / RESULT_FILE).exists():
        result |= read_json(directory / RESULT_FILE)
        files[RESULT_FILE] = _encode_json(sanitize_result(result))
    with tempfile.TemporaryDirectory() as temporary_directory:
        config.save_pretrained(temporary_directory)
        files |= {path.name: path.read_bytes() for path in Path(temporary_directory).iterdir()}
        files[CONFIG_FILE] = _read_without_paths(Path(temporary_directory, CONFIG_FILE))

    repository = repository.create()
    card = read_generated_card(directory) or add_checksum(render_card(result, repository.repo_id))
    build_card = partial(prepare_card, card, result, repository.repo_id)
    Replacement(repository, _find_uploaded_files, build_card).upload(files.items(), message)
    return repository.repo_id


def validate_model_repository(repository: Repository) -> None:
    """Raise `InputError` if `push_model` would reject the content of an existing repository."""
    _find_uploaded_files(repository.read_snapshot())


def _is_uploadable(config: dict[str, Any]) -> bool:
    """A checkpoint of transformers' own classes is from this package only if it has a run's metadata."""
    model_type = config.get("model_type")
    if isinstance(family := find_model_family(model_type), TransformersFamily):
        return "max_text_length" in config
    return family is not None and model_type == family.model_types[0]


def _find_uploaded_files(snapshot: Snapshot) -> Digests:
    uploaded = read_upload_record(snapshot)
    if uploaded is None:
        has_marker = CARD_FILE in snapshot.files and CARD_MARKER.encode() in snapshot.read_bytes(CARD_FILE)
        is_legacy = has_marker or "hf_vlmask" in read_json_file(snapshot, RESULT_FILE).get("versions", ())
        uploaded = dict.fromkeys(filter(LEGACY_FILE.fullmatch, snapshot.files)) if is_legacy else {}
    weights = [name for name in snapshot.files if WEIGHT_FILE.fullmatch(name)]
    has_other_weights = any(
        name not in uploaded or uploaded[name] not in (None, snapshot.get_digest(name)) for name in weights
    ) or (not uploaded and any(name.endswith(ANY_WEIGHT_SUFFIXES) for name in snapshot.files))
    has_other_config = CONFIG_FILE in snapshot.files and not _is_uploadable(read_json_file(snapshot, CONFIG_FILE))
    if has_other_weights or has_other_config:
        raise InputError(
            f"{snapshot.repository.repo_id} contains a model that hf_vlmask did not upload, which this would replace. "
            "Use another repository, or delete that model's files on the Hub."
        )
    return uploaded


def _read_without_paths(path: Path) -> bytes:
    content = read_json(path)
    return path.read_bytes() if remove_paths(content) == content else _encode_json(remove_paths(content))


def _encode_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()
