"""Writes the studies' tables into docs/results.md, and their plots beside it, from the committed result files."""

import re
from pathlib import Path

from hf_vlmask.analysis.report.figures import plot_score_against_data
from hf_vlmask.analysis.tables import Table, build_tables, format_markdown
from hf_vlmask.analysis.tables.studies import build_brief_tables
from hf_vlmask.studies import Study, StudyDirectory, summarize

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"
GENERATED = re.compile(
    r"(?s)(?P<start><!-- Generated from examples/studies/(?P<name>\w+)/(?: against (?P<baselines>[\w ]+))? -->\n)"
    r".*?(?P<end><!-- End -->)"
)


def summarize_study(name, baseline=None):
    directory = ROOT / "examples/studies" / name
    study = Study(directory.with_suffix(".yaml"))
    study.baseline = baseline or study.baseline
    result = summarize(study, StudyDirectory(directory, checks_data=False))
    for task in result["tasks"]:  # The page lists the missing cells in its text.
        task["rows"] = [row for row in task["rows"] if row["by_seed"]]
    return result


def build_baseline_table(name, baselines):
    """Return one column of differences per baseline."""
    tables = [next(build_brief_tables(summarize_study(name, baseline))) for baseline in baselines]
    header = [*tables[0].header[:2], *(f"From {baseline}" for baseline in baselines)]
    rows = [
        [*cells[0][:2], *(row[-1] for row in cells)] for cells in zip(*(table.rows for table in tables), strict=True)
    ]
    rows = [row for row in rows if set(row[2:]) != {"-"}]
    return Table(f"{tables[0].title}: differences from other strategies", header, rows, "With 95% intervals.")


def render(page):
    def render_block(match):
        name, baselines = match["name"], match["baselines"]
        tables = [build_baseline_table(name, baselines.split())] if baselines else build_tables(summarize_study(name))
        return "\n".join([match["start"], *map(format_markdown, tables), match["end"]])

    return GENERATED.sub(render_block, page)


if __name__ == "__main__":
    PAGE.write_text(page := render(PAGE.read_text()))
    for name in re.findall(r"\]\((\w+)\.svg\)", page):
        PAGE.with_name(f"{name}.svg").write_bytes(plot_score_against_data(summarize_study(name))["svg"])
