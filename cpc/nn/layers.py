"""Modules that output the inner layers of a tower's encoder and context network.

Every layer is given at the tower's frame rate, so that layers can be joined on the last axis.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from itertools import islice, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from cpc.nn.base import Context, Local, Span, State
from cpc.nn.contexts.dilated import DilatedContext
from cpc.nn.contexts.identity import IdentityContext
from cpc.nn.contexts.rnn import GRU, LSTM, LatentConcatContext, MLPContext
from cpc.nn.contexts.transformer import Transformer
from cpc.nn.heads import ProjectedContext


class EncoderLayers(Local):
    """Joins the outputs of the layers `indices` of `encoder`, where the last layer is the latents.

    A layer with a higher frame rate is averaged over the hop that is nearest to each frame's time.

    Args:
        encoder: The encoder.
        indices: Ascending indices into `encoder.list_layers()`.
        center: The time of a frame, as an index into the `encoder.span.size` inputs that it reads.
    """

    def __init__(self, encoder: Local, indices: Sequence[int], center: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.indices = indices
        self.center = center
        self.shapes = encoder.list_layers()
        self.span = encoder.span
        self.width = sum(self.shapes[index].width for index in indices)
        self.reads_valid_mask = encoder.reads_valid_mask

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs = self.encoder.forward_layers(self.indices[-1] + 1, *inputs)
        frames = [self._average_hops(outputs[i], self.shapes[i].span) for i in self.indices]
        return torch.cat(frames, dim=-1)

    def _average_hops(self, x: Tensor, span: Span) -> Tensor:
        if span == self.span:
            return x
        count = self.span.hop // span.hop
        max_start = span.count_outputs(self.span.size) - count
        start = round((self.center - (span.size - 1) / 2) / span.hop - (count - 1) / 2)
        start = min(max(start, 0), max_start)
        return x[:, start : (start - max_start) or None].unfold(1, count, count).mean(-1)


@dataclass(frozen=True)
class ContextStage:
    """One step of a context network, which reads the output of the previous step."""

    network: Context
    layer_columns: Sequence[slice] = (slice(None),)
    """The columns of the output that each of its named layers consists of."""
    reads_latents: bool = False
    """Whether the latents are appended to its input."""

    def list_layer_widths(self) -> list[int]:
        """Return the width of each of `layer_columns`."""
        return [len(range(self.network.width)[columns]) for columns in self.layer_columns]


class LayerStack(Context):
    """Runs `stages` in order, and joins their layers.

    Args:
        stages: The stages.
        latent_width: The number of trailing input columns that are the latents.
        retained_width: The number of leading input columns that precede the layers in the output.
    """

    def __init__(
        self, stages: Sequence[ContextStage], latent_width: int, retained_width: int = 0
    ) -> None:
        super().__init__()
        self.stages = stages
        for index, stage in enumerate(stages):
            self.add_module(str(index), stage.network)
        self.latent_width = latent_width
        self.retained_width = retained_width
        self.width = retained_width + sum(sum(stage.list_layer_widths()) for stage in stages)
        self.state_sizes = [len(stage.network.initial_state(1)) for stage in stages]

    @property
    def networks(self) -> list[Context]:
        """The network of each stage. They are direct submodules, which export may replace."""
        return cast(list[Context], list(self.children()))

    def initial_state(self, batch: int) -> State:
        return tuple(x for network in self.networks for x in network.initial_state(batch))

    def forward(self, latents: Tensor, state: State) -> tuple[Tensor, State]:
        outputs = [latents[..., : self.retained_width]] if self.retained_width else []
        x = latents = latents[..., -self.latent_width :]
        next_state: State = ()
        for stage, network, size in zip(self.stages, self.networks, self.state_sizes, strict=True):
            x = torch.cat([x, latents.to(x.dtype)], dim=-1) if stage.reads_latents else x
            x, stage_state = network(x, state[len(next_state) :][:size])
            next_state += stage_state
            outputs += [x[..., columns] for columns in stage.layer_columns]
        return torch.cat(outputs, dim=-1), next_state

    def for_few(self) -> Context:
        stages = [replace(stage, network=stage.network.for_few()) for stage in self.stages]
        return LayerStack(stages, self.latent_width, self.retained_width)


def split_context(context: Context) -> list[ContextStage]:
    """Return stages that together compute `context`. Their last layer is its output."""
    *stages, last = _split_network(context) or [ContextStage(context)]
    return [*stages, replace(last, layer_columns=last.layer_columns or (slice(None),))]


def select_stage_layer(stages: Sequence[ContextStage], index: int) -> list[ContextStage]:
    """Return the stages up to the layer `index`, with that as their only layer."""
    layers = ((i, columns) for i, stage in enumerate(stages) for columns in stage.layer_columns)
    last_index, columns = next(islice(layers, index, None))
    earlier = [replace(stage, layer_columns=()) for stage in stages[:last_index]]
    return [*earlier, replace(stages[last_index], layer_columns=(columns,))]


def replace_submodules[M: nn.Module](module: M, **submodules: nn.Module) -> M:
    """Return a shallow copy of `module` with other `submodules`. It shares the remaining ones."""
    result = copy.copy(module)
    result._modules = {**module._modules, **submodules}
    return result


@singledispatch
def _split_network(context: Context) -> list[ContextStage]:
    return [ContextStage(context)]


@_split_network.register
def _split_identity(context: IdentityContext) -> list[ContextStage]:
    return []


@_split_network.register
def _split_recurrent(context: GRU | LSTM) -> list[ContextStage]:
    """Copy the parameters, because cuDNN moves those of each module into one buffer."""
    if context.rnn.num_layers == 1:
        return [ContextStage(context)]
    stages = []
    rnn_class: Any = type(context.rnn)
    for parameters in context.rnn.all_weights:
        rnn = rnn_class(parameters[0].shape[1], context.width, batch_first=True, device="meta")
        copies = (parameter.detach().clone() for parameter in parameters)
        rnn.load_state_dict(dict(zip(rnn.state_dict(), copies, strict=True)), assign=True)
        stages.append(ContextStage(replace_submodules(context, rnn=rnn.to(parameters[0].device))))
    return stages


@_split_network.register
def _split_transformer(context: Transformer) -> list[ContextStage]:
    stages = []
    for index in range(len(context.layers)):
        embed = nn.Identity() if index else context.embed
        norm = context.norm if index == len(context.layers) - 1 else nn.Identity()
        layers = context.layers[index : index + 1]
        network = replace_submodules(context, embed=embed, layers=layers, norm=norm)
        stages.append(ContextStage(network))
    return stages


@_split_network.register
def _split_dilated(context: DilatedContext) -> list[ContextStage]:
    """Its output already holds every layer, after the latents."""
    width = (context.width - context.channels) // len(context.dilations)
    bounds = pairwise(range(context.channels, context.width + 1, width))
    return [ContextStage(context, [*(slice(start, end) for start, end in bounds), slice(None)])]


@_split_network.register
def _split_latent_concat(context: LatentConcatContext) -> list[ContextStage]:
    concatenation = ContextStage(IdentityContext(context.width), (), reads_latents=True)
    return [*_split_network(context.inner), concatenation]


@_split_network.register
def _split_mlp(context: MLPContext) -> list[ContextStage]:
    stages = _split_network(context.inner)
    input_width = context.inner.width
    block = nn.Sequential()
    for module in context.mlp.children():
        block.append(module)
        if isinstance(module, nn.Linear):
            network = MLPContext(IdentityContext(input_width), block, module.out_features)
            stages.append(ContextStage(network))
            input_width = module.out_features
            block = nn.Sequential()
    return stages


@_split_network.register
def _split_projected(context: ProjectedContext) -> list[ContextStage]:
    projection = replace_submodules(context, inner=IdentityContext(context.inner.width))
    return [*_split_network(context.inner), ContextStage(projection)]
