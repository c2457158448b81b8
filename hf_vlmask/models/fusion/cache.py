"""Caches a frozen vision encoder's output by the content of each image, so that all runs and datasets share it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ...features import PixelSource
from ...files import get_cache_path
from ...hardware import get_loader_worker_count
from .modeling_vision_text_fusion import encode_pixels

CACHE_VERSION = 1
SHARD_SIZE = 256
BATCH_SIZE = 16


@dataclass(frozen=True)
class VisionEncoder:
    model: PreTrainedModel
    grid_size: int
    is_frozen: bool = True


@dataclass(frozen=True)
class CachedFeatures:
    """Reads the features of a `PixelSource`'s images.

    Args:
        shards: Files, or features in memory.
        locations: `[images, 2]`: the index in `shards` and the row of each image, or -1 if it is not cached.
    """

    shards: Sequence[Path | Tensor]
    locations: np.ndarray

    def __call__(self, indices: np.ndarray) -> Tensor | None:
        """Return None unless all images are cached."""
        if ((locations := self.locations[indices]) < 0).any():
            return None
        return torch.stack([_read_row(self.shards[shard], row) for shard, row in locations.tolist()])


def _read_row(shard: Path | Tensor, row: int) -> Tensor:
    if isinstance(shard, Tensor):
        return shard[row]
    with safe_open(shard, "pt") as file:
        return file.get_slice("features")[row]


def cache_image_features(encoder: VisionEncoder, source: PixelSource, indices: np.ndarray) -> CachedFeatures:
    """Encode, in float32, the images at `indices` that are not yet cached. Concurrent processes share the work."""
    if not encoder.is_frozen:  # Its weights change, so files would accumulate.
        locations = np.full((len(source), 2), -1)
        locations[indices, 0], locations[indices, 1] = 0, np.arange(len(indices))
        return CachedFeatures([_encode_images(encoder, source, indices, lambda _: None)], locations)
    directory = get_cache_path("image_features", _digest_encoder(encoder, source.processor), "shard").parent
    missing = indices[_find_features(directory, source).locations[indices, 0] < 0]
    missing = missing[np.unique(source.digests[missing], return_index=True)[1]]
    pending = [missing[start : start + SHARD_SIZE] for start in range(0, len(missing), SHARD_SIZE)]
    with tqdm(total=len(missing), desc="Encoding images", unit="image", delay=2, leave=False) as progress:
        for timeout in (0, -1):  # The second pass waits for the shards that other processes have begun.
            pending = [
                shard
                for shard in pending
                if not _write_shard(encoder, source, shard, directory, timeout, progress.update)
            ]
    return _find_features(directory, source)


def _digest_encoder(encoder: VisionEncoder, processor: Any) -> str:
    settings = {name: value for name, value in encoder.model.config.to_dict().items() if not _is_metadata(name)}
    preprocessing = {name: value for name, value in processor.to_dict().items() if not _is_metadata(name)}
    key = (
        CACHE_VERSION,
        encoder.grid_size,
        sorted(settings.items()),
        type(processor).__name__,
        sorted(preprocessing.items()),
    )
    digest = xxhash.xxh3_128(repr(key).encode())
    for weight in encoder.model.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def _is_metadata(name: str) -> bool:
    return name.startswith("_") or name in ("architectures", "dtype", "processor_class", "transformers_version")


def _find_features(directory: Path, source: PixelSource) -> CachedFeatures:
    paths, by_digest = list[Path](), dict[int, tuple[int, int]]()
    for path in sorted(directory.glob("*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                digests = file.get_tensor("digests").view(np.uint64).tolist()
        except SafetensorError:  # A truncated shard is encoded again.
            path.unlink(missing_ok=True)
            continue
        by_digest |= {digest: (len(paths), row) for row, digest in enumerate(digests) if digest not in by_digest}
        paths.append(path)
    locations = [by_digest.get(digest, (-1, -1)) for digest in source.digests.tolist()]
    return CachedFeatures(paths, np.array(locations, np.int64).reshape(-1, 2))


def _write_shard(
    encoder: VisionEncoder,
    source: PixelSource,
    indices: np.ndarray,
    directory: Path,
    timeout: float,
    report_progress: Callable[[int], object],
) -> bool:
    """Return False if another process has the shard's lock after `timeout`."""
    digests = source.digests[indices]
    path = directory / f"{xxhash.xxh3_128_hexdigest(digests.tobytes())}.safetensors"
    try:
        lock = FileLock(path.with_suffix(".lock")).acquire(timeout)
    except Timeout:
        return False
    with lock:
        if path.exists():
            report_progress(len(indices))
            return True
        features = _encode_images(encoder, source, indices, report_progress)
        tensors = {"features": features, "digests": torch.from_numpy(digests.view(np.int64))}
        save_file(tensors, temporary_path := path.with_suffix(".tmp"))
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    return True


@torch.no_grad()
def _encode_images(
    encoder: VisionEncoder, source: PixelSource, indices: np.ndarray, report_progress: Callable[[int], object]
) -> Tensor:
    device = next(encoder.model.parameters()).device
    options: dict[str, Any] = {"num_workers": get_loader_worker_count(device), "generator": torch.Generator()}
    features = []
    for batch in DataLoader(indices.tolist(), BATCH_SIZE, collate_fn=_PixelCollator(source), **options):
        with torch.autocast(device.type, enabled=False):
            features.append(encode_pixels(encoder.model, batch.to(device), encoder.grid_size).float().cpu())
        report_progress(len(batch))
    return torch.cat(features)


@dataclass
class _PixelCollator:
    source: PixelSource

    def __call__(self, indices: list[int]) -> Tensor:
        return self.source.load_pixel_batch(np.array(indices))["pixel_values"]
