"""`vlmask preview`."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from ..errors import InputError
from ..masking import COLLOCATIONS, PRESETS, Adaptive, Quota, Rate
from ..masking.options import choose_strategy
from .options import (
    FILE_CORPORA,
    LEXICON_FILES,
    Subparsers,
    add_column_options,
    add_command,
    add_text_options,
    read_corpus,
    read_lexicon,
    read_scene_graphs,
)

if TYPE_CHECKING:
    from datasets import Dataset

    from ..preparation import PreparedData


def add_commands(commands: Subparsers) -> None:
    preview = add_command(commands, "preview", _show_preview, "show what a strategy does to a sentence or a corpus")
    preview.add_argument("sentences", nargs="*", help="without any, the statistics of --dataset are shown")
    preview.add_argument("--dataset", nargs="+", help="prepared data or a corpus's files (default: the toy corpus)")
    preview.add_argument("--corpus", choices=FILE_CORPORA, default="captions", help="the format of the files")
    preview.add_argument("--strategy", default="baseline", help=f"a JSON file or one of: {', '.join(PRESETS)}")
    preview.add_argument("--mask_rate", type=float, help="override the strategy's rate")
    preview.add_argument("--mask_share", help="override the strategy's quota, as 1/2 or 0.5")
    preview.add_argument("--mask_rate_range", type=float, nargs=2, help="for variable_rate: as 0.3 1")
    preview.add_argument("--class_rates", nargs="+", help="for baseline or whole_word: as object=0.5 stop=0")
    preview.add_argument("--mask_replace_prob", type=float, help="the fraction of selected tokens that is masked")
    preview.add_argument("--random_replace_prob", type=float, help="the fraction that is replaced at random")
    preview.add_argument("--image_need", metavar="PROBE", help="for image_need: a probe of the train split")
    preview.add_argument("--score_column", help="for image_need or top_concrete: a custom column of --dataset")
    preview.add_argument("--max_length", type=int, help="truncate to this many tokens, special ones included")
    preview.add_argument("--samples", type=int, default=5, help="masked versions to show (default: 5)")
    preview.add_argument("--seed", type=int, default=0)
    add_column_options(preview)
    add_text_options(preview)


def _is_prepared(args: argparse.Namespace) -> bool:
    from ..files.published import is_hub_id
    from ..preparation.prepared import MANIFEST

    directory = Path(args.dataset[0])
    is_directory = len(args.dataset) == 1 and (directory.is_dir() or is_hub_id(args.dataset[0]))
    return is_directory and (args.corpus == "captions" or (directory / MANIFEST).exists())


def _read_preview_text(args: argparse.Namespace) -> tuple[list["Dataset"], "PreparedData | None"]:
    """Return the splits to preview, and their data if it is prepared."""
    from datasets import Dataset

    from ..preparation import load_prepared
    from ..text.lexicon import DEFAULT_SOURCES

    if args.sentences and args.dataset:
        raise InputError("Pass sentences or --dataset, not both. For its tokens, use --tokenizer DATA/tokenizer.")
    if args.sentences:
        return [Dataset.from_dict({"text": args.sentences})], None
    if args.dataset and not _is_prepared(args):
        return list(read_corpus(args.dataset, args).values()), None
    data = load_prepared(args.dataset[0] if args.dataset else None)
    if "text" not in next(iter(data.splits.values())).column_names:
        raise InputError(f"{args.dataset[0]} has no English, which is the only language that this command shows.")
    specified = {name for name in LEXICON_FILES if getattr(args, name)}
    used = {
        name for name in LEXICON_FILES if data.record["annotation"].get(name) not in (None, DEFAULT_SOURCES.get(name))
    }
    if args.scene_graphs:
        raise InputError("Pass --scene_graphs with a corpus's source files, or to `vlmask prepare`.")
    if (specified or args.spacy_model) and used - specified:
        missing = " ".join(f"--{name}" for name in sorted(used - specified))
        raise InputError(f"This tags the text again, without the lists that it was prepared with. Pass {missing} too.")
    return list(data.splits.values()), data


def _show_preview(args: argparse.Namespace) -> None:
    from datasets import concatenate_datasets

    from ..analysis.preview import build_sentence_preview, build_statistics_tables, compute_corpus_statistics
    from ..collators import DataCollatorForInformedMasking
    from ..text import DEFAULT_TOKENIZER, ImageNeed, Lexicon, add_collocations, annotate, ground, load_tokenizer

    strategy = choose_strategy(args).at(0)
    console = Console()
    if isinstance(strategy.text_rule, Adaptive):
        console.print("This strategy adapts during training. The preview shows its start, which is uniform.")
        strategy = replace(strategy, text_rule=Rate(strategy.text_rule.rate, unit=strategy.text_rule.unit))
    if args.sentences and strategy.score_column == COLLOCATIONS:
        raise InputError("This strategy finds its collocations in a corpus. Pass --dataset instead of sentences.")
    lexicon, (splits, data) = read_lexicon(args), _read_preview_text(args)
    tokenizer = data.tokenizer if data and not args.tokenizer else load_tokenizer(args.tokenizer or DEFAULT_TOKENIZER)
    has_pairs = data is not None and "languages" in data.record
    if (graphs := read_scene_graphs(args)) is not None:
        lexicon = (lexicon or Lexicon()).with_scene_graphs(graphs)
    options = {"num_proc": args.num_proc, "language": args.language}
    rows = annotate(concatenate_datasets(splits), tokenizer, lexicon, args.spacy_model, **options)
    if graphs is not None and not args.sentences:
        rows = ground(rows, graphs)
    if args.image_need:
        rows = ImageNeed.load(args.image_need).add_to(rows)
    if strategy.score_column == COLLOCATIONS:
        rows = add_collocations(rows)

    collator = DataCollatorForInformedMasking(tokenizer, strategy, args.seed, args.max_length)
    collator.logs_truncation = bool(args.sentences)
    for row in rows if args.sentences else [rows[0]]:
        console.print(build_sentence_preview(collator, row, args.samples))
    if not args.sentences:
        console.print(build_statistics_tables(compute_corpus_statistics(collator, rows), len(rows)))
    if has_pairs:
        console.print("Only the English text is shown.")
    if any(isinstance(rule, Quota) for rule in (strategy.text_rule, strategy.region_rule)):
        console.print(
            "Regions and other languages are not shown. Pretraining logs the fraction that a quota can reach."
        )
