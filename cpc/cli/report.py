"""Write an HTML report with the training curves, the probe results and plots of the features."""

from argparse import Namespace

from cpc.cli import options
from cpc.cli.scoring import add_folds, add_task
lazy from cpc import load
lazy from cpc.tasks.report.page import write_report


def add_arguments(parser: options.Parser) -> None:
    parser.epilog = "Without DATA and --labels, the report shows the run's last probe."
    options.add_run(parser)
    options.add_data(parser, nargs="?")
    options.add_labels(parser, required=False)
    add_task(parser)
    add_folds(parser)
    parser.add_argument("--out", metavar="FILE", help="(default: RUN/report.html)")
    options.add_device(parser)


def run_command(args: Namespace) -> int:
    model = load(args.run, args.device)
    probe_options = options.select_arguments(args, "tier", "task", "folds")
    path, has_skipped = write_report(model, args.data, args.labels, args.out, **probe_options)
    print(path)
    return options.EXIT_SKIPPED_INPUT if has_skipped else 0
