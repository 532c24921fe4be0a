"""Copy a model with a new baseline of normal data for anomaly scores, without training."""

from argparse import Namespace
from pathlib import Path

from cpc.cli import options
lazy from cpc import calibrate_detector, load


def add_arguments(parser: options.Parser) -> None:
    options.add_run(parser)
    options.add_data(parser, help="normal data: a directory, a file or a manifest")
    text = "a new directory for the calibrated model"
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help=text)
    options.add_device(parser)


def run_command(args: Namespace) -> int:
    model = calibrate_detector(load(args.run, args.device), args.data, args.out)
    print(f"The calibrated model is in {model.folder}.")
    return 0
