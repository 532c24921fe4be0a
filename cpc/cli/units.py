"""Cluster frames into discrete units with k-means, write them to a file, and evaluate them."""

from argparse import Namespace

from cpc.cli import options
from cpc.cli.scoring import add_source, load_source, report_result
lazy from cpc.tasks.evaluation.units import UnitsResult, units


def add_arguments(parser: options.Parser) -> None:
    add_source(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the directory for units.txt")
    parser.add_argument("--k", type=int, help="the number of units (default: 50)")
    text = "apply the codebook in this earlier output directory, instead of fitting one"
    parser.add_argument("--codebook", metavar="DIR", help=text)
    options.add_labels(parser, required=False)
    text = "standardize all frames together (default: per speaker, if speakers are known)"
    parser.add_argument("--no-per-speaker", dest="per_speaker", action="store_false", help=text)
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")


def run_command(args: Namespace) -> int:
    names = "out", "k", "codebook", "labels", "tier", "layer", "frame_rate", "per_speaker", "seed"
    keywords = options.select_arguments(args, *names)
    return report_result(args, units(load_source(args, UnitsResult), args.data, **keywords))
