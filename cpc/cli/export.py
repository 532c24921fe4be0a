"""Export a model, classifier or recognizer to ONNX, or to a format that a plugin provides."""

from argparse import Namespace

from cpc.cli import options
from cpc.registry import get_registry
lazy from cpc import export, load


def add_arguments(parser: options.Parser) -> None:
    options.add_run(parser)
    options.add_tower(parser)
    formats = ", ".join(get_registry().list_names("exporter"))
    parser.add_argument("--format", default="onnx", help=f"one of {formats} (default: onnx)")
    parser.add_argument("--out", required=True, metavar="PATH", help="the file or directory")
    parser.add_flag("--stream", "ONNX for chunks, with the state as an input and an output")
    parser.add_argument("--layer", help="output the features of this layer, without any head")


def run_command(args: Namespace) -> int:
    run = args.run if args.tower is None else load(args.run, "cpu").tower(args.tower)
    print(export(run, args.out, format=args.format, stream=args.stream, layer=args.layer))
    return 0
