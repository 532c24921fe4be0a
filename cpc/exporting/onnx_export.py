"""The ONNX exporter: a model and any head, as a graph for clips, for streaming or for grids."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim
lazy import onnx
lazy from onnx import helper

from cpc.errors import CPCError
from cpc.exporting.export import PRODUCER
from cpc.exporting.grid import GridExportModule
from cpc.exporting.heads import ExportHead, build_export_head
from cpc.model.feature_module import FeatureModule
from cpc.model.model import Model
from cpc.nn.base import Context, State
from cpc.nn.contexts.rnn import GRU, LSTM
from cpc.registry import format_exception
from cpc.tasks.finetuning.classifier import Classifier
from cpc.tasks.finetuning.recognizer import Recognizer
from cpc.utils.files import atomic_write

OPSET = 18
_TRACE_BATCH_SIZE, _TRACE_FRAMES = 3, 5003
"""The example input. Both axes stay dynamic, but a derived size of 1 would become a constant."""
_GATE_ORDER = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}
"""The torch index of each ONNX gate."""


def export_onnx(
    model: Model,
    path: Path,
    stream: bool = False,
    layer: str | None = None,
    classifier: Classifier | Recognizer | None = None,
) -> None:
    """Write the graph of `model`, for whole clips or, with `stream`, for chunks.

    Its output is that of `classifier` if there is one, and otherwise the features of `layer`.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise CPCError('ONNX export needs onnx and onnxscript: pip install "cpc-engine[onnx]"')
    layer = classifier.layer if classifier else layer
    if model.tower(None).network.tower.supports_streaming:
        proto, metadata = _build_sequence_model(model, layer, classifier, stream)
    elif stream:
        raise CPCError("`stream=True` needs a time axis, but the model reads grids")
    else:
        proto, metadata = _build_grid_model(model, layer, classifier)
    helper.set_model_props(proto, {name: str(value) for name, value in metadata.items()})
    proto.producer_name, proto.producer_version = PRODUCER, ""
    onnx.checker.check_model(proto)
    with atomic_write(path) as file:
        file.write(proto.SerializeToString())


def _build_sequence_model(
    model: Model, layer: str | None, classifier: Classifier | Recognizer | None, stream: bool
) -> tuple[onnx.ModelProto, dict[str, object]]:
    module = model.module(layer).cpu().eval()
    if module.has_context:
        module.tower.context = make_exportable(module.tower.context)
    head = build_export_head(classifier) if classifier else ExportHead(module.width)
    proto = _build_stream_model(module, head) if stream else _build_clip_model(module, head)
    return proto, {
        "sample_rate": module.sample_rate,
        "hop": module.tower.geometry.hop,
        "look_ahead": module.tower.geometry.look_ahead,
        "first_time": module.times(1).item(),
        "channels": ",".join(module.modality.input_names()),
        **head.metadata,
    }


def _build_grid_model(
    model: Model, layer: str | None, classifier: Classifier | Recognizer | None
) -> tuple[onnx.ModelProto, dict[str, object]]:
    assert not isinstance(classifier, Recognizer)
    module = GridExportModule(model, layer, classifier)
    size, channels = model.config.input.sample_shape
    example = torch.zeros(_TRACE_BATCH_SIZE, channels, size, size)
    with torch.no_grad():
        proto = _convert_module(module, [example], 1, ["input"], [module.head.output_name])
    _name_axes(proto.graph.input[0], "batch")
    _name_axes(proto.graph.output[0], "batch")
    return proto, {"size": size, "pool": module.pool, **module.head.metadata}


class _ExportWrapper(nn.Module):
    """The base of the traced modules. Single-channel input has no channel axis."""

    def __init__(self, module: FeatureModule, head: ExportHead) -> None:
        super().__init__()
        self.module = module
        self.head = head
        self.context_state_count = len(module.initial_state(1))
        self.channel_shape = [module.modality.width] if module.modality.width > 1 else []

    def scale_samples(self, samples: Tensor) -> Tensor:
        return self.module.modality.scaled(samples if self.channel_shape else samples[..., None])


class _ClipWrapper(_ExportWrapper):
    def forward(self, waveform: Tensor) -> Tensor:
        x = self.module.pad_samples(self.scale_samples(waveform))
        features, _ = self.module.forward_chunk(x, self.module.initial_state(x.shape[0]))
        return self.head.forward(features, self.head.initial_state(x.shape[0]))[0]


class _StreamStepWrapper(_ExportWrapper):
    def forward(self, buffer: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        """Return the output for the complete frames, the unconsumed samples and the next state."""
        samples = self.scale_samples(buffer)
        features, context_state = self.module.forward_chunk(
            samples, state[: self.context_state_count]
        )
        output, head_state = self.head(features, state[self.context_state_count :])
        unconsumed = buffer[:, features.shape[1] * self.module.tower.geometry.hop :]
        return output, unconsumed, *context_state, *head_state


def _build_clip_model(module: FeatureModule, head: ExportHead) -> onnx.ModelProto:
    sample_count = _TRACE_FRAMES * module.tower.geometry.hop + 1
    wrapper = _ClipWrapper(module, head)
    proto = _trace_module(wrapper, sample_count, (), ["waveform"], [head.output_name])
    _name_axes(proto.graph.input[0], "batch", "samples")
    _name_axes(proto.graph.output[0], "batch", *head.row_axes)
    return proto


def _build_stream_model(module: FeatureModule, head: ExportHead) -> onnx.ModelProto:
    """Wrap the traced step, which needs a complete frame, in an `If` node that waits for one."""
    step = _StreamStepWrapper(module, head)
    state = (*module.initial_state(_TRACE_BATCH_SIZE), *head.initial_state(_TRACE_BATCH_SIZE))
    if any(tensor.any() for tensor in state):
        raise CPCError("`stream=True` needs a context network whose initial state is all zeros")
    carried = ["buffer", *(f"state_{index}" for index in range(len(state)))]
    sample_count = module.tower.geometry.span.count_inputs(_TRACE_FRAMES) + 1
    step_outputs = [f"step_{name}" for name in (head.output_name, *carried)]
    proto = _trace_module(step, sample_count, state, carried, step_outputs)

    inputs = [
        _declare_floats("waveform", "samples", *step.channel_shape),
        helper.make_tensor_value_info("last", onnx.TensorProto.BOOL, [1]),
        _declare_floats("pending", "held", *step.channel_shape),
    ]
    outputs = [
        _declare_floats(head.output_name, *head.row_axes, head.width),
        _declare_floats("next_pending", "left", *step.channel_shape),
    ]
    for value in proto.graph.input[1:]:
        _name_axes(value, "batch")
        inputs.append(helper.make_value_info(value.name, value.type))
        outputs.append(helper.make_value_info(f"next_{value.name}", value.type))
    del proto.graph.input[:]  # A branch reads its inputs from the enclosing graph.

    branches = {"then_branch": proto.graph, "else_branch": _build_wait_graph(carried, head)}
    nodes = [
        helper.make_node("Shape", ["pending"], ["pending_length"], start=1, end=2),
        # `pending` is empty only in the first call, or in a model that has no padding.
        helper.make_node("Equal", ["pending_length", "zero"], ["is_first"]),
        helper.make_node("Concat", ["is_first", "last"], ["is_padded"], axis=0),
        helper.make_node("Where", ["is_padded", "edge_padding", "zero"], ["padding"]),
        helper.make_node("Concat", ["pending", "waveform"], ["unpadded"], axis=1),
        helper.make_node("Pad", ["unpadded", "padding", "blank", "time_axis"], ["buffer"]),
        helper.make_node("Shape", ["buffer"], ["buffer_length"], start=1, end=2),
        helper.make_node("GreaterOrEqual", ["buffer_length", "frame_length"], ["is_ready"]),
        helper.make_node("If", ["is_ready"], [value.name for value in outputs], **branches),
    ]
    proto.graph.CopyFrom(
        helper.make_graph(nodes, "stream", inputs, outputs, _make_constants(module, head))
    )
    return proto


def _build_wait_graph(carried: list[str], head: ExportHead) -> onnx.GraphProto:
    """Build the branch that returns no rows, or else the last output, and the `carried` values."""
    nodes = [helper.make_node("Identity", [carried[-1]], ["wait_output"])]
    if head.row_axes:
        nodes = [
            helper.make_node("Shape", ["buffer"], ["batch_size"], start=0, end=1),
            helper.make_node("Concat", ["batch_size", "zero", "width"], ["empty_shape"], axis=0),
            helper.make_node("ConstantOfShape", ["empty_shape"], ["wait_output"]),
        ]
    nodes += [helper.make_node("Identity", [name], [f"same_{name}"]) for name in carried]
    outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes[-1 - len(carried) :]]
    return helper.make_graph(nodes, "wait", [], outputs)


def _make_constants(module: FeatureModule, head: ExportHead) -> list[onnx.TensorProto]:
    geometry = module.tower.geometry
    integers = {"zero": [0], "time_axis": [1]} | ({"width": [head.width]} if head.row_axes else {})
    integers |= {"frame_length": [geometry.span.size], "edge_padding": [*geometry.padding]}
    blank = onnx.numpy_helper.from_array(np.array(module.modality.blank, np.float32), "blank")
    return [blank, *(onnx.numpy_helper.from_array(np.array(v), k) for k, v in integers.items())]


def _declare_floats(name: str, *shape: str | int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])


def _name_axes(value: onnx.ValueInfoProto, *names: str) -> None:
    for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
        axis.dim_param = name


def _trace_module(
    module: _ExportWrapper, sample_count: int, state: State, inputs: list[str], outputs: list[str]
) -> onnx.ModelProto:
    """Export `module` with dynamic batch and time axes, and with the given value names."""
    samples = torch.zeros(_TRACE_BATCH_SIZE, sample_count, *module.channel_shape)
    state = tuple(tensor.clone() for tensor in state)  # A repeated tensor would become one input.
    return _convert_module(module, [samples, *state], 2, inputs, outputs)


def _convert_module(
    module: nn.Module, example: list[Tensor], axis_count: int, inputs: list[str], outputs: list[str]
) -> onnx.ModelProto:
    """Export `module`. The first input has `axis_count` dynamic axes, and the others have one."""
    samples, *state = example
    shapes = torch.export.ShapesCollection()
    shapes[samples] = dict.fromkeys(range(axis_count), Dim.DYNAMIC)
    for tensor in state:
        shapes[tensor] = {0: Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = torch.export.export(module.eval(), (samples, *state), dynamic_shapes=shapes)
            program = torch.onnx.export(
                traced, input_names=inputs, output_names=outputs, opset_version=OPSET, verbose=False
            )
    except Exception as error:  # A plugin's component can raise anything during tracing.
        reason = format_exception(error.__cause__ or error)
        raise CPCError(f"torch cannot export this model to ONNX: {reason}") from error
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # They contain local file paths.
    del proto.graph.metadata_props[:], proto.graph.value_info[:]
    return proto


def make_exportable(context: Context) -> Context:
    """Replace each GRU or LSTM with ONNX's operator, since tracing it would fix the frame count.

    A context network that wraps another is modified in place.
    """
    if isinstance(context, GRU | LSTM):
        return _OnnxRecurrentContext(context)
    for name, child in context.named_children():
        if isinstance(child, Context):
            setattr(context, name, make_exportable(child))
    return context


class _OnnxRecurrentContext(Context):
    """A recurrent context network that traces to one symbolic ONNX operator per layer."""

    def __init__(self, context: GRU | LSTM) -> None:
        super().__init__()
        self.width = context.width
        self.operator = context.rnn.mode
        self.layers = nn.ModuleList()
        for parameters in context.rnn.all_weights:
            weight_ih, weight_hh, *biases = map(self._reorder_gates, parameters)
            self.layers.append(nn.ParameterList([weight_ih, weight_hh, torch.cat(biases, dim=1)]))
        self.state_shapes = [tensor.shape[1:] for tensor in context.initial_state(1)]

    def initial_state(self, batch: int) -> State:
        return tuple(torch.zeros(batch, *shape) for shape in self.state_shapes)

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        x = latents.transpose(0, 1)
        steps, batch = x.shape[:2]
        options = {"linear_before_reset": 1} if self.operator == "GRU" else {}
        layer_states = []
        for index, parameters in enumerate(self.layers):
            assert isinstance(parameters, nn.ParameterList)
            outputs, *layer_state = torch.onnx.ops.symbolic_multi_out(
                self.operator,
                [x, *parameters, None, *(tensor[None, :, index] for tensor in state)],
                {"hidden_size": self.width, **options},
                dtypes=[x.dtype] * (1 + len(state)),
                shapes=[(steps, 1, batch, self.width), *[(1, batch, self.width)] * len(state)],
            )
            x = outputs[:, 0]
            layer_states.append(layer_state)
        stacked = (torch.cat(tensors) for tensors in zip(*layer_states, strict=True))
        return x.transpose(0, 1), tuple(tensor.transpose(0, 1) for tensor in stacked)

    def _reorder_gates(self, parameter: Tensor) -> Tensor:
        gates = parameter.detach().split(self.width)
        return torch.cat([gates[index] for index in _GATE_ORDER[self.operator]])[None]
