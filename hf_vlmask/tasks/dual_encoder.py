"""Embeds captions and images with a pretrained CLIP or SigLIP, for retrieval's shortlist."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional
from tqdm.auto import tqdm
from transformers import AutoModel, AutoTokenizer

from ..errors import InputError
from ..features import PixelSource
from ..files import load_model_strict, read_config
from ..models.fusion.cache import VisionEncoder, cache_image_features
from ..models.fusion.configuration_vision_text_fusion import VisionTextFusionConfig
from ..models.native.family import load_image_processor
from ..models.native.layers import use_fast_layers
from .ranking import Embeddings
from .runner import InferenceRunner

TEXT_PADDING = {"clip": "longest", "siglip": "max_length"}  # SigLIP pools its last position, which may be padding.


@torch.no_grad()
def embed_with_dual_encoder(
    name_or_path: str, runner: InferenceRunner, texts: Sequence[str], image_ids: Sequence[str]
) -> Embeddings:
    """The image features are shared with the cache of a fusion model that has the same vision encoder."""
    if (model_type := read_config(name_or_path).get("model_type")) not in TEXT_PADDING:
        raise InputError(f"`shortlist_model` must be a CLIP or SigLIP model, and {name_or_path} is {model_type}.")
    if not isinstance(runner.store, PixelSource):
        raise InputError("`shortlist_model` reads pixels, and this model reads region features. Omit it.")
    model = (
        load_model_strict(AutoModel, name_or_path, dtype=torch.float32, trust_remote_code=False)
        .to(runner.model.device)
        .eval()
    )
    use_fast_layers(model)

    source = runner.store.with_processor(load_image_processor(name_or_path))
    indices = source.get_image_indices(list(image_ids)).astype(np.int64)
    encoder = VisionEncoder(model.vision_model, VisionTextFusionConfig.grid_size)
    features = cache_image_features(encoder, source, indices)(indices)
    assert features is not None
    images = getattr(model, "visual_projection", torch.nn.Identity())(features[:, 0].to(model.device))

    tokenizer = AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False)
    logit_scale = model.logit_scale.exp()
    options = {"padding": TEXT_PADDING[model_type], "max_length": model.config.text_config.max_position_embeddings}
    starts, vectors = runner.processes.shard_items(range(0, len(texts), runner.batch_size)), []
    model.to(runner.model.dtype)
    disable = None if runner.show_progress and runner.processes.is_main else True
    for start in tqdm(starts, "Embedding captions", unit="batch", leave=False, disable=disable):
        inputs = tokenizer(texts[start : start + runner.batch_size], truncation=True, return_tensors="pt", **options)
        vectors.append(model.get_text_features(**inputs.to(model.device)).pooler_output.float().cpu().numpy())
    captions = torch.from_numpy(np.concatenate(runner.processes.gather_shards(vectors))).to(model.device)
    return Embeddings(functional.normalize(captions, dim=1) * logit_scale, functional.normalize(images, dim=1))
