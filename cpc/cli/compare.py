"""Tabulate the cost, the differing settings and the saved scores of runs."""

import shutil
import sys
from argparse import Namespace

from cpc.cli import options
lazy from cpc import compare
lazy from cpc.tasks.comparison.table import format_text


def add_arguments(parser: options.Parser) -> None:
    text = "a run, a directory of runs, pretrained:NAME or hf://OWNER/NAME"
    parser.add_argument("runs", metavar="RUN", nargs="+", help=text)
    parser.add_argument("--out", metavar="FILE", help="also write the table as .csv, .md or .html")
    parser.add_flag("--baselines", "add the scores of the baselines and of the untrained network")


def run_command(args: Namespace) -> int:
    table = compare(args.runs, out=args.out, baselines=args.baselines)
    print(format_text(table, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))
    return 0
