"""The arguments and output that evaluation commands share. Plugins may use these."""

from argparse import Namespace
from pathlib import Path

from cpc.cli import options
from cpc.errors import CPCError
lazy from cpc import load
lazy from cpc.tasks.evaluation.results import EvaluationResult
lazy from cpc.tasks.evaluation.source import RunOrFeatures, is_feature_directory


def add_source(parser: options.Parser) -> None:
    """Add RUN, DATA and the options that `load_source` and `report_result` read."""
    parser.add_argument("run", metavar="RUN", help="a run, or a directory of features")
    text = "a directory, a file, or a CSV manifest; with features, an optional manifest"
    options.add_data(parser, nargs="?", help=text)
    options.add_layer(parser)
    text = "frames per second, for features that cpc extract did not write"
    parser.add_argument("--frame-rate", type=float, metavar="HZ", help=text)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")
    options.add_tower(parser)
    options.add_device(parser)


def add_task(parser: options.Parser) -> None:
    """Add `--task`."""
    choices = "classification", "regression", "multilabel"
    parser.add_argument("--task", choices=choices, help="(default: inferred from the labels)")


def add_folds(parser: options.Parser) -> None:
    """Add `--folds`."""
    text = "cross-validate by a column or by K grouped folds, or none for one split (default: the "
    text += "declared splits, or else the column fold, or else 5 for a small data set)"
    parser.add_argument("--folds", metavar="COLUMN|K", help=text)


def load_source(args: Namespace, result_class: type[EvaluationResult]) -> RunOrFeatures:
    """Return the model or the feature directory to evaluate.

    Raises:
        CPCError: `--json` names a file that contains something other than a `result_class`.
    """
    if args.json and args.json.exists() and args.json.stat().st_size:
        try:
            result_class.load(args.json)
        except CPCError:
            message = f"{args.json} exists and is not this kind of result: use another --json"
            raise CPCError(message) from None
    if is_feature_directory(args.run) and not args.tower:
        return Path(args.run)
    model = load(args.run, args.device)
    return model.tower(args.tower) if args.tower else model


def report_result(args: Namespace, result: EvaluationResult) -> int:
    """Print `result`, save it to `--json` if that is set, and return the exit status."""
    print(args.rewrite(str(result)))
    if args.json:
        result.save(args.json)
    return options.EXIT_SKIPPED_INPUT if result.skipped else 0
