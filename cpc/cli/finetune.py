"""Train a classifier from labels, or a CTC recognizer from transcripts."""

from argparse import Namespace

from cpc.cli import options, scoring
lazy from cpc import finetune, load


def parse_fractions(text: str) -> list[float]:
    """Parse a comma-separated list of fractions or percentages."""
    values = map(str.strip, text.split(","))
    return [float(value[:-1]) / 100 if value.endswith("%") else float(value) for value in values]


def add_arguments(parser: options.Parser) -> None:
    options.add_run(parser)
    options.add_data(parser)
    options.add_labels(parser, required=True)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new output directory")
    scoring.add_task(parser)
    text = "the labels are transcripts, in a column or a Kaldi text file: recognize their "
    text += "characters, or their space-separated tokens, such as IPA or ARPAbet phones"
    parser.add_argument("--ctc", choices=("characters", "tokens"), help=text)
    text = "the fraction of the training labels to use, such as 0.1 or 10%%. Several, as in "
    text += "1%%,10%%,100%%, are compared with training from scratch (default: all)"
    parser.add_argument("--share", type=parse_fractions, default=[1.0], help=text)
    parser.add_flag("--frozen", "freeze the network, and train only the head")
    parser.add_argument("--steps", type=int, metavar="N", help="(default: by the number of labels)")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    options.add_layer(parser)
    options.add_pool(parser, pool="default")
    options.add_tower(parser)
    options.add_device(parser)


def run_command(args: Namespace) -> int:
    names = "labels", "out", "ctc", "share", "frozen", "steps", "seed", "tier", "layer", "pool"
    model = load(args.run, args.device).tower(args.tower)
    result = finetune(model, args.data, task=args.task, **options.select_arguments(args, *names))
    print(args.rewrite(str(result)))
    print(f"\nThe {'recognizer' if args.ctc else 'classifier'} is in {args.out}.")
    return options.EXIT_SKIPPED_INPUT if result.skipped else 0
