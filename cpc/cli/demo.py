"""Train, extract, probe and report on a synthetic corpus."""

from argparse import Namespace
from pathlib import Path

from cpc.cli import options
lazy from cpc.devtools.demo import run_demo


def add_arguments(parser: options.Parser) -> None:
    text = "(default: %(default)s)"
    parser.add_argument("modality", metavar="MODALITY", nargs="?", default="speech", help=text)
    parser.add_argument("--out", type=Path, default="cpc-demo", metavar="DIR", help=text)
    parser.add_argument("--minutes", type=float, default=0.4, metavar="M", help=text)


def run_command(args: Namespace) -> int:
    result, page = run_demo(args.modality, args.out, args.minutes)
    print(f"\n{result}\n\nThe data is synthetic, so this says nothing of real data. Report: {page}")
    return 0
