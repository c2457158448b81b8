"""A study's result: each strategy's means, and its differences from the baseline, seed by seed."""

from functools import cache
from itertools import product

import numpy as np

from ..analysis.tables import Result
from ..metrics import Bleu
from ..results import wrap_parse_errors
from .directory import Records, StudyDirectory
from .statistics import estimate_mean, resample_bleu, run_paired_bootstrap
from .steps import Run
from .study import Study

DELTA = "delta-image-loss"
MASKED_ACCURACY = "eval_baseline_accuracy"
CellKey = tuple[float, str]  # A data fraction and a strategy.
Cell = dict[int, tuple[Run, Records]]  # A cell's finished runs, by seed.


def summarize(study: Study, directory: StudyDirectory) -> Result:
    """Summarize the finished runs. A difference uses only the seeds that both strategies have.

    Args:
        study: The study's definition.
        directory: The directory with its results.

    Returns:
        The content of the study's `result.json`.

    Raises:
        InputError: If a result is malformed, or is from other settings or data.
    """
    cells: dict[CellKey, Cell] = {key: {} for key in product(sorted(study.fractions), study.strategies)}
    for run in study.runs:
        if records := directory.read_run(run):
            cells[run.data_fraction, run.strategy][run.seed] = run, records
    with wrap_parse_errors(directory.results):
        tasks = [
            {"name": name, "split": task.split, "scores": task.scores, "rows": _build_rows(study, cells, name)}
            for name, task in study.tasks.items()
        ]
        steps = [step for cell in cells.values() for _, records in cell.values() for step in records.values()]
        precisions = {step["precision"] for step in steps if "precision" in step}
        image_cells = (cell for cell in cells.values() if not _is_text_only(cell))
        deltas = (record for cell in image_cells for record in _get_delta_records(cell).values())
        ablations = {record.get("without", "removed") for record in deltas}  # Release 0.6 did not record its default.
    runs = {"planned": len(study.runs), "finished": sum(map(len, cells.values()))}
    header = {"study": study.title, "baseline": study.baseline, "seeds": study.seeds, "runs": runs}
    is_synthetic = "dataset" not in study.data or any(step.get("synthetic") for step in steps)
    header |= {"synthetic": is_synthetic, "precisions": sorted(precisions), "ablations": sorted(ablations)}
    return header | {"tasks": tasks}


def _build_rows(study: Study, cells: dict[CellKey, Cell], task: str) -> list[Result]:
    names, max_fraction = study.tasks[task].scores, max(study.fractions)

    def get_evaluation(key: CellKey, seed: int) -> Result:
        run, records = cells[key][seed]
        return records[run.evaluations[task].name]

    def get_scores(key: CellKey, name: str = names[0]) -> dict[int, float]:
        values = {seed: get_evaluation(key, seed)["scores"].get(name) for seed in cells[key]}
        return {seed: value for seed, value in values.items() if value is not None}

    @cache
    def resample_scores(key: CellKey, seed: int) -> np.ndarray:
        return resample_bleu(np.array([column.split() for column in get_evaluation(key, seed)["bleu_counts"]], int).T)

    def compute_difference(key: CellKey, other: CellKey, name: str = names[0]) -> Result | None:
        scores, references = get_scores(key, name), get_scores(other, name)
        differences = [scores[seed] - references[seed] for seed in scores if seed in references]
        return None if key == other else estimate_mean(differences)

    rows = []
    for key in cells:
        (fraction, strategy), baseline = key, (key[0], study.baseline)
        row: Result = {"strategy": strategy, "data_fraction": fraction, "by_seed": get_scores(key)}
        row["scores"] = {name: estimate_mean(list(get_scores(key, name).values())) for name in names}
        row["difference"] = compute_difference(key, baseline)
        row["other_differences"] = {name: compute_difference(key, baseline, name) for name in names[1:]}
        largest = (max_fraction, study.baseline)
        row["difference_from_most_data"] = compute_difference(key, largest) if fraction < max_fraction else None
        if names[0] == Bleu.key and row["difference"]:
            seeds = [seed for seed in cells[key] if seed in cells[baseline]]
            pairs = [resample_scores(key, seed) - resample_scores(baseline, seed) for seed in seeds]
            row["bootstrap"] = run_paired_bootstrap(np.array(pairs))
        row["probes"] = _summarize_probes(cells[key])
        row["probes"] |= _summarize_pretraining(cells, key)
        row["pretraining_minutes"] = _summarize_minutes(cells[key])
        rows.append(row)
    return rows


def _summarize_probes(cell: Cell) -> Result:
    by_seed = [
        {name: value for step in run.probes.values() for name, value in records[step.name]["scores"].items()}
        for run, records in cell.values()
    ]
    names = dict.fromkeys(name for scores in by_seed for name in scores)
    return {
        name: estimate_mean([scores[name] for scores in by_seed if scores.get(name) is not None]) for name in names
    }


def _summarize_pretraining(cells: dict[CellKey, Cell], key: CellKey) -> Result:
    """Return the accuracy on fixed uniform masks and, if the study has a text-only strategy, the loss gap to it."""
    accuracies = (records[run.pretraining.name]["scores"].get(MASKED_ACCURACY) for run, records in cells[key].values())
    summary = {"masked_accuracy": estimate_mean([100 * value for value in accuracies if value is not None])}
    controls = [cell for (fraction, _), cell in cells.items() if fraction == key[0] and _is_text_only(cell)]
    if controls and not _is_text_only(cells[key]):
        losses, references = _get_word_losses(cells[key]), _get_word_losses(controls[0])
        gaps = [references[seed] - losses[seed] for seed in losses if seed in references]
        summary["control_gap"] = estimate_mean(gaps)
    return summary


def _is_text_only(cell: Cell) -> bool:
    return any(records[run.pretraining.name].get("text_only") for run, records in cell.values())


def _get_delta_records(cell: Cell) -> dict[int, Result]:
    return {seed: records[run.probes[DELTA].name] for seed, (run, records) in cell.items() if DELTA in run.probes}


def _get_word_losses(cell: Cell) -> dict[int, float]:
    scores = {seed: record["scores"] for seed, record in _get_delta_records(cell).items()}
    return {seed: values["word_loss"] for seed, values in scores.items() if "word_loss" in values}


def _summarize_minutes(cell: Cell) -> Result | None:
    """Include any probe that the strategy depends on, and the pretraining of the probed model."""
    by_seed = ([records[name]["seconds"] for name in run.pretraining.lineage] for run, records in cell.values())
    return estimate_mean([sum(seconds) / 60 for seconds in by_seed if None not in seconds])
