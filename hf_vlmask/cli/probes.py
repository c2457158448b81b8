"""`vlmask probe` and `vlmask report`."""

import argparse
from functools import partial
from pathlib import Path

from rich.console import Console

from ..analysis.settings import PROBE_SETTINGS, ProbeSettings
from ..dataclass_options import add_dataclass_arguments, fill_dataclass
from ..errors import InputError
from .options import Subparsers, add_command, report_toy_corpus

PROBE_HELP = {
    "delta-image-loss": "each word's loss with and without the image",
    "word-classes": "loss and accuracy for each class of masked words",
    "prompts": "object detection by prompts, with controls that do not see the image",
    "swapped-images": "scores with the correct images and with swapped ones",
    "degraded-source": "a translator's scores with colors, people or nouns masked in the source",
    "tagging": "agreement between the word classes and scene graphs",
}


def add_commands(commands: Subparsers) -> None:
    help = "measure whether a model uses the image"
    probes = commands.add_parser("probe", help=help, description=help).add_subparsers(required=True, metavar="PROBE")
    for name, settings_class in PROBE_SETTINGS.items():
        command = add_command(probes, name, partial(_run_probe, settings_class), PROBE_HELP[name])
        add_dataclass_arguments(command, settings_class)

    report = add_command(commands, "report", _write_report, "write one HTML page from result files")
    report.add_argument("results", nargs="+", help="directories of probes or runs, or files of `vlmask evaluate`")
    report.add_argument("--output", type=Path, default=Path("report.html"), help="plots go into a sibling directory")
    report.add_argument("--images", type=Path, metavar="DIRECTORY", help="the image files (default: show only boxes)")
    report.add_argument("--title", default="Does the model use the image?")
    report.add_argument("--overwrite", action="store_true", help="replace the page and its plots")


def _run_probe(settings_class: type[ProbeSettings], args: argparse.Namespace) -> None:
    from ..analysis.display import render_tables
    from ..analysis.probing import run_probe
    from ..analysis.tables import build_tables, describe_data
    from ..preparation import is_synthetic

    if args.processes.size > 1:
        raise InputError("A probe runs in one process. Start it without a launcher.")
    result = run_probe(fill_dataclass(settings_class, vars(args)))
    if is_synthetic(result.get("data", {})):
        report_toy_corpus(args.dataset, args.processes.is_main)
    Console().print(render_tables(build_tables(result), describe_data(result)))
    if args.output_dir:
        print(f"The result is in {args.output_dir}. `vlmask report` renders it as HTML.")


def _write_report(args: argparse.Namespace) -> None:
    from ..analysis.inference import validate_output_paths
    from ..analysis.report import Report

    validate_output_paths(args.overwrite, output=args.output)
    directory = Report(args.results, args.images, args.title).save(args.output, args.overwrite)
    print(f"The page is {args.output}" + (f", and its figures are in {directory}." if directory else "."))
