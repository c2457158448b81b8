"""`vlmask evaluate`."""

import argparse

from rich.console import Console

from ..analysis.settings import EvaluationSettings
from ..dataclass_options import add_dataclass_arguments, fill_dataclass
from .options import Subparsers, add_command, report_toy_corpus


def add_commands(commands: Subparsers) -> None:
    command = add_command(commands, "evaluate", _evaluate_model, "score a fine-tuned model on a prepared split")
    add_dataclass_arguments(command, EvaluationSettings)


def _evaluate_model(args: argparse.Namespace) -> None:
    from ..analysis.display import build_metrics_table, build_scores_table, describe_evaluated_split
    from ..analysis.evaluation import evaluate
    from ..preparation.content import describe_overlap

    report_toy_corpus(args.dataset, args.processes.is_main)
    if not (result := evaluate(fill_dataclass(EvaluationSettings, vars(args)), args.processes)):
        return
    title = f"{args.dataset or 'The synthetic toy corpus'}, {describe_evaluated_split(result)}"
    if "scores" in result:
        Console().print(build_scores_table(title, result["scores"]))
    elif result["metrics"]:
        Console().print(
            build_metrics_table(title, result["metrics"], result["scored_by"], result.get("components", {}))
        )
    print(describe_overlap(result["data"]["overlap"]))
    if sizes := result["data"].get("evaluated_on"):
        print(
            f"{sizes['sentences']:,} predictions for {result['task']}. "
            f"Sentences truncated to {result['settings']['max_length']} tokens: {sizes['cut_sentences']:,}."
        )
