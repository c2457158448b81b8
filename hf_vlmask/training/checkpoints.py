"""Checkpoints and their manifests. A manifest is written last, and marks its checkpoint as complete."""

import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ..errors import InputError
from ..files import read_json, read_versioned, sync_directory, write_versioned
from ..files.models import hash_files
from ..migrations import IDENTITY_FILE, IDENTITY_VERSION

STATE_FILE = "trainer_state.json"
REQUIRED_FILES = ("config.json", STATE_FILE, "optimizer.pt", "scheduler.pt")


@dataclass
class CheckpointManifest:
    """The content of `run_identity.json`.

    Args:
        identity: The settings that a run must match to resume from this checkpoint.
        origin: The run's `resume_from_checkpoint`, relative to its directory.
        totals: The sums of the run's `Progress`.
        files: The size of each file.
        checksums: The hash of each file.
    """

    identity: dict[str, Any]
    origin: str | None = None
    totals: dict[str, float] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @classmethod
    def list_in_directory(cls, directory: Path) -> list[Self]:
        """Return the complete and incomplete checkpoints, sorted by step."""
        paths = [path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted((cls(path) for path in paths if path.is_dir()), key=lambda checkpoint: checkpoint.step)

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("checkpoint-"))

    @property
    def has_manifest(self) -> bool:
        return (self.path / IDENTITY_FILE).is_file()

    def read_manifest(self) -> CheckpointManifest:
        content = read_versioned(self.path / IDENTITY_FILE, IDENTITY_VERSION)
        return CheckpointManifest(**content) if "identity" in content else CheckpointManifest(content)

    def get_validation_error(self) -> str | None:
        """Return the reason why a run cannot resume from this checkpoint, or None."""
        if not self.has_manifest:
            return f"{IDENTITY_FILE}, which is written last, is missing"
        try:
            read_json(self.path / IDENTITY_FILE)  # Separately, since a newer format is an error and is not skipped.
        except InputError:
            return f"{IDENTITY_FILE} is damaged"
        try:
            sizes, manifest = self._get_file_sizes(), self.read_manifest()
        except TypeError:
            return f"{IDENTITY_FILE} is damaged"
        saved = manifest.files
        for name in (*saved, *REQUIRED_FILES):
            if name not in sizes:
                return f"{name} is missing"
            if sizes[name] != saved.get(name, sizes[name]):
                return f"{name} has {sizes[name]:,} bytes, and was saved with {saved[name]:,}"
        for name, checksum in manifest.checksums.items():
            if name not in sizes or hash_files([self.path / name]) != checksum:
                return f"{name} does not have the checksum that it was saved with"
        return None

    def write_manifest(self, identity: dict[str, Any], origin: str | None, totals: dict[str, float]) -> None:
        sync_directory(self.path)
        sizes = self._get_file_sizes()
        checksums = {name: hash_files([self.path / name]) for name in sizes}
        manifest = CheckpointManifest(identity, origin, totals, sizes, checksums)
        write_versioned(self.path / IDENTITY_FILE, IDENTITY_VERSION, asdict(manifest))

    def remove(self) -> None:
        if self.path.is_symlink():
            self.path.unlink()
        elif self.path.exists():
            (self.path / IDENTITY_FILE).unlink(missing_ok=True)  # First, so that a partial removal is detected.
            shutil.rmtree(self.path)

    def _get_file_sizes(self) -> dict[str, int]:
        files = sorted(path for path in self.path.iterdir() if path.is_file() and not path.name.startswith("."))
        return {path.name: path.stat().st_size for path in files}


def prune_checkpoints(directory: Path, newest: int, best: int | None, limit: int | None, interval: int = 1) -> None:
    """Remove checkpoints that are incomplete, beyond `limit` or not at a multiple of `interval`.

    Keep those of the steps `newest` and `best`.
    """
    others = [other for other in Checkpoint.list_in_directory(directory) if other.step not in (newest, best)]
    # Later steps are removed first. They predate a resume from an earlier checkpoint.
    complete = [other for other in others if other.has_manifest and other.step % interval == 0]
    complete.sort(key=lambda other: other.step < newest)
    kept_count = max(0, limit - len({newest, best or newest})) if limit and limit > 0 else len(complete)
    kept = complete[::-1][:kept_count]
    for checkpoint in others:
        if checkpoint not in kept:
            checkpoint.remove()
