"""Summarize the data, and list the items that training would skip and why."""

from argparse import Namespace

from cpc.cli import options
from cpc.plugin import PAIRS
lazy from cpc.data.summary import summarize_corpus
lazy from cpc.model.network import PretrainingModule
lazy from cpc.training.datasets import decode_corpus, filter_usable_clips
lazy from cpc.training.pairs import decode_pairs


def add_arguments(parser: options.Parser) -> None:
    parser.add_argument("modality", metavar="MODALITY", help="see cpc plugins list")
    options.add_data(parser)
    options.add_preset(parser)


def run_command(args: Namespace) -> int:
    configuration = args.preset, args.settings
    if args.modality == PAIRS:
        pairs = decode_pairs(args.data, args.columns, *configuration, all_splits=True)
        print(*(f"Column {spec.column}: {spec.modality}" for spec in pairs.tower_specs), sep="\n")
        corpora = pairs.corpora
    else:
        corpora = [decode_corpus(args.modality, args.data, *configuration, all_splits=True)]
    results = [filter_usable_clips(corpus, PretrainingModule(corpus.config)) for corpus in corpora]
    for decoded, (clips, skipped) in zip(corpora, results, strict=True):
        for line in summarize_corpus(decoded.corpus, clips, skipped, decoded.config.input):
            print(args.rewrite(line).encode(errors="backslashreplace").decode())
    return 0 if all(clips for clips, _ in results) else 1
