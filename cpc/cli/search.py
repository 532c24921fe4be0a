"""Find the items that are most similar to a query: a file, or words if a tower reads them."""

import sys
from argparse import Namespace

from cpc.cli import options
lazy from cpc import load, search
lazy from cpc.utils.tables import MATCH_COLUMNS, print_table


def add_arguments(parser: options.Parser) -> None:
    options.add_run(parser)
    options.add_data(parser)
    parser.add_argument("--query", required=True, metavar="FILE", help="a file, or words")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="(default: 10)")
    parser.add_argument("--out", metavar="FILE", help="a CSV (default: standard output)")
    options.add_tower(parser)
    options.add_layer(parser)
    options.add_pool(parser, pool="default")
    options.add_device(parser)


def run_command(args: Namespace) -> int:
    keywords = options.select_arguments(args, "top", "tower", "layer", "pool")
    result = search(load(args.run, args.device), args.data, args.query, args.out, **keywords)
    if args.out is None:
        print_table(sys.stdout.buffer, MATCH_COLUMNS, result.iter_rows())
    return options.EXIT_SKIPPED_INPUT if result.skipped else 0
