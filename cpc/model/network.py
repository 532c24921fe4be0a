"""Construction of the `nn.Module` that a `Config` describes: towers and objective."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from cpc.config.schema import Config, TowerConfig
from cpc.data.loaders import GridLoader, WindowLoader
from cpc.device import fork_seeded_rng
from cpc.inference.engine import InferenceEngine
from cpc.inference.grid import GridInferenceEngine
from cpc.model.calibration import AnomalyCalibration
from cpc.nn.base import Augmentations, Batch, Local
from cpc.nn.filter_bank import FilterBank
from cpc.nn.heads import ProjectedContext
from cpc.nn.tower import GridTower, Tower
from cpc.objectives.cpc import CPCObjective


class InputClasses(NamedTuple):
    """The classes that differ between sequences and grids."""

    tower: type[Tower]
    loader: type[WindowLoader]
    engine: type[InferenceEngine]


CLASSES_BY_AXES = {
    1: InputClasses(Tower, WindowLoader, InferenceEngine),
    2: InputClasses(GridTower, GridLoader, GridInferenceEngine),
}
"""Keyed by `Modality.axes`: 1 for sequences and 2 for grids."""


class PretrainingModule(nn.Module):
    """The towers with their objective's heads. Its state dict is `model.safetensors`.

    The constructor skips `Local.init_weights`, so either load a state dict afterwards or use
    `create_initialized`. If `tower` is given, it is shared instead of building a new one.

    Attributes:
        towers: One tower for each element of `Config.towers`. The first is the submodule `tower`,
            and any other is a submodule of `objective`.
    """

    def __init__(self, config: Config, tower: Tower | None = None) -> None:
        super().__init__()
        with fork_seeded_rng(config.training.seed, torch.device("cpu")):
            self.tower = tower or build_tower(config)
            self.towers = [self.tower]
            for partner in config.towers[1:]:
                is_shared = config.objective.shares_tower
                self.towers.append(self.tower if is_shared else build_tower(partner))
            self.objective = config.objective.build(self.tower)
        self.objective.bind_towers(self.towers, [[*c.augment.values()] for c in config.towers])
        self._channel_count = config.input.width
        is_cpc = isinstance(self.objective, CPCObjective)
        self.normal = AnomalyCalibration(self.tower, config.input.width) if is_cpc else None

    @classmethod
    def create_initialized(cls, config: Config) -> Self:
        """Return the network with the parameters that training starts from."""
        network = cls(config)
        for module in network.modules():
            if isinstance(module, Local):
                module.init_weights()
        return network

    def forward(self, batch: Batch, augmentations: Augmentations) -> tuple[Tensor, Tensor]:
        """Return the loss of `batch` as a sum and a count of terms."""
        return self.objective.terms(self.tower, batch, augmentations)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # With another objective than CPC, only a calibrated network has `normal`.
        if not isinstance(getattr(self, "objective", None), CPCObjective):
            self.normal = None
            if f"{prefix}normal.calibrated" in state_dict:
                device = next(self.parameters()).device
                self.normal = AnomalyCalibration(self.tower, self._channel_count).to(device)
        super()._load_from_state_dict(state_dict, prefix, *args)


def build_tower(config: TowerConfig) -> Tower:
    """Build the front end, the encoder and the context network, in that order."""
    frontend = config.frontend.build(config.input)
    encoder = config.encoder.build(frontend.width)
    context = config.context.build(encoder.width)
    if config.joint and config.joint.frozen:
        nn.ModuleList([frontend, encoder, context]).requires_grad_(False)
    if config.joint and config.joint.width:
        context = ProjectedContext(context, config.joint.width)
    seconds = config.frames.look_ahead
    look_ahead = None if seconds is None else round(seconds * config.input.rate)
    tower = CLASSES_BY_AXES[config.input.axes].tower(frontend, encoder, context, look_ahead)
    if config.filter_bank.filters:
        tower.filter_bank = FilterBank(config.filter_bank, config.input.width, frontend.width)
    return tower
