"""Score phone discrimination within and across speakers, as ZeroSpeech does."""

from argparse import Namespace

from cpc.cli.options import Parser
from cpc.cli.scoring import add_source, load_source, report_result

lazy from .task import ABXResult, abx


def add_arguments(parser: Parser) -> None:
    add_source(parser)
    text = "an .item file; or TextGrids or a CSV of intervals, to take triphones from"
    parser.add_argument("--items", required=True, metavar="SOURCE", help=text)
    parser.add_argument("--tier", metavar="NAME", help="the TextGrid tier or CSV column to use")
    parser.add_argument("--split", metavar="NAME", help="use only this split, such as valid")
    parser.add_argument("--only", choices=["within", "across"], help="speakers (default: both)")
    text = "use at most 10 tokens in a group and 5 speakers of X (default: every triple)"
    parser.add_argument("--subsample", action="store_true", help=text)
    text = "do not score the baselines and the untrained network"
    parser.add_argument("--no-rivals", dest="rivals", action="store_false", help=text)


def run_command(args: Namespace) -> int:
    names = "items", "tier", "split", "layer", "frame_rate", "only", "subsample", "rivals"
    result = abx(load_source(args, ABXResult), args.data, **{n: getattr(args, n) for n in names})
    return report_result(args, result)
