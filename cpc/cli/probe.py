"""Evaluate features against baselines: a probe, verification or the recall of pairs."""

from argparse import Namespace

from cpc.cli import options
from cpc.cli.scoring import add_folds, add_source, add_task, load_source, report_result
from cpc.errors import CPCError
lazy from cpc import Model, probe, recall, verify
lazy from cpc.tasks.evaluation.probe_result import ProbeResult
lazy from cpc.tasks.evaluation.recall import RecallResult
lazy from cpc.tasks.evaluation.verification import VerificationResult


def add_arguments(parser: options.Parser) -> None:
    add_source(parser)
    options.add_labels(parser, required=False)
    add_task(parser)
    add_folds(parser)
    options.add_pool(parser, pool="default")
    parser.add_flag("--neighbours", "use a k-nearest-neighbor model, not a linear one")
    text = "score only the model, without the baselines, the untrained and the pretrained model"
    parser.add_argument("--no-rivals", dest="rivals", action="store_false", help=text)
    text = "report the equal error rate over all pairs of test items (default labels: speaker)"
    parser.add_flag("--verify", text)
    text = "report the equal error rate over this VoxCeleb or Kaldi trial list"
    parser.add_argument("--trials", metavar="FILE", help=text)


def run_command(args: Namespace) -> int:
    keywords = options.select_arguments(args, "layer", "pool", "frame_rate")
    probe_flags = {
        "--task": args.task,
        "--folds": args.folds,
        "--neighbours": args.neighbours,
        "--no-rivals": not args.rivals,
    }
    for flag, value in probe_flags.items():
        if value and (args.verify or args.trials or not args.labels):
            raise CPCError(f"{flag} needs --labels, and no --verify or --trials")
    if args.verify or args.trials:
        keywords |= {"labels": args.labels or "speaker", "trials": args.trials}
        source = load_source(args, VerificationResult)
        return report_result(args, verify(source, args.data, **keywords))
    if args.labels:
        names = "labels", "task", "folds", "tier", "neighbours", "rivals"
        keywords |= options.select_arguments(args, *names)
        return report_result(args, probe(load_source(args, ProbeResult), args.data, **keywords))
    if isinstance(source := load_source(args, RecallResult), Model) and args.data:
        return report_result(args, recall(source, args.data))
    raise CPCError("pass --labels, --verify or --trials; or a model of pairs and its manifest")
