"""A study's runs, and the steps of each run."""

import json
import re
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .. import training
from ..analysis.evaluation import evaluate
from ..analysis.probing import run_probe
from ..analysis.settings import PROBE_SETTINGS, EvaluationSettings, ProbeSettings
from ..dataclass_options import add_dataclass_arguments, convert_values
from ..errors import InputError
from ..files import check_names
from ..results import RESULT_FILE
from ..settings import STRATEGY_SETTINGS, TRANSLATION, FinetuneSettings, PretrainSettings
from ..tasks.retrieval import POOL_SIZE
from ..training.parsing import build_arguments, format_flags
from ..training.run_directory import VERSION_06_MAX_LENGTHS

Values = dict[str, Any]
# These settings do not affect a step's result.
IGNORED_SETTINGS = frozenset(
    """
    dataloader_num_workers use_cpu device batch_size per_device_eval_batch_size report_to disable_tqdm log_level
    logging_strategy save_total_limit
    """.split()
)
# These settings, and the data, are compared by content and not by path.
MODEL_SETTINGS = ("model_name_or_path", "text_model", "vision_model")
FILE_SETTINGS = [*MODEL_SETTINGS, *"tokenizer image_need checkpoint_answers pronouns scene_graphs coco".split()]
INPUT_SETTINGS = ("dataset", "features", "images", "score_column", *FILE_SETTINGS)


@dataclass(frozen=True)
class Step:
    """One pretraining, fine-tuning, evaluation or probe.

    Args:
        name: The output's path relative to the study's runs, as "objects-0.25-seed0/pretrained".
        command: The name of the equivalent `vlmask` command.
        model: The step that produces this step's input model.
        image_need: The probe that produces this step's word scores.
        strategy: The resolved masking strategy of a pretraining step.
    """

    name: str
    command: str
    values: Values
    model: "Step | None" = None
    image_need: "Step | None" = None
    strategy: Values = field(default_factory=dict)

    @property
    def dependencies(self) -> list["Step"]:
        return [step for step in (self.model, self.image_need) if step]

    @property
    def lineage(self) -> dict[str, "Step"]:
        """All transitive dependencies and then this step, by name."""
        ancestors = {name: step for parent in self.dependencies for name, step in parent.lineage.items()}
        return ancestors | {self.name: self}

    @property
    def is_training(self) -> bool:
        return self.command in ("pretrain", "finetune")

    @property
    def version_06_defaults(self) -> Values:
        """The defaults of release 0.6 that have changed since."""
        if not self.is_training:
            return {"without": "removed"} if self.command == "probe delta-image-loss" else {}
        is_vtlm = self.values.get("model_type") == "vtlm" or self.values.get("task") == TRANSLATION
        defaults = {"max_length": VERSION_06_MAX_LENGTHS["vtlm" if is_vtlm else "lxmert_mlm"]}
        return defaults | ({"num_candidates": POOL_SIZE} if self.values.get("task") == "retrieval" else {})

    @property
    def inputs(self) -> Values:
        specified = {name: self.values[name] for name in INPUT_SETTINGS if self.values.get(name) is not None}
        return {name: value if isinstance(value, list) else str(value) for name, value in specified.items()}

    @property
    def settings(self) -> Values:
        """The values that, together with `inputs`, determine the result."""
        omitted = IGNORED_SETTINGS.union(STRATEGY_SETTINGS, INPUT_SETTINGS)
        values = {name: _parse_number(value) for name, value in self.values.items() if name not in omitted}
        values |= {"image_need": self.image_need.name} if self.image_need else {}
        return json.loads(json.dumps(values | self.strategy, default=str))

    def get_result_path(self, runs: Path) -> Path:
        """Return the file that exists once the step has finished."""
        return runs / self.name if self.command == "evaluate" else runs / self.name / RESULT_FILE

    def resolve_paths(self, runs: Path) -> Values:
        """Return `values` with the paths of the step's dependencies and output, below the directory `runs`."""
        steps = {"model_name_or_path" if self.is_training else "model": self.model, "image_need": self.image_need}
        steps["output" if self.command == "evaluate" else "output_dir"] = self
        return self.values | {name: runs.absolute() / step.name for name, step in steps.items() if step}

    def build_analysis_settings(self, runs: Path) -> EvaluationSettings | ProbeSettings:
        settings_class: Any = PROBE_SETTINGS.get(self.command.removeprefix("probe "), EvaluationSettings)
        check_names(self.values, [option.name for option in fields(settings_class)], self.command)
        parser = add_dataclass_arguments(ArgumentParser(), settings_class)
        return settings_class(**convert_values(parser, self.resolve_paths(runs)))

    def execute(self, runs: Path) -> None:
        if self.command == "pretrain":
            training.pretrain(*build_arguments(PretrainSettings, self.resolve_paths(runs)))
        elif self.command == "finetune":
            training.finetune(*build_arguments(FinetuneSettings, self.resolve_paths(runs)))
        elif isinstance(settings := self.build_analysis_settings(runs), EvaluationSettings):
            evaluate(settings)
        else:
            run_probe(settings)

    def format_command(self, runs: Path) -> list[str]:
        """Return the arguments of the equivalent `vlmask` command, for the log."""
        values, words = self.resolve_paths(runs), self.command.split()
        words += [] if self.is_training else [str(values.pop("model"))]
        for name, value in values.items():
            if self.is_training and value is None:
                words += [f"--{name}", "null"]
            elif not self.is_training and isinstance(value, bool):
                words += [f"--{name}"] * value
            elif name == "prompt":
                words += [f"--prompt={prompt}" for prompt in to_list(value)]
            else:
                words += format_flags({name: value})
        return words


@dataclass(frozen=True)
class Run:
    """One strategy, on one fraction of the data, with one seed. `evaluations` and `probes` are keyed by name."""

    name: str
    strategy: str
    data_fraction: float
    seed: int
    pretraining: Step
    evaluations: dict[str, Step]
    probes: dict[str, Step]

    @property
    def measurements(self) -> list[Step]:
        return [*self.evaluations.values(), *self.probes.values()]

    @property
    def steps(self) -> dict[str, Step]:
        return {name: step for measurement in self.measurements for name, step in measurement.lineage.items()}


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _parse_number(value: Any) -> Any:
    """YAML reads 1e-4 and "60" as strings, which the step converts to numbers."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?(e-?\d+)?", value) else value
