"""The plugin API: every class and function that a plugin builds on.

Importing this module imports torch, so a plugin's entry point imports only `cpc.plugin`. The names
for evaluations and checkpoint converters are imported on first use.
"""

from cpc.data.corpus.discovery import iter_data_files
from cpc.data.corpus.splits import SPLIT_COLUMNS, parse_split_cell, parse_split_name
from cpc.distributed.sharding import all_gather_with_grad, normal, uniform
from cpc.errors import CPCError, ReadError, make_no_usable_input_error
from cpc.modality.base import Demo, Modality, SampleBlock, read_first_samples, to_float32
from cpc.modality.defaults import (
    Shape,
    build_filter_bank_defaults,
    build_sequence_defaults,
    build_two_view_defaults,
)
from cpc.modality.grid import Grid
from cpc.modality.items import InMemory, Item, SkippedItem, Text, skip_item
from cpc.modality.loading import resolve_statistic, subsample_evenly
from cpc.modality.pretrained import (
    PretrainedNetwork,
    PretrainedSettings,
    PretrainedSource,
    build_transformers_model,
    translate_loading_errors,
)
from cpc.modality.readers import CorpusReader, LabelReader, LabelSet, PauseFinder
from cpc.modality.recording import Intervals, Recording
from cpc.modality.signal import Channels, Signal, slice_blocks
from cpc.modality.tokens import Tokens
from cpc.nn.base import (
    Augmentation,
    Batch,
    Context,
    ContextSettings,
    EncoderSettings,
    FrameGeometry,
    FrontendSettings,
    InputSpec,
    LayerShape,
    Local,
    PatchEncoder,
    PatchEncoderSettings,
    PredictorSettings,
    Span,
    State,
)
from cpc.nn.contexts.pixelcnn import GridContextSettings
from cpc.nn.kernels.linear import Linear, disable_autocast, linear
from cpc.nn.tower import Tower
from cpc.nn.transforms import crop_grids
from cpc.objectives.base import Objective, ObjectiveSettings
from cpc.objectives.losses import info_nce
from cpc.plugin import hookimpl
from cpc.utils.data_options import DataOptions, use_data_options, with_data_options
from cpc.utils.files import atomic_directory, atomic_write, lock_directory, read_json, write_json
from cpc.utils.logging import logger, show_progress, suppress_info_logs
from cpc.utils.settings import ONE_OR_MORE, Names, Settings, make_optional_field
from cpc.utils.strings import format_count
from cpc.utils.tables import (
    Table,
    detect_delimiter,
    get_modal_column_count,
    has_column,
    parse_first_rows,
)
from cpc.utils.text_files import (
    get_format_suffix,
    make_encoding_error,
    open_utf8,
    read_head,
    read_key_value_file,
    read_text,
    read_workbook,
)
lazy from cpc.config.presets import build_config
lazy from cpc.config.schema import Config, flatten_settings
lazy from cpc.data.corpus.labels import is_relative_to_segment, label_items
lazy from cpc.device import open_worker_pool, set_thread_count
lazy from cpc.distributed.context import get_distributed_context, rank_zero_only
lazy from cpc.exporting.export import PRODUCER
lazy from cpc.inference.engine import InferenceEngine
lazy from cpc.inference.pooling import Frames, iter_feature_chunks
lazy from cpc.model.backbone import BackboneSettings
lazy from cpc.model.checkpoint import save_model
lazy from cpc.model.network import PretrainingModule
lazy from cpc.nn.external import ExternalEncoder
lazy from cpc.nn.kernels.jit import jit_compile
lazy from cpc.objectives.clip import CLIPObjective, CLIPSettings
lazy from cpc.tasks.evaluation.examples import check_frame_rate
lazy from cpc.tasks.evaluation.results import EvaluationResult, format_skipped_note
lazy from cpc.tasks.evaluation.scores import save_scores
lazy from cpc.tasks.evaluation.source import FeatureSource, RunOrFeatures
lazy from cpc.tasks.evaluation.stored_features import ItemLookup

__all__ = [
    "ONE_OR_MORE", "PRODUCER", "SPLIT_COLUMNS", "Augmentation", "BackboneSettings", "Batch",
    "CLIPObjective", "CLIPSettings", "CPCError", "Channels", "Config", "Context", "ContextSettings",
    "CorpusReader", "DataOptions", "Demo", "EncoderSettings", "EvaluationResult", "ExternalEncoder",
    "FeatureSource", "FrameGeometry", "Frames", "FrontendSettings", "Grid", "GridContextSettings",
    "InMemory", "InferenceEngine", "InputSpec", "Intervals", "Item", "ItemLookup", "LabelReader",
    "LabelSet", "LayerShape", "Linear", "Local", "Modality", "Names", "Objective",
    "ObjectiveSettings", "PatchEncoder", "PatchEncoderSettings", "PauseFinder", "PredictorSettings",
    "PretrainedNetwork", "PretrainedSettings", "PretrainedSource", "PretrainingModule", "ReadError",
    "Recording", "RunOrFeatures", "SampleBlock", "Settings", "Shape", "Signal", "SkippedItem",
    "Span", "State", "Table", "Text", "Tokens", "Tower", "all_gather_with_grad", "atomic_directory",
    "atomic_write", "build_config", "build_filter_bank_defaults", "build_sequence_defaults",
    "build_transformers_model", "build_two_view_defaults", "check_frame_rate", "crop_grids",
    "detect_delimiter", "disable_autocast", "flatten_settings", "format_count",
    "format_skipped_note", "get_distributed_context", "get_format_suffix", "get_modal_column_count",
    "has_column", "hookimpl", "info_nce", "is_relative_to_segment", "iter_data_files",
    "iter_feature_chunks", "jit_compile", "label_items", "linear", "lock_directory", "logger",
    "make_encoding_error", "make_no_usable_input_error", "make_optional_field", "normal",
    "open_utf8", "open_worker_pool", "parse_first_rows", "parse_split_cell", "parse_split_name",
    "rank_zero_only", "read_first_samples", "read_head", "read_json", "read_key_value_file",
    "read_text", "read_workbook", "resolve_statistic", "save_model", "save_scores",
    "set_thread_count", "show_progress", "skip_item", "slice_blocks", "subsample_evenly",
    "suppress_info_logs", "to_float32", "translate_loading_errors", "uniform", "use_data_options",
    "with_data_options", "write_json",
]  # fmt: skip
