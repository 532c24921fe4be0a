"""Compute an anomaly score for each frame, and list the intervals above the threshold."""

from argparse import Namespace
from pathlib import Path

from cpc.cli import options
from cpc.utils.strings import format_count
lazy from cpc import anomalies, load
lazy from cpc.tasks.anomaly.output_files import get_sidecar_paths
lazy from cpc.tasks.anomaly.results import AnomalyMetrics


def add_arguments(parser: options.Parser) -> None:
    options.add_run(parser)
    options.add_data(parser)
    text = "a CSV of scores; the intervals and a plot are written beside it"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=text)
    text = "the fraction of normal frames to flag, such as 0.01 (default: a threshold of 1)"
    parser.add_argument("--false-alarm-rate", type=float, metavar="RATE", help=text)
    parser.add_flag("--rows", "write a line for each row of the input, in its order")
    options.add_labels(parser, required=False)
    options.add_device(parser)


def run_command(args: Namespace) -> int:
    arguments = options.select_arguments(args, "false_alarm_rate", "rows", "labels", "tier")
    result = anomalies(load(args.run, args.device), args.data, args.out, **arguments)
    frames = format_count(sum(len(scores.times) for scores in result.scores), "frame")
    intervals = format_count(len(result.intervals), "interval")
    print(f"{intervals} above the threshold of {result.threshold:.3g}, in {frames}.")
    if result.metrics:
        print(_format_metrics(result.metrics))
    print(args.out, *get_sidecar_paths(args.out), sep="\n")
    return options.EXIT_SKIPPED_INPUT if result.skipped else 0


def _format_metrics(metrics: AnomalyMetrics) -> str:
    lines = {
        "AUC": f"{metrics.auc:.3f}",
        "Average precision": f"{metrics.average_precision:.3f}",
        "Precision": f"{metrics.precision:.3f}",
        "Recall": f"{metrics.recall:.3f}",
        "F1": f"{metrics.f1:.3f}",
        "False-alarm rate": f"{metrics.false_alarm_rate:.4f}",
        "Detected events": f"{metrics.detected_event_count} of {metrics.event_count}",
        "Median delay (s)": f"{metrics.median_delay:g}",
    }
    return "\n".join(
        f"{name:<18} {text.replace('nan', 'undefined')}" for name, text in lines.items()
    )
