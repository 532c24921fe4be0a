"""The core plugin: the engine's own components and commands, registered through the hooks."""

from collections.abc import Callable

from cpc.plugin import TWO_VIEWS, hookimpl

_COMMANDS = (
    *("demo", "inspect", "train", "extract", "probe", "units", "finetune", "classify", "search"),
    *("anomalies", "calibrate", "report", "compare", "recipe", "export", "cache", "plugins"),
)
"""The modules of `cpc.cli` that are commands, in the order of `cpc --help`."""


@hookimpl
def register_components(register: Callable[[str, str, str], None]) -> None:
    register("frontend", "none", "cpc.nn.frontends:IdentityFrontendSettings")
    register("frontend", "changes", "cpc.nn.frontends:DeltaFrontendSettings")
    register("encoder", "conv", "cpc.nn.encoders.conv:ConvEncoderSettings")
    register("encoder", "linear", "cpc.nn.encoders.conv:LinearEncoderSettings")
    register("context", "gru", "cpc.nn.contexts.rnn:GRUSettings")
    register("context", "lstm", "cpc.nn.contexts.rnn:LSTMSettings")
    register("context", "transformer", "cpc.nn.contexts.transformer:TransformerSettings")
    register("context", "dilated", "cpc.nn.contexts.dilated:DilatedSettings")
    register("predictor", "linear", "cpc.nn.heads:LinearPredictorSettings")
    register("predictor", "transformer", "cpc.nn.heads:TransformerPredictorSettings")
    register("objective", "cpc", "cpc.objectives.cpc:CPCSettings")
    register("objective", "clustered-cpc", "cpc.objectives.clustered_cpc:ClusteredCPCSettings")
    register("objective", "distill", "cpc.objectives.distillation:DistillationSettings")
    register("augmentation", "time_warp", "cpc.nn.transforms:TimeWarp")
    register("frontend", "embedding", "cpc.nn.embedding:EmbeddingSettings")
    register("augmentation", "token_mask", "cpc.nn.embedding:TokenMask")
    register("frontend", "scaled", "cpc.nn.frontends:NormalizeFrontendSettings")
    register("encoder", "resnet", "cpc.nn.encoders.resnet:ResNetSettings")
    register("context", "pixelcnn", "cpc.nn.contexts.pixelcnn:PixelCNNSettings")
    register("context", "gated", "cpc.nn.contexts.pixelcnn:GatedPixelCNNSettings")
    register("context", "rows", "cpc.nn.contexts.pixelcnn:RowPixelCNNSettings")
    register("objective", "grid-cpc", "cpc.objectives.grid_cpc:GridCPCSettings")
    register("context", "none", "cpc.nn.contexts.identity:IdentityContextSettings")
    register("objective", "simclr", "cpc.objectives.two_view:SimCLRSettings")
    register("objective", "moco", "cpc.objectives.two_view:MoCoSettings")
    register("objective", "byol", "cpc.objectives.two_view:BYOLSettings")
    register("objective", "clip", "cpc.objectives.clip:CLIPSettings")
    register("label reader", "table", "cpc.data.corpus.labels:LabelTable")
    register("exporter", "onnx", "cpc.exporting.onnx_export:export_onnx")
    calibration = "cpc.tasks.anomaly.calibration:calibrate_anomaly_scores"
    register("training callback", "anomaly calibration", calibration)
    for name in _COMMANDS:
        register("command", name, f"cpc.cli.{name}")


@hookimpl
def register_presets(register: Callable[[str, str, object], None]) -> None:
    for name in ("simclr", "moco", "byol"):
        register(TWO_VIEWS, name, {"objective": {"name": name}})
