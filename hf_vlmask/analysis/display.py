"""Terminal tables. Cells are `Text`, so that nothing in a user's sentence is read as markup or a control code."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from .tables import Table as PlainTable
from .tables import escape_control_characters, format_fraction


def build_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    def build_cells(row: Sequence[str | Text]) -> list[Text]:
        return [cell if isinstance(cell, Text) else Text(escape_control_characters(cell)) for cell in row]

    result = Table(
        title=Text(escape_control_characters(title), style="bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        min_width=60,
    )
    for name in build_cells(header):
        result.add_column(name, overflow="fold")
    for row in rows:
        result.add_row(*build_cells(row))
    return result


def render_tables(tables: Iterable[PlainTable], description: str) -> Group:
    parts: list[Table | Text] = [Text(escape_control_characters(description))]
    for table in tables:
        parts += [
            build_table(table.title, table.header, table.rows),
            *([Text(f"{table.note}\n", "dim")] if table.note else []),
        ]
    return Group(*parts)


def build_join_report(record: Mapping[str, Any]) -> Group:
    """Show the rows that `vlmask prepare` kept and dropped."""
    join = record.get("join", {})
    dropped_rows = join.get("left_out", {})
    rows = []
    for split in {**dropped_rows, **record["splits"]}:
        counts = {**record["splits"].get(split, {}), **dropped_rows.get(split, {})}
        rows.append(
            [split, *(f"{counts.get(key, 0):,}" for key in ("sentences", "images", "without_features", "empty"))]
        )
    notes = []
    if missing := join.get("images_without_features"):
        notes.append(
            f"Images that have text but no features: {missing:,}, such as {join['examples_without_features']}."
        )
    if unreadable := join.get("unreadable_images"):
        notes.append(f"Unreadable images: {unreadable:,}, such as {join['examples_unreadable'][:3]}.")
    if unused := join.get("images_without_text"):
        notes.append(f"Images that have features but no text: {unused:,}.")
    for split in dropped_rows:
        if split not in record["splits"] or (split == "validation" and record.get("held_out_images")):
            notes.append(f"Nothing of the {split} split has both text and features, so that split is lost.")
    if held_out := record.get("held_out_images"):
        notes.append(f"The input has no usable validation split, so {held_out:,} training images were held out.")
    for split, count in join.get("training_images_in", {}).items():
        notes.append(f"Images of the {split} split that are also training images: {count:,}.")
    for split, count in record.get("duplicates", {}).items():
        unit = record["duplicate_unit"].capitalize()
        notes.append(f"{unit} of the {split} split that are duplicates of training data: {count:,}.")
    for split, count in record.get("validation_duplicates", {}).items():
        unit = record["duplicate_unit"].capitalize()
        notes.append(f"{unit} of the {split} split that are duplicates of validation data: {count:,}.")
    for split, count in record.get("repeated_pairs", {}).items():
        notes.append(f"Pairs of the {split} split that also occur in training: {count:,}.")
    if dropped := record.get("dropped_training_duplicates"):
        notes.append(f"Training sentences dropped because they duplicate evaluation data: {dropped:,}.")
    if (answers := record.get("answer_table")) and answers["questions_outside"] is not None:
        notes.append(
            f"The answer table has {answers['size']:,} answers. Training questions with none of them: "
            f"{answers['questions_outside']:,}; they stay."
        )
    if graphs := record.get("sentences_with_scene_graph"):
        notes.append(f"Sentences with a scene graph: {graphs:,}.")
    if "unassigned" in record["splits"]:
        notes.append("Unassigned images are in none of the split lists. Training does not use them.")
    header = ["Split", "Sentences", "Images", "Dropped: no features", "Dropped: empty"]
    return Group(build_table("Text joined with features", header, rows), *map(Text, notes))


def describe_evaluated_split(result: Mapping[str, Any]) -> str:
    record, split = result["data"], result["settings"]["split"]
    size = f"{len(result['examples']):,} {'pairs' if 'scores' in result else 'sentences'}"
    if split == "validation" and record.get("held_out_images"):
        return f"{size} held out from the training split"
    dropped_count = sum(record.get("join", {}).get("left_out", {}).get(split, {}).values())
    return f"{split}: {size}" + (f", and {dropped_count:,} dropped when prepared" if dropped_count else "")


def build_evaluation_table(metrics: Mapping[str, float], mask_names: Iterable[str]) -> Table:
    rows = []
    for masks in mask_names:
        for image, view in (("correct", f"eval_{masks}"), ("swapped", f"eval_{masks}_swapped")):
            if f"{view}_loss" in metrics:
                accuracies = (format_fraction(metrics[f"{view}_{score}"]) for score in ("accuracy", "top5"))
                rows.append([masks, image, f"{metrics[f'{view}_loss']:.3f}", *accuracies])
    return build_table(
        "Validation, with the same masks for every strategy", ["Masks", "Image", "Loss", "Accuracy", "Top-5"], rows
    )


def build_scores_table(title: str, scores: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = [
        [name, "-" if score["score"] is None else f"{score['score']:.2f}", score["signature"]]
        for name, score in scores.items()
    ]
    return build_table(title, ["Metric", "Score", "Signature"], rows)


def build_metrics_table(
    title: str, metrics: Mapping[str, float], signature: str, components: Mapping[str, Mapping[str, float]]
) -> Group:
    columns = {"Score": metrics} | {f"{name} alone": scores for name, scores in components.items()}
    rows = [[name, *(f"{scores[name]:.2f}" for scores in columns.values())] for name in metrics]
    note = Text(f"Scored by {escape_control_characters(signature)}.")
    return Group(build_table(title, ["Metric", *columns], rows), note)
