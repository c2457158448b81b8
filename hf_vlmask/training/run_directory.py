"""The run's directory: which checkpoint a run resumes from, and which files it may replace."""

import filecmp
import logging
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from transformers import TrainerState
from transformers.utils import SAFE_WEIGHTS_NAME

from ..errors import InputError
from ..files import sync_directory, write_text
from ..hub import write_card
from ..masking.strategy import STRATEGY_FILE
from ..models.common.remote_code import PREFIX
from ..preparation.content import TRAINING_KEYS_FILE
from ..results import RESULT_FILE, write_result
from ..settings import RunSettings
from .arguments import VlmaskTrainingArguments
from .averaging import get_save_interval
from .checkpoints import Checkpoint, prune_checkpoints
from .identity import validate_same_run

logger = logging.getLogger(__name__)

LOCK_FILE = "_running"
UNFINISHED_FILE = "_unfinished"
LOCK_SECONDS = 10  # The loader workers of a killed run may hold its lock for five more seconds.
OVERWRITE_HINT = "Choose another `output_dir`, or replace it with `overwrite_output_dir`."
# The files of a run's final model, and the files that would be loaded instead of them.
MODEL_FILES = """
    config.json generation_config.json model.safetensors model-*-of-*.safetensors model.safetensors.index.json
    pytorch_model*.bin* trainer_state.json training_args.bin tokenizer.json tokenizer_config.json tokenizer.model
    special_tokens_map.json added_tokens.json vocab.txt vocab.json merges.txt chat_template.jinja
    adapter_config.json adapter_model.* adapter/adapter_* preprocessor_config.json processor_config.json
""".split()
MODEL_FILES += [STRATEGY_FILE, TRAINING_KEYS_FILE, f"{PREFIX}*.py"]
VERSION_06_MAX_LENGTHS = {"lxmert_mlm": 20, "vtlm": 102}
Settings = TypeVar("Settings", bound=RunSettings)


class RunDirectory(Generic[Settings]):
    """A context manager that locks `output_dir` for one run. Every rank must make the same calls.

    An earlier run stays intact until this one first saves. `start` is the checkpoint to resume from, if any.
    Use its `settings`, which have the default `max_length` of the release that began the run.
    """

    def __init__(self, settings: Settings, args: VlmaskTrainingArguments) -> None:
        self.settings, self.args, self.processes = settings, args, args.processes
        self.path, resume_path = Path(args.output_dir), args.resume_from_checkpoint
        self._requested = Checkpoint(Path(resume_path)) if resume_path else None
        self._origin = os.path.relpath(Path(resume_path).resolve(), self.path.resolve()) if resume_path else None
        self._identity: dict[str, Any] = {}
        self._is_claimed = False
        self._checkpoint_limit = args.save_total_limit  # The trainer unsets it, so that Trainer prunes nothing.

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._run_on_writers(lambda: stack.enter_context(self._acquire_lock()))
            if self.processes.size > 1 and not self.args.save_on_each_node:
                self._validate_shared_storage()
            self.start = self._find_start()
            self._restore_version_06_defaults()
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _restore_version_06_defaults(self) -> None:
        saved = self.start.read_manifest().identity if self.start else {}
        self.has_version_06_defaults = saved.get("has_version_06_defaults", bool(saved))
        if self.has_version_06_defaults and self.settings.max_length is None:
            max_length = VERSION_06_MAX_LENGTHS["vtlm" if "source_language" in saved else "lxmert_mlm"]
            logger.info(f"Release 0.6 or earlier began this run, so it keeps the default `max_length={max_length}`.")
            self.settings = replace(self.settings, max_length=max_length)

    def set_identity(self, identity: dict[str, Any]) -> None:
        """Set the identity of new checkpoints. Raise `InputError` if `start` has a different one."""
        self._identity = identity | {"has_version_06_defaults": self.has_version_06_defaults}
        if self.start:
            validate_same_run(self.start, identity)

    @property
    def extends_finished_run(self) -> bool:
        """Whether `start` is a checkpoint of a finished run in this directory."""
        return self._contains(self.start) and self.processes.broadcast_object((self.path / RESULT_FILE).exists())

    def find_best_checkpoint(self, start: Checkpoint, recorded_path: str | None) -> Path | None:
        """Return the best checkpoint up to `start`. It may have moved with `start` from `recorded_path`."""
        if not recorded_path:
            return None
        paths = (start.path.with_name(Path(recorded_path).name), Path(recorded_path))
        best = next((path for path in paths if Checkpoint(path).get_validation_error() is None), None)
        with self.processes.synchronize_errors():
            if best is None and self.args.load_best_model_at_end:
                raise InputError(
                    f"The best model up to {start.path} is missing or damaged. Restore it as {paths[0]}, or pass a "
                    "checkpoint as `model_name_or_path` in a new run."
                )
        return best

    @contextmanager
    def write_checkpoint(self, state: TrainerState, totals: dict[str, float]) -> Iterator[Checkpoint]:
        """The block writes the files. When all ranks have finished it, write the manifest and prune."""
        checkpoint = Checkpoint(self.path / f"checkpoint-{state.global_step}")
        self._run_on_writers(self._claim, checkpoint.remove)
        with self._wrap_write_errors(checkpoint.path):
            yield checkpoint
        self._run_on_writers(lambda: checkpoint.write_manifest(self._identity, self._origin, totals))
        best = Checkpoint(Path(state.best_model_checkpoint)) if state.best_model_checkpoint else None
        best_step = best.step if best and self._contains(best) else None
        # A checkpoint from SIGTERM must not change which checkpoints are averaged.
        interval = get_save_interval(self.args, state) if self.args.average_last_checkpoints else 1
        limit = self._checkpoint_limit
        self._run_on_writers(lambda: prune_checkpoints(self.path, checkpoint.step, best_step, limit, interval))

    @contextmanager
    def write_model(self) -> Iterator[None]:
        """The block writes the final model."""
        self._run_on_writers(self._claim, partial((self.path / STRATEGY_FILE).unlink, missing_ok=True))
        with self._wrap_write_errors(self.path):
            yield

    def write_result(self, result: dict[str, Any], hub_id: str | None) -> None:
        """Write the card, and then the result, which marks the run as finished."""
        with self.processes.synchronize_errors():
            if self.args.should_save:
                write_card(self.path, result, hub_id or self.path.resolve().name)
                sync_directory(self.path)
                write_result(self.path / RESULT_FILE, result)
                (self.path / UNFINISHED_FILE).unlink(missing_ok=True)

    def _run_on_writers(self, *functions: Callable[[], object]) -> None:
        """Call `functions` on the ranks that save. All ranks wait for them, and raise their errors."""
        with self.processes.synchronize_errors():
            for function in functions if self.args.should_save else ():
                function()

    @contextmanager
    def _wrap_write_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, SafetensorError) as error:  # A full disk raises any of these.
            raise InputError(
                f"Could not save {path}. If the disk is full, free space and run the same command again. ({error})"
            ) from error
        self.processes.wait()

    def _claim(self) -> None:
        """Remove an earlier run. `UNFINISHED_FILE` marks partially written files as belonging to this run."""
        if self._is_claimed:
            return
        for checkpoint in () if self._contains(self.start) else Checkpoint.list_in_directory(self.path):
            checkpoint.remove()
        write_text(self.path / UNFINISHED_FILE, "Run the same command again to resume.\n")
        (self.path / RESULT_FILE).unlink(missing_ok=True)
        for path in self._list_model_files() if self.settings.overwrite_output_dir else ():
            path.unlink()
        self._is_claimed = True

    def _list_model_files(self) -> list[Path]:
        return sorted(path for pattern in MODEL_FILES for path in self.path.glob(pattern))

    def _contains(self, checkpoint: Checkpoint | None) -> bool:
        return checkpoint is not None and checkpoint.path.resolve().parent == self.path.resolve()

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(LOCK_SECONDS)
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Stop it, or change `output_dir`.") from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):
                    (self.path / LOCK_FILE).unlink()

    def _validate_shared_storage(self) -> None:
        marker = self.path / self.processes.broadcast_object(f"_{uuid.uuid4().hex}")
        with self.processes.synchronize_errors():
            if self.processes.is_main:
                marker.touch()
        is_visible = self.processes.gather(marker.exists())
        if self.processes.is_main:
            marker.unlink()
        if not all(is_visible):
            raise InputError(
                f"Process {is_visible.index(False)} does not see the main process's {self.path}, so the run could not "
                "be resumed. Put `output_dir` on storage that the nodes share, or set `save_on_each_node`."
            )

    def _find_start(self) -> Checkpoint | None:
        with self.processes.synchronize_errors():
            can_resume = self._can_resume()
        if start := self._find_newest_checkpoint(Checkpoint.list_in_directory(self.path) if can_resume else []):
            return start
        with self.processes.synchronize_errors():
            if can_resume and not self._contains(self._requested):
                self._validate_restart()
            if self._requested and (error := self._requested.get_validation_error()):
                raise InputError(
                    f"{self._requested.path} is not a complete checkpoint: {error}. Pass a directory such as "
                    "run/checkpoint-500, or omit `resume_from_checkpoint` to resume from the newest."
                )
        return self._requested

    def _can_resume(self) -> bool:
        """Return whether the directory contains a run to resume. Reject other runs without `overwrite_output_dir`."""
        is_finished = (self.path / RESULT_FILE).exists()
        checkpoints, model_files = Checkpoint.list_in_directory(self.path), self._list_model_files()
        if not (is_finished or checkpoints or model_files):
            return False
        is_marked = (self.path / UNFINISHED_FILE).exists()
        may_replace = is_finished or is_marked or self.settings.overwrite_output_dir
        if model_files and not (may_replace or any(map(self._has_final_weights, checkpoints))):
            raise InputError(
                f"{self.path} contains {model_files[0].name}, which this run would replace. {OVERWRITE_HINT}"
            )
        if self._requested and self._contains(self._requested):
            is_earlier = checkpoints and checkpoints[-1].path.name != self._requested.path.resolve().name
            if is_finished and is_earlier and not self.settings.overwrite_output_dir:
                raise InputError(
                    f"{self.path} contains a finished run, which continued to {checkpoints[-1].path.name}. "
                    f"Resume from that. {OVERWRITE_HINT}"
                )
            return not is_finished
        if self.settings.overwrite_output_dir:
            source = self.settings.model_name_or_path
            if source and Path(source).resolve().is_relative_to(self.path.resolve()):
                raise InputError(f"Replacing {self.path} would lose the initial model. Choose another `output_dir`.")
            for name in ("tokenizer", "strategy"):
                value = getattr(self.settings, name, None)
                if value and Path(value).resolve() in map(Path.resolve, (self.path, *model_files)):
                    raise InputError(f"Replacing {self.path} would delete `{name}={value}`. Copy that elsewhere.")
            return False
        if is_finished:
            raise InputError(
                f"{self.path} contains an earlier run, which has finished. {OVERWRITE_HINT} To train it for longer, "
                "pass its last checkpoint as `resume_from_checkpoint`."
            )
        if not self.args.do_train and (checkpoints or not is_marked):
            raise InputError(
                f"{self.path} contains an earlier run, which `do_train=false` cannot finish. {OVERWRITE_HINT}"
            )
        return True

    def _has_final_weights(self, checkpoint: Checkpoint) -> bool:
        """Return whether the directory's model is a copy of `checkpoint`'s, so that replacing it loses nothing."""
        paths = [directory / SAFE_WEIGHTS_NAME for directory in (self.path, checkpoint.path)]
        return all(map(Path.is_file, paths)) and filecmp.cmp(paths[0], paths[1], shallow=False)

    def _find_newest_checkpoint(self, checkpoints: list[Checkpoint]) -> Checkpoint | None:
        """Return the newest that is intact on every rank. Older ones are not read, since that takes long.

        With `resume_from_checkpoint`, consider only checkpoints that were saved after a resume from it.
        """
        by_step = {checkpoint.step: checkpoint for checkpoint in checkpoints}
        for step in sorted(set.intersection(*self.processes.gather(set(by_step))), reverse=True):
            checkpoint = by_step[step]
            with self.processes.synchronize_errors():
                if error := checkpoint.get_validation_error():
                    logger.warning(f"Skipping {checkpoint.path}: {error}.")
                is_usable = not error and (not self._requested or checkpoint.read_manifest().origin == self._origin)
            if all(self.processes.gather(is_usable)):
                return checkpoint
        return None

    def _validate_restart(self) -> None:
        """A run may restart only if it would replace nothing but its incomplete first checkpoint."""
        complete = [checkpoint for checkpoint in Checkpoint.list_in_directory(self.path) if checkpoint.has_manifest]
        if complete or not (self.path / UNFINISHED_FILE).exists():
            error = complete and complete[-1].get_validation_error()
            cause = f" In {complete[-1].path.name}, {error}." if error else ""
            raise InputError(f"{self.path} contains an earlier run that cannot be resumed.{cause} {OVERWRITE_HINT}")
