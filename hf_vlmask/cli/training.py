"""`vlmask pretrain` and `vlmask finetune`."""

import sys
from typing import Any

from rich.console import Console

from .options import Subparsers, report_toy_corpus, set_log_level

MAX_SHOWN_EXAMPLES = 6
STRATEGY_ADVICE = (
    "No --strategy is set, so this run uses baseline, BERT's uniform masking. For captions, start with --strategy "
    "baseline --mask_rate 0.4. In this project's study of one small model, it learned in fewer steps than 15%, and "
    "no strategy was measurably better."
)


def add_commands(commands: Subparsers) -> None:
    commands.add_parser("pretrain", help="pretrain a model, as examples/run_pretrain.py does")
    commands.add_parser("finetune", help="fine-tune a model, as examples/run_finetune.py does")


def _run_pretraining(argv: list[str]) -> None:
    from ..analysis.display import build_evaluation_table, build_table
    from ..analysis.predictions import predict_examples
    from ..training import parse_pretrain_arguments, pretrain
    from ..training.evaluation import EVALUATION_MASKS
    from ..training.parsing import read_arguments

    settings, args = parse_pretrain_arguments(argv)
    specified, _ = read_arguments(type(settings), argv)
    if args.should_log and settings.strategy == "baseline" and "strategy" not in specified:
        print(STRATEGY_ADVICE, file=sys.stderr)
    trainer, result = _run_training(pretrain, settings, args)
    if not trainer.args.should_log:
        return
    if trainer.eval_dataset:
        Console().print(build_evaluation_table(result["metrics"], EVALUATION_MASKS[trainer.family.text_format]))
        if predictions := list(predict_examples(trainer)):
            Console().print(
                build_table("Top predictions", ["Sentence", "Masked", "With its image", "With another"], predictions)
            )
    _print_location(trainer)


def _run_finetuning(argv: list[str]) -> None:
    from ..analysis.display import build_metrics_table
    from ..settings import TRANSLATION
    from ..training import finetune, parse_finetune_arguments

    trainer, result = _run_training(finetune, *parse_finetune_arguments(argv))
    if not trainer.args.should_log:
        return
    if trainer.eval_dataset and result["task"] == TRANSLATION:
        _print_translations(trainer)
    elif trainer.eval_dataset:
        evaluation = trainer.evaluator.evaluation
        Console().print(
            build_metrics_table("Validation", evaluation.metrics, evaluation.signature, evaluation.components)
        )
    _print_location(trainer)


def _print_location(trainer: Any) -> None:
    upload = f", and on the Hub as {trainer.hub_model_id}" if trainer.args.push_to_hub else ""
    print(f"The model and result.json are in {trainer.args.output_dir}{upload}.")


def _print_translations(trainer: Any) -> None:
    from ..analysis.display import build_scores_table, build_table
    from ..text import get_language_column

    texts = (get_language_column(trainer.eval_dataset, name) for name in trainer.model.config.languages)
    rows = list(zip(*texts, trainer.evaluator.translations, strict=True))
    examples = build_table(
        "Examples", ["Source", "Reference", "Translation"], rows[:: len(rows) // MAX_SHOWN_EXAMPLES + 1]
    )
    Console().print(build_scores_table("Validation", trainer.evaluator.scores), examples)


def _run_training(train: Any, settings: Any, args: Any) -> tuple[Any, dict[str, Any]]:
    set_log_level(args.should_log)
    report_toy_corpus(settings.dataset, args.should_log)
    try:
        trainer, result = train(settings, args)
    except SystemExit:  # All processes have saved after a SIGTERM.
        args.processes.destroy_process_group()
        raise
    args.processes.destroy_process_group()
    return trainer, result


COMMANDS = {"pretrain": _run_pretraining, "finetune": _run_finetuning}
