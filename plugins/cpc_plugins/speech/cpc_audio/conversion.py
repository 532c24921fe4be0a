"""`cpc.import_checkpoint` and the `cpc-audio` exporter, with the parameter mapping they share."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from cpc import Model, kit
from cpc.kit import PRODUCER, CPCError, PretrainingModule, Tower, format_count, logger

from .arguments import CPCAudioArguments
from .checkpoint import read_checkpoint

type _ParameterMap = Iterator[tuple[str, Tensor, float]]
"""Per parameter: CPC_audio's name, a view of ours in their shape, and the ratio ours / theirs."""
_PREDICTORS = "wPrediction.predictors"
_TRANSFORMER_MODULES = {
    "ln_multihead": "norm",
    "ffnetwork.lin1": "feed_forward.1",
    "ffnetwork.lin2": "feed_forward.3",
    "ln_ffnetwork": "feed_forward.0",
}
"""CPC_audio's name of each module that has a weight and a bias, and ours."""


def import_checkpoint(checkpoint: str | os.PathLike[str], out: str | os.PathLike[str]) -> Model:
    """Convert a CPC_audio checkpoint to a run.

    Args:
        checkpoint: A torch.hub file, a `checkpoint_N.pt`, or a training directory, whose last
            epoch is read.
        out: The run directory, which must be new or empty.

    Returns:
        The imported model.

    Raises:
        CPCError: If the checkpoint is corrupt, contains code, or has an unsupported architecture.
    """
    directory = Path(out)
    saved = read_checkpoint(Path(checkpoint))
    try:
        arguments = CPCAudioArguments.from_dict(saved.arguments)
        config = arguments.to_config()
        network = PretrainingModule.create_initialized(config)
        _copy_parameters(_map_tower(network.tower), saved.weights)
        if not _copy_predictors(network, arguments, saved.criterion):
            logger.info("The predictors are newly initialized. Only further training uses them.")
    except CPCError as error:
        raise CPCError(f"cannot import {saved.path}: {error}") from error
    with kit.atomic_directory(directory, "config.json") as staging:
        kit.save_model(staging, config, network)
    return Model(config, network, directory)


def export_checkpoint(model: Model, path: Path) -> None:
    """Write the encoder and the context network in CPC_audio's torch.hub format."""
    tower = model.network.tower
    arguments = CPCAudioArguments.from_config(model.config, tower.geometry)
    state = {name: (view.cpu() / ratio).contiguous() for name, view, ratio in _map_tower(tower)}
    # CPC_audio's `loadModel` reads `load` and `gEncoder`. The tensors are stored only once.
    config = arguments.model_dump() | {"load": None}
    saved = {"producer": PRODUCER, "config": config, "weights": state, "gEncoder": state}
    with kit.atomic_write(path) as file:
        torch.save(saved, file)


def _map_tower(tower: Tower) -> _ParameterMap:
    """Map the parameters of the encoder and the context network.

    CPC_audio's norm divides the variance by `width - 1`, and LayerNorm by `width`. Scaling
    LayerNorm's input up by the square root of that ratio, and its output down, makes them the same
    function with the same epsilon.
    """
    state = tower.state_dict()
    width = tower.encoder.width
    ratio = (width / (width - 1)) ** 0.5
    for index in range(len(CPCAudioArguments.KERNELS)):
        layer = f"encoder.layers.{index}"
        conv, norm = f"gEncoder.conv{index}", f"gEncoder.batchNorm{index}"
        yield f"{conv}.weight", state[f"{layer}.weight"].mT, ratio
        yield f"{conv}.bias", state[f"{layer}.bias"], ratio
        yield f"{norm}.weight", state[f"{layer}.norm.weight"].view(1, width, 1), 1 / ratio
        yield f"{norm}.bias", state[f"{layer}.norm.bias"].view(1, width, 1), 1
    for name, parameter in tower.context.get_submodule("rnn").state_dict().items():
        yield f"gAR.baseNet.{name}", parameter, 1


def _copy_predictors(
    network: PretrainingModule, arguments: CPCAudioArguments, criterion: Mapping[str, Tensor]
) -> bool:
    """Copy the predictors from `criterion` if they are supported, and return whether they were."""
    if not (criterion and arguments.has_supported_predictors):
        return False
    predictor = network.objective.get_submodule("heads.predictor")
    if arguments.rnnMode != "transformer":
        (weight,) = predictor.state_dict().values()
        matrices = enumerate(weight.chunk(arguments.nPredicts))
        _copy_parameters(((f"{_PREDICTORS}.{k}.weight", w, 1) for k, w in matrices), criterion)
        return True
    parameters = {k: v for k, v in criterion.items() if not k.endswith((".Att.z", ".Att.mask"))}
    try:
        _copy_parameters(_map_transformers(predictor, arguments.nPredicts), parameters)
    except CPCError as error:  # Forks of CPC_audio have other transformers under the same name.
        logger.warning("The checkpoint's predictors are not imported: %s.", error)
        return False
    return True


def _map_transformers(predictor: nn.Module, step_count: int) -> _ParameterMap:
    """Map the transformer layer of each prediction step."""
    for step in range(step_count):
        state = predictor.get_submodule(f"steps.{step}.layers.0").state_dict()
        key, value = state["key_value.weight"].chunk(2)
        views = {
            "multihead.Wq.weight": state["query.weight"],
            "multihead.Wk.weight": key,
            "multihead.Wv.weight": value,
            "multihead.Wo.weight": state["mix.weight"],
            "multihead.Att.Krelpos": state["position_keys"],
        }
        for name, module in _TRANSFORMER_MODULES.items():
            views |= {f"{name}.{kind}": state[f"{module}.{kind}"] for kind in ("weight", "bias")}
        yield from ((f"{_PREDICTORS}.{step}.0.{name}", view, 1) for name, view in views.items())


def _copy_parameters(parameter_map: _ParameterMap, state: Mapping[str, Tensor]) -> None:
    """Copy CPC_audio's `state` into the mapped views. Names and shapes must match exactly."""
    targets = {name: (view, ratio) for name, view, ratio in parameter_map}
    mismatches = {"missing": targets.keys() - state, "unexpected": state - targets.keys()}
    for kind, keys in mismatches.items():
        if keys:
            raise CPCError(f"it has {format_count(len(keys), kind + ' key')}, such as {min(keys)}")
    for name, (view, _) in targets.items():
        if (shape := state[name].shape) != view.shape:
            raise CPCError(f"{name} has shape {[*shape]}, but its arguments imply {[*view.shape]}")
        if not state[name].isfinite().all():
            raise CPCError(f"{name} contains NaN or infinity")
    for name, (view, ratio) in targets.items():
        view.copy_(state[name].double() * ratio)
