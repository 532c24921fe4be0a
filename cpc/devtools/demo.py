"""The demo: the complete workflow on a modality's synthetic corpus."""

from pathlib import Path

from cpc.config.presets import build_config
from cpc.features.extraction import extract
from cpc.tasks.evaluation.folds import NO_FOLDS
from cpc.tasks.evaluation.probe import probe
from cpc.tasks.evaluation.probe_result import ProbeResult
from cpc.tasks.report.page import report
from cpc.training.train import train
from cpc.utils.files import lock_directory, validate_output_directory, write_json
from cpc.utils.logging import logger

_MARKER_FILE = "demo.json"
_FORMAT = "cpc-demo"


def run_demo(modality_name: str, out: Path, minutes: float) -> tuple[ProbeResult, Path]:
    """Train for `minutes`, extract, probe and report. Return the result and the report's path."""
    modality = build_config(modality_name).input
    validate_output_directory(out, _MARKER_FILE, _FORMAT)
    with lock_directory(out):
        write_json(out / _MARKER_FILE, {"format": _FORMAT})
        corpus = modality.demo(out / "synthetic")
        logger.info("The demo's corpus is %s.", corpus.description)
        model = train(modality_name, corpus.data, out / "run", minutes=minutes)
        extract(model, corpus.data, out / "features", overwrite=True)
        result = probe(model, corpus.data, corpus.labels, folds=NO_FOLDS)
        return result, report(model, out=out / "report.html")
