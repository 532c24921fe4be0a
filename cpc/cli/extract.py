"""Extract features to .npy, Kaldi or Parquet files, with index.csv."""

from argparse import Namespace

from cpc.cli import options
lazy from cpc import extract, load


def add_arguments(parser: options.Parser) -> None:
    options.add_run(parser)
    options.add_data(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the output directory")
    options.add_layer(parser)
    options.add_pool(parser, pool=None)
    parser.add_argument("--window", type=int, metavar="N", help="pool each N frames, not each item")
    parser.add_argument("--hop", type=int, metavar="N", help="window stride (default: half of one)")
    text = "(default: fp32)"
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help=text)
    formats = ["npy", "kaldi", "parquet"]
    parser.add_argument("--format", choices=formats, default="npy", help="(default: npy)")
    parser.add_flag("--shards", "write many items to each .npy file")
    parser.add_flag("--overwrite", "replace features from another model, corpus or options")
    options.add_tower(parser)
    options.add_device(parser)


def run_command(args: Namespace) -> int:
    model = load(args.run, args.device)
    names = "layer", "pool", "window", "hop", "precision", "format", "shards", "overwrite", "tower"
    result = extract(model, args.data, args.out, **options.select_arguments(args, *names))
    print(result.index)
    return options.EXIT_SKIPPED_INPUT if result.skipped else 0
