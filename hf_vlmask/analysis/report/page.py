"""Assembles the sections of a report."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, UndefinedError

from ...errors import InputError
from ...files import check_contains_only, stage_directory, write_text
from ...results import wrap_parse_errors
from ...text.pronouns import DEFAULT_PRONOUNS, load_pronouns
from ...version import __version__
from ..tables import Result, build_tables, describe_data
from . import figures
from .examples import ExampleImages, color_by_image_need, compare_translations, encode_data_uri
from .sources import Source, read_sources

TITLE = "Does the model use the image?"
HEADINGS = {
    "study": "Strategies",
    "delta-image-loss": "Image need",
    "word-classes": "Word classes",
    "prompts": "Prompted objects",
    "swapped-images": "Wrong images",
    "degraded-source": "Degraded sources",
    "tagging": "Tagging",
}
MAX_IMAGE_COUNT = 8
FIGURE_NAME = re.compile(r"\d+-(classes|precision-recall|training|scores)\.(png|svg)")
Section = dict[str, str]


class Report:
    """A self-contained HTML page without scripts. A notebook renders it as a cell's value.

    Args:
        results: Directories of probes, runs or studies, and files of `vlmask evaluate --output`.
        images: The directory of the images that the features came from. Without it, examples show only boxes.
        title: The page's heading.

    Raises:
        InputError: If a result is missing or malformed, or a plot needs matplotlib and it is not installed.
    """

    def __init__(
        self,
        results: str | PathLike[str] | Sequence[str | PathLike[str]],
        images: str | PathLike[str] | None = None,
        title: str = TITLE,
    ) -> None:
        sources = read_sources([results] if isinstance(results, str | PathLike) else results)
        options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
        self._templates = Environment(loader=PackageLoader(__package__), autoescape=True, **options)
        example_images = self._templates.globals["load_thumbnail"] = ExampleImages(Path(images) if images else None)
        self.figures: dict[str, figures.Files] = {}
        sections = [
            self._render_result(source) for name in HEADINGS for source in sources if source.result_type == name
        ]
        sections += [*self._render_translations(sources), *self._render_runs(sources)]
        example_images.report_missing()
        self.html = self._templates.get_template("page.html").render(
            title=title, sections=sections, version=__version__
        )

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> Path | None:
        """Write the page, and any figures as PNG and SVG.

        Args:
            path: The HTML file. The figures of `NAME.html` go into `NAME_figures` beside it.
            overwrite: Whether to replace an existing page and its figures.

        Returns:
            The directory of the figures, or None if there are none.

        Raises:
            InputError: If the output exists and `overwrite` is false, or `path` does not end with .html.
        """
        path = Path(path)
        directory = path.with_name(f"{path.stem}_figures")
        if path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{path} would contain a web page. End its name with .html.")

        def validate(_: Path) -> None:
            if not overwrite and (existing := next(filter(Path.exists, (path, directory)), None)):
                raise InputError(f"{existing} exists. Choose another `output`, or replace it with `overwrite`.")
            if directory.exists():
                check_contains_only(
                    directory, [file.name for file in directory.iterdir() if FIGURE_NAME.fullmatch(file.name)]
                )

        validate(directory)
        if self.figures or directory.exists():
            with stage_directory(directory, validate) as staging_directory:
                for name, files in self.figures.items():
                    for suffix, content in files.items():
                        (staging_directory / f"{name}.{suffix}").write_bytes(content)
        write_text(path, self.html, overwrite)
        return directory if self.figures else None

    def _repr_html_(self) -> str:
        """Use an iframe, to isolate the page's CSS from the notebook's."""
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="width:100%;height:720px;border:0"></iframe>'

    def _render_section(self, heading: str, name: str, description: str, template: str, **values: Any) -> Section:
        try:
            body = self._templates.get_template(f"{template}.html").render(values)
        except UndefinedError as error:
            raise KeyError(str(error)) from None
        return {"heading": heading, "name": name, "description": description, "body": body}

    def _add_figure(self, name: str, files: figures.Files) -> str:
        self.figures[f"{len(self.figures) + 1}-{name}"] = files
        return encode_data_uri(files["svg"], "svg+xml")

    def _render_result(self, source: Source) -> Section:
        with wrap_parse_errors(source.path):
            result, template = source.result, "tables"
            values: dict[str, Any] = {"tables": build_tables(result)}
            if source.result_type == "delta-image-loss":
                template, scale = "image_need", _compute_color_scale(result["examples"])
                examples = [example | {"spans": color_by_image_need(example, scale)} for example in result["examples"]]
                values |= {"with_images": examples[:MAX_IMAGE_COUNT], "others": examples[MAX_IMAGE_COUNT:]}
                values["max_difference"] = scale
                values["figure"] = self._add_figure("classes", figures.plot_class_ranking(result))
            elif source.result_type == "prompts":
                template, values["prompt"] = "prompts", result["prompts"][0]
                values["figure"] = self._add_figure("precision-recall", figures.plot_precision_recall(result))
            elif source.result_type == "study":
                template = "study"
                values["figure"] = self._add_figure("scores", figures.plot_score_against_data(result))
            return self._render_section(
                HEADINGS[source.result_type], source.name, describe_data(result), template, **values
            )

    def _render_translations(self, sources: list[Source]) -> Iterator[Section]:
        """Results on the same pairs share a table. A single probe's result shows correct and swapped images."""
        by_pairs = defaultdict(list)
        for source in sources:
            with wrap_parse_errors(source.path):
                examples = source.result.get("examples", ())
                if examples and "translation" in examples[0]:
                    by_pairs[tuple(map(itemgetter("image_id", "source", "reference"), examples))].append(source)
        for group in by_pairs.values():
            versions = {}
            for source in group:
                with wrap_parse_errors(source.path):
                    examples = source.result["examples"]
                    versions[source.name] = [example["translation"] for example in examples]
                    if len(group) == 1 and "with_wrong_image" in examples[0]:
                        versions["With a wrong image"] = [example["with_wrong_image"] for example in examples]
            with wrap_parse_errors(group[0].path):
                pronouns = _get_pronouns(group[0].result)
                rows, differing = compare_translations(examples, list(versions.values()), pronouns)
                description = f"{len(examples):,} sentences"
                description += f"; the versions differ in the pronouns of {differing:,}" if len(versions) > 1 else ""
                names = ", ".join(source.name for source in group)
                yield self._render_section(
                    "Translations", names, description, "translations", rows=rows, versions=list(versions)
                )

    def _render_runs(self, sources: list[Source]) -> Iterator[Section]:
        tables, histories = [], dict[str, Any]()
        for source in (source for source in sources if source.result_type in ("run", "evaluation")):
            with wrap_parse_errors(source.path):
                split = source.result["settings"].get("split", "validation")
                note = ", ".join(filter(None, (source.result["task"], describe_data(source.result), split)))
                tables += [table._replace(title=source.name, note=note) for table in build_tables(source.result)]
                histories |= {source.name: source.history} if any("loss" in log for log in source.history) else {}
        if tables or histories:
            figure = self._add_figure("training", figures.plot_training_curves(histories)) if histories else None
            yield self._render_section("Training and scores", "", "", "runs", tables=tables, figure=figure)


def _compute_color_scale(examples: list[Result]) -> float:
    """Return the loss difference that gets full color: the 95th percentile, which ignores outliers."""
    gaps = sorted(abs(word["gap"]) for example in examples for word in example["words"])
    return gaps[int(0.95 * len(gaps))] if gaps else 0.0


def _get_pronouns(result: Result) -> frozenset[str]:
    if "pronouns" in result:
        return frozenset(result["pronouns"])
    (_, target), form = result["settings"]["languages"], result["settings"]["text_form"]  # Older results list none.
    return load_pronouns(DEFAULT_PRONOUNS, [target], form).get(target, frozenset())
