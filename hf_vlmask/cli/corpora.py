"""`vlmask prepare`, for corpora."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from ..errors import InputError
from .features import add_import_command
from .options import (
    FILE_CORPORA,
    Subparsers,
    add_column_options,
    add_command,
    add_text_options,
    group_files_by_split,
    read_corpus,
    read_lexicon,
    read_scene_graphs,
)

if TYPE_CHECKING:
    from datasets import DatasetDict

CorpusReader = Callable[[argparse.Namespace], "DatasetDict"]
SPLITS = ("train", "validation", "test")
QUESTION_CORPORA = ("lxmert", "vqa", "gqa")


def add_commands(commands: Subparsers) -> None:
    prepare = commands.add_parser("prepare", help="import released features, or make a corpus ready for training")
    subcommands = prepare.add_subparsers(required=True, metavar="SOURCE")
    add_import_command(subcommands)
    _add_corpus_commands(subcommands)


def _add_corpus_commands(subcommands: Subparsers) -> None:
    def add_corpus(name: str, read_splits: CorpusReader, help: str) -> argparse.ArgumentParser:
        corpus = add_command(subcommands, name, partial(_prepare_corpus, read_splits), help)
        corpus.set_defaults(corpus=name, text_form="plain", answers=None, scene_graphs=None, images=None)
        return corpus

    file_parsers = {
        name: add_corpus(name, lambda args: read_corpus(args.files, args), help) for name, help in FILE_CORPORA.items()
    }
    for name, corpus in file_parsers.items():
        metavar = "FILE, DIRECTORY or Hub ID" if name == "captions" else "FILE or DIRECTORY"
        corpus.add_argument("files", nargs="+", help=f"{metavar}, or train=FILE, validation=FILE or test=FILE")
        if name in QUESTION_CORPORA:
            corpus.add_argument("--answers", metavar="FILE", help="the answer table (default: one beside the files)")
    add_column_options(file_parsers["captions"])
    how2 = add_corpus("how2", _read_directory, "How2, in its official layout or that of Sato et al.")
    multi30k = add_corpus("multi30k", _read_directory, "Multi30k, task 1")
    multi30k.add_argument(
        "--languages", nargs=2, default=["en", "de"], metavar=("SOURCE", "TARGET"), help="(default: en de)"
    )
    parallel = add_corpus("parallel", _read_parallel, "any aligned text files, with one of image IDs")
    for split in SPLITS:
        parallel.add_argument(
            f"--{split}", nargs="+", metavar="NAME=FILE", help="as en=FILE de=FILE images=FILE, source first"
        )
    for corpus in (how2, multi30k):
        corpus.add_argument("directory")
    for corpus in (*file_parsers.values(), how2, multi30k, parallel):
        has_pairs = corpus not in file_parsers.values()
        sources = corpus.add_mutually_exclusive_group(
            required=not has_pairs and corpus is not file_parsers["captions"]
        )
        sources.add_argument("--features", help="a store from `vlmask extract` or `vlmask prepare features`")
        if not has_pairs:
            sources.add_argument("--images", help="a directory or dataset, for models that read pixels; not copied")
        corpus.add_argument("--vocab_size", type=int, help="train a tokenizer of this size on the training split")
        corpus.add_argument(
            "--validation_fraction", type=float, default=0.05, help="of the images, if there is no validation split"
        )
        if has_pairs:
            corpus.add_argument(
                "--text_form",
                choices=["plain", "tokenized", "moses"],
                default="plain",
                help="tokenized: also lower-cased; moses: also without accents",
            )
        add_text_options(corpus, has_pairs)

    toy = add_command(subcommands, "toy", _prepare_toy, "the synthetic toy corpus, with its features")
    toy.add_argument("--seed", type=int, default=0)
    toy.add_argument("--num_images", type=int, default=2400)
    for corpus in (*file_parsers.values(), how2, multi30k, parallel, toy):
        corpus.add_argument("--output_dir", required=True)
        corpus.add_argument("--overwrite", action="store_true", help="replace prepared data in --output_dir")


def _read_directory(args: argparse.Namespace) -> "DatasetDict":
    from ..corpora import load_corpus

    return load_corpus(args.corpus, args.directory, *([args.languages] if "languages" in args else []))


def _read_parallel(args: argparse.Namespace) -> "DatasetDict":
    from ..corpora import load_corpus

    files = {}
    for split in (split for split in SPLITS if getattr(args, split)):
        files[split] = dict(item.split("=", 1) for item in getattr(args, split) if "=" in item)
        if len(files[split]) < len(getattr(args, split)) or len(files[split].keys() - {"images"}) != 2:
            raise InputError(
                f"--{split} takes two languages and any images, without repeats: en=FILE de=FILE images=FILE."
            )
    if args.features and any("images" not in paths for paths in files.values()):
        raise InputError("--features needs the image of every pair. Add images=FILE to every split.")
    return load_corpus("parallel", files)


def _read_answers(args: argparse.Namespace) -> list[str] | None:
    from ..corpora.answers import find_answers, load_answers

    if args.answers:
        return load_answers(args.answers)
    paths = (Path(file) for files in group_files_by_split(args.files).values() for file in files)
    answers = find_answers({path if path.is_dir() else path.parent for path in paths})
    if answers is None:
        print(
            "No answer table was specified or detected, so training uses the most frequent answers.", file=sys.stderr
        )
    return answers


def _prepare_corpus(read_splits: CorpusReader, args: argparse.Namespace) -> None:
    from ..analysis.display import build_join_report
    from ..features import PixelSource
    from ..preparation import prepare_corpus
    from ..preparation.loading import open_image_source
    from ..text import DEFAULT_SPACY_MODEL

    store = open_image_source(args.images, args.features)
    if store is None and args.corpus == "captions":
        store = PixelSource.find(group_files_by_split(args.files), args.image_column)
        if store is None:
            print("There are no --features or --images, so this data is only for text-only models.", file=sys.stderr)
    lexicon, answers = read_lexicon(args), _read_answers(args) if args.corpus in QUESTION_CORPORA else None
    data = prepare_corpus(
        read_splits(args),
        store,
        args.output_dir,
        tokenizer=args.tokenizer,
        vocab_size=args.vocab_size,
        lexicon=lexicon,
        spacy_model=args.spacy_model or DEFAULT_SPACY_MODEL,
        validation_fraction=args.validation_fraction,
        num_proc=args.num_proc,
        overwrite=args.overwrite,
        text_form=args.text_form,
        answers=answers,
        name=args.corpus,
        language=args.language,
        scene_graphs=read_scene_graphs(args),
    )
    Console().print(build_join_report(data.record))


def _prepare_toy(args: argparse.Namespace) -> None:
    from ..analysis.display import build_join_report
    from ..preparation import prepare_toy

    Console().print(build_join_report(prepare_toy(args.output_dir, args.seed, args.num_images, args.overwrite).record))
