"""The tables of a study."""

from collections.abc import Callable, Iterator

from .base import Result, Table

PROBE_COLUMNS = {
    "masked_accuracy": ("Masked accuracy", ".1f"),
    "control_gap": ("Gap to text only", ".3f"),
    "gap": ("Δ image loss", ".3f"),
    "object_gap": ("Δ on objects", ".2f"),
    "stop_gap": ("Δ on stop words", ".2f"),
    "precision_image": ("Prompt P@5", ".1f"),
}
PROBE_NOTES = {
    "masked_accuracy": "Masked accuracy is top-1 after pretraining, on fixed uniform masks of the validation split.",
    "control_gap": "The gap to text only is that model's loss per word, minus the row's with the right image.",
}
ABLATION_NOTES = {
    "removed": "Δ is with the image removed, which can raise the loss of every word, so compare it with stop words.",
    "zeroed": "Δ is with zeroed features, which can raise the loss of every word, so compare it with stop words.",
    "swapped": "Δ is with a swapped image, which misleads a model, so it overstates what the image adds.",
}
Column = Callable[[Result], str]


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.10g}%"


def describe_study(result: Result) -> str:
    runs, seeds = result["runs"], ", ".join(map(str, result["seeds"]))
    progress = f"{runs['finished']:,} of {runs['planned']:,} runs have finished. Seeds: {seeds}."
    return " ".join([progress, *_list_caveats(result)])


def _list_caveats(result: Result) -> Iterator[str]:
    if result["synthetic"]:
        yield "The data is the synthetic toy corpus."
    if len(result["precisions"]) > 1:
        yield f"Training was in several precisions: {', '.join(result['precisions'])}."


def build_study_tables(result: Result) -> Iterator[Table]:
    for task in result["tasks"]:
        yield _build_score_table(task, result)
        max_fraction = format_percentage(max(row["data_fraction"] for row in task["rows"]))
        if smaller := [row for row in task["rows"] if row["difference_from_most_data"]]:
            columns = _build_name_columns(smaller) | {"Data": lambda row: format_percentage(row["data_fraction"])}
            columns["Difference"] = lambda row: _format_difference(row["difference_from_most_data"], result)
            note = f"Paired differences in {task['scores'][0]}, with 95% intervals."
            yield _build_table(
                f"{task['name']}: less data against {result['baseline']} with {max_fraction}", columns, smaller, note
            )


def build_brief_tables(result: Result) -> Iterator[Table]:
    """Yield tables with only the primary metric, which fit a terminal."""
    for table in build_study_tables(result):
        end = table.header.index("Difference") + 1
        yield Table(table.title, table.header[:end], [row[:end] for row in table.rows])


def _build_score_table(task: Result, result: Result) -> Table:
    rows, (primary, *others), baseline = task["rows"], task["scores"], result["baseline"]
    columns = _build_name_columns(rows)
    seeds = f"the seeds {', '.join(map(str, result['seeds']))}"
    if any(len(row["by_seed"]) < len(result["seeds"]) for row in rows):
        columns["Seeds"] = lambda row: str(len(row["by_seed"]))
        seeds = "each row's finished seeds, so only the differences are comparable"
    columns |= {
        primary: _build_column("scores", primary),
        "Difference": lambda row: _format_difference(row["difference"], result),
    }
    notes = [
        f"Means over {seeds}, with Student's 95% intervals. A difference is "
        f"from {baseline} with the same data and seed, and is not corrected for the number of comparisons."
    ]
    if any("bootstrap" in row for row in rows):
        columns["Bootstrap"] = lambda row: _format_bootstrap(row.get("bootstrap"))
        notes.append("The bootstrap resamples the sentences, so it omits the variance between seeds.")
    columns |= {name: _build_column("scores", name) for name in others}
    for name, (label, style) in PROBE_COLUMNS.items():
        if any(row["probes"].get(name) for row in rows):
            columns[label] = _build_column("probes", name, style)
    notes += [note for name, note in PROBE_NOTES.items() if PROBE_COLUMNS[name][0] in columns]
    if any(row["probes"].get("gap") for row in rows):
        notes += [ABLATION_NOTES[name] for name in result.get("ablations", ["removed"])]
    if control := next(filter(None, (row["probes"].get("precision_commonest") for row in rows)), None):
        notes.append(f"Always naming the most frequent objects gives a prompt precision of {control['mean']:.1f}.")
    columns["Minutes"] = lambda row: f"{estimate['mean']:.1f}" if (estimate := row["pretraining_minutes"]) else "-"
    notes.append("Minutes are those of pretraining, with any model and probe that it needs.")
    return _build_table(
        f"{task['name']}, {task['split']} split", columns, rows, " ".join([*notes, *_list_caveats(result)])
    )


def _build_table(title: str, columns: dict[str, Column], rows: list[Result], note: str) -> Table:
    return Table(title, list(columns), [[column(row) for column in columns.values()] for row in rows], note)


def _build_name_columns(rows: list[Result]) -> dict[str, Column]:
    columns: dict[str, Column] = {"Strategy": lambda row: row["strategy"]}
    if any(row["data_fraction"] < 1 for row in rows):
        columns["Data"] = lambda row: format_percentage(row["data_fraction"])
    return columns


def _build_column(group: str, name: str, style: str = ".1f") -> Column:
    def format_cell(row: Result) -> str:
        if not (estimate := row[group].get(name)):
            return "-"
        margin = f" ± {estimate['interval'][1] - estimate['mean']:{style}}" if estimate["interval"] else ""
        return f"{estimate['mean']:z{style}}{margin}{_format_seed_count(estimate, len(row['by_seed']))}"

    return format_cell


def _format_difference(estimate: Result | None, result: Result) -> str:
    if not estimate:
        return "-"
    interval = f" ({_format_interval(estimate['interval'])})" if estimate["interval"] else ""
    return f"{estimate['mean']:+.2f}{interval}{_format_seed_count(estimate, len(result['seeds']))}"


def _format_seed_count(estimate: Result, expected: int) -> str:
    return f", n = {estimate['seeds']}" if estimate["seeds"] < expected else ""


def _format_bootstrap(test: Result | None) -> str:
    if not test:
        return "-"
    p_value = "p < 0.001" if test["p"] < 0.001 else f"p = {test['p']:.3f}"
    return f"{_format_interval(test['interval'])}, {p_value}"


def _format_interval(interval: list[float]) -> str:
    return " to ".join(f"{bound:+.2f}" for bound in interval)
