"""Contrastive Predictive Coding with modality plugins.

Names are imported on first use, so that `import cpc` does not import torch. Plugins add further
names through the registry kind `api`.
"""

lazy from importlib.util import find_spec
lazy from typing import Any

from cpc.errors import CPCError, ReadError, TrainingError
lazy from cpc.cli.recipe_parser import Recipe
lazy from cpc.devtools.conformance.runner import check_plugin
lazy from cpc.exporting.export import export
lazy from cpc.features.extraction import extract
lazy from cpc.inference.engine import Features
lazy from cpc.modality.items import Text
lazy from cpc.modality.recording import Recording
lazy from cpc.model.model import Model, load
lazy from cpc.objectives.cpc import CPCLoss
lazy from cpc.objectives.two_view import ViewLoss
lazy from cpc.registry import add_plugin, get_registry, register
lazy from cpc.scripts import run_recipe
lazy from cpc.tasks.anomaly.calibration import calibrate_detector
lazy from cpc.tasks.anomaly.detection import anomalies
lazy from cpc.tasks.anomaly.streaming import AnomalyStream
lazy from cpc.tasks.comparison.runs import compare
lazy from cpc.tasks.evaluation.probe import probe
lazy from cpc.tasks.evaluation.recall import recall
lazy from cpc.tasks.evaluation.units import units
lazy from cpc.tasks.evaluation.verification import verify
lazy from cpc.tasks.finetuning.classifier import Classifier, ClassifierOutput
lazy from cpc.tasks.finetuning.classify import classify
lazy from cpc.tasks.finetuning.finetune import finetune
lazy from cpc.tasks.finetuning.recognizer import Recognizer, Transcript
lazy from cpc.tasks.report.page import report
lazy from cpc.tasks.retrieval.search import SearchIndex, search
lazy from cpc.training.train import train
lazy from cpc.utils.data_options import DataOptions, use_data_options

__all__ = [
    "AnomalyStream", "CPCError", "CPCLoss", "CPCTransformer", "Classifier", "ClassifierOutput",
    "DataOptions", "Features", "Model", "ReadError", "Recipe", "Recognizer", "Recording",
    "SearchIndex", "Text", "TrainingError", "Transcript", "ViewLoss", "abx", "add_plugin",
    "anomalies", "calibrate_detector", "check_plugin", "classify", "compare",
    "download_librispeech", "export", "extract", "finetune", "import_checkpoint", "load", "probe",
    "recall", "register", "report", "run_recipe", "search", "train", "units", "use_data_options",
    "verify",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Resolve a name that a plugin registers as `api`."""
    # `from cpc import SUBMODULE` looks the name up here first, and must not load the plugins.
    is_candidate = name.isidentifier() and name[0] != "_" and not find_spec(f"cpc.{name}")
    if is_candidate and name in get_registry().list_names("api"):
        return get_registry().load_target("api", name)
    raise AttributeError(f"module 'cpc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *get_registry().list_names("api")})
