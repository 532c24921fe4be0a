"""Classify or transcribe data with a fine-tuned model, or tag it with a model of pairs."""

import sys
from argparse import Namespace

from cpc.cli import options
lazy from cpc import classify
lazy from cpc.utils.tables import PREDICTION_COLUMNS, print_table


def add_arguments(parser: options.Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a result of cpc finetune, or a model of pairs")
    options.add_data(parser)
    parser.add_argument("--out", metavar="FILE", help="a CSV (default: standard output)")
    text = "for a model of pairs: the class names, separated by spaces or commas"
    parser.add_argument("--classes", nargs="+", action="extend", metavar="NAME", help=text)
    text = "a prompt such as 'a photo of a {}'; several are averaged"
    parser.add_argument("--template", dest="templates", action="append", metavar="TEXT", help=text)
    text = "the K most probable classes or tags (default: one class, or every likely tag)"
    parser.add_argument("--top", type=int, metavar="K", help=text)
    parser.add_flag("--times", "for a recognizer: one row per symbol, with its start and end")
    options.add_device(parser)
    parser.set_defaults(classes=[], templates=[])


def run_command(args: Namespace) -> int:
    if len(args.classes) == 1 or any("," in name for name in args.classes):
        args.classes = ",".join(args.classes)
    keywords = options.select_arguments(args, "device", "classes", "templates", "top", "times")
    result = classify(args.run, args.data, args.out, **keywords)
    if args.out is None:
        print_table(sys.stdout.buffer, PREDICTION_COLUMNS, result.iter_rows())
    return options.EXIT_SKIPPED_INPUT if result.skipped else 0
