"""The conformance checks of one model configuration.

They verify that a frame depends only on its own span and its past, that training is deterministic
and finite on degenerate input, and that a saved model loads unchanged.
"""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor

from cpc.config.schema import Config
from cpc.device import DeviceConfig, fork_seeded_rng
from cpc.errors import CPCError
from cpc.model.checkpoint import iter_components, save_model
from cpc.model.model import load
from cpc.model.network import PretrainingModule
from cpc.nn.base import Batch, Span
from cpc.nn.tower import Tower
from cpc.objectives.distillation import DistillationObjective
from cpc.training.prefetch import as_single_micro_batch
from cpc.training.trainer import Trainer
from cpc.training.validation import compute_batch_metrics

_BATCH_SIZE = 3
_EXTRA_FRAMES = 24
"""The length of test inputs, beyond the minimum that the objective needs."""
_STAGE_SECTIONS = "frontend", "encoder", "context"
_SPLIT_FRAME = 8
"""The frame at which inputs are perturbed or split."""
_CPU = DeviceConfig(torch.device("cpu"))
_RNG_HINT = "Draw from torch's global generator, as torch.rand does, not from NumPy's or Python's"


class ConformanceError(CPCError):
    """A plugin violates the contract. The message includes a suggested fix."""


class Stage(NamedTuple):
    """The front end, encoder or context network, with a test input and its declared geometry."""

    name: str
    apply: Callable[[Tensor], Tensor]
    x: Tensor
    span: Span
    width: int


class ModelUnderTest:
    """A configuration with an untrained network, and random inputs for it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.is_grid = config.input.axes == 2

    @cached_property
    def network(self) -> PretrainingModule:
        return PretrainingModule.create_initialized(self.config).eval()

    @property
    def tower(self) -> Tower:
        return self.network.tower

    def generate_noise(self) -> Tensor:
        """Return random samples of shape `(batch, time, *sample_shape)`, or random token ids."""
        shape = self.config.input.sample_shape
        frame_count = _EXTRA_FRAMES + self.network.objective.min_frames
        length = shape[0] if self.is_grid else self.tower.geometry.span.count_inputs(frame_count)
        if token_count := getattr(self.config.input, "distinct_tokens", None):
            return torch.randint(token_count + 1, (_BATCH_SIZE, length, *shape)).float()
        return 0.3 * torch.randn(_BATCH_SIZE, length, *shape)

    def run_train_step(self, trainer: Trainer, samples: Tensor, step: int) -> Tensor:
        """Take one optimizer step on `samples`, and return the loss."""
        batch = make_test_batch(self.network, samples)
        return trainer.train_step(as_single_micro_batch(batch), step, 1e-4)

    def list_stages(self) -> list[Stage]:
        """Return the stages of the tower, in order."""
        tower = self.tower
        frontend, encoder = tower.frontend, tower.encoder
        x = self.generate_noise()
        latents = tower.latents(x)
        if self.is_grid:
            x = x.movedim(3, 1)
            size = tower.geometry.span.size
            hidden = torch.randn(_BATCH_SIZE, frontend.width, size, size)
        else:
            hidden = tower.apply_frontend(x)
        names = [f"the {key} {getattr(self.config, key).name}" for key in _STAGE_SECTIONS]
        return [
            Stage(names[0], tower.apply_frontend, x, frontend.span, frontend.width),
            Stage(names[1], encoder, hidden, encoder.span, encoder.width),
            Stage(names[2], tower.contexts, latents, Span(), tower.context.width),
        ]


def make_test_batch(network: PretrainingModule, samples: Tensor) -> Batch:
    """Return an unpadded batch with one group per row, and with random targets for distillation."""
    frame_count = network.tower.geometry.span.count_outputs(samples.shape[1])
    rows = torch.arange(len(samples))
    lengths = torch.full_like(rows, frame_count)
    targets = None
    if isinstance(network.objective, DistillationObjective):
        shape = len(samples), frame_count, network.objective.target_width
        targets = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return Batch(samples, lengths, rows, rows * frame_count, targets=targets)


@torch.no_grad()
def check_declared_geometry(model: ModelUnderTest) -> None:
    """Check each stage's output width and frame count against its `width` and `span`."""
    for index, (name, apply, x, span, width) in enumerate(model.list_stages()):
        actual = apply(x).shape[1 if model.is_grid and index == 0 else -1]
        if actual != width:
            raise ConformanceError(f"{name} returns {actual} features, but declares width={width}")
        for length in [] if model.is_grid else range(x.shape[1], span.size, -1)[: 2 * span.hop]:
            if (actual := apply(x[:1, :length]).shape[1]) != span.count_outputs(length):
                raise ConformanceError(
                    f"{name} returns {actual} frames for {length} inputs, but hop={span.hop} and "
                    f"size={span.size} imply {span.count_outputs(length)}. Derive the span from "
                    "the layers, as Span(kernel, stride).then(Span(kernel, stride)), and do not pad"
                )


@torch.no_grad()
def check_stage_causality(model: ModelUnderTest) -> None:
    """Check that no frame depends on later input, and run the objective's own check."""
    for name, apply, x, span, _ in [] if model.is_grid else model.list_stages():
        length = span.count_inputs(_SPLIT_FRAME)
        perturbed = torch.cat([x[:, :length], 3 * torch.randn_like(x[:, length:])], dim=1)
        if not _are_close(apply(x)[:, :_SPLIT_FRAME], apply(perturbed)[:, :_SPLIT_FRAME]):
            raise ConformanceError(
                f"{name} is not causal: a frame depends on input after its span. Use no centered "
                "padding, no bidirectional layer, and no statistic over time"
            )
    model.network.objective.verify(model.tower, model.config.input.sample_shape)


@torch.no_grad()
def check_batch_independence(model: ModelUnderTest) -> None:
    """Check that, in training mode, a row's output does not depend on the other rows."""
    model.network.train()
    for name, apply, x, _, _ in model.list_stages():
        outputs = []
        for batch in (x, torch.cat([x[:1], 1 + 3 * torch.randn_like(x[1:])])):
            with fork_seeded_rng(0, x.device):
                outputs.append(apply(batch)[0])
        if not _are_close(*outputs):
            raise ConformanceError(
                f"the output of {name} depends on the rest of the batch. Replace batch norm, and "
                "any other statistic over the batch, with LayerNorm over the channels"
            )


@torch.no_grad()
def check_padding_invariance(model: ModelUnderTest) -> None:
    """Check that chunked output equals whole output, as inference splits and pads recordings."""
    if model.is_grid:
        return
    *local_stages, (context_name, _, latents, _, _) = model.list_stages()
    for name, apply, x, span, _ in local_stages:
        head = apply(x[:, : span.count_inputs(_SPLIT_FRAME)])
        tail = apply(x[:, _SPLIT_FRAME * span.hop :])
        if not _are_close(torch.cat([head, tail], dim=1), apply(x)):
            raise ConformanceError(
                f"the output of {name} changes when its input is padded or split. It must not pad, "
                "or use the length or the position: the engine pads each recording"
            )
    context = model.tower.context
    head, state = context(latents[:, :_SPLIT_FRAME], context.initial_state(len(latents)))
    chunked = torch.cat([head, context(latents[:, _SPLIT_FRAME:], state)[0]], dim=1)
    is_batch_first = all(len(tensor) == len(latents) for tensor in state)
    if not (is_batch_first and _are_close(chunked, model.tower.contexts(latents))):
        raise ConformanceError(
            f"the output of {context_name} changes when its input is padded or split. Keep all of "
            "its history in its state, with the batch as the first axis, and do not use the length"
        )


def check_determinism(model: ModelUnderTest) -> None:
    """Check that initial weights, features and losses are a function of the seed."""
    noise = model.generate_noise()
    trainers = [Trainer(model.config, _CPU) for _ in range(2)]
    first, second = (trainer.network.state_dict().values() for trainer in trainers)
    if not all(map(torch.equal, first, second, strict=True)):
        raise ConformanceError(f"the initial weights ignore the seed. {_RNG_HINT}")
    if not _are_close(*(_compute_features(model.network, noise) for _ in range(2))):
        raise ConformanceError("features differ between calls. Be random only if self.training")
    for step in range(3):
        losses = [model.run_train_step(trainer, noise, step) for trainer in trainers]
        if not torch.allclose(losses[0], losses[1], rtol=0, atol=0, equal_nan=True):
            raise ConformanceError(f"an augmentation, layer or loss ignores the seed. {_RNG_HINT}")


@torch.no_grad()
def check_validation_metrics(model: ModelUnderTest) -> None:
    """Check that the objective provides the metrics and features that validation needs."""
    batch = make_test_batch(model.network, model.generate_noise())
    compute_batch_metrics(model.network, batch)
    model.network.objective.compute_features(model.tower, batch)


def check_finite_outputs(model: ModelUnderTest) -> None:
    """Check that features, loss and updated parameters are finite on degenerate input."""
    noise = model.generate_noise()
    inputs = {"noise": noise, "zeros": 0 * noise, "constant input": 0 * noise + 0.5}
    if math.isnan(model.config.input.blank):
        inputs["missing samples"] = noise.masked_fill(torch.rand_like(noise) < 0.16, math.nan)
    for name, samples in inputs.items():
        trainer = Trainer(model.config, _CPU)
        features = _compute_features(trainer.network, samples)
        trainer.network.train()
        loss = model.run_train_step(trainer, samples, 0)
        if not all(tensor.isfinite().all() for tensor in (features, loss, *trainer.parameters)):
            raise ConformanceError(
                f"the features, the loss or its gradient are NaN on {name}. Add an epsilon inside "
                "each division, root and logarithm, and have the front end replace missing samples"
            )


def check_save_load_roundtrip(model: ModelUnderTest) -> None:
    """Check that a saved model loads with the same settings and features."""
    noise = model.generate_noise()
    hint = "Keep each setting in a JSON-serializable field that is neither private nor excluded"
    components = list(iter_components(model.config))
    for component in components:
        fields = {name for name, f in type(component).model_fields.items() if not f.exclude_if}
        if missing := ", ".join(fields - component.model_dump().keys()):
            raise ConformanceError(f"{missing} of {component.name} is not saved. {hint}")
    with TemporaryDirectory() as directory:
        save_model(Path(directory), model.config, model.network)
        loaded = load(directory, "cpu")
    for expected, actual in zip(components, iter_components(loaded.config), strict=True):
        if actual != expected:
            raise ConformanceError(f"the settings of {expected.name} change when saved. {hint}")
    if not _are_close(*(_compute_features(m.network, noise) for m in (model, loaded))):
        raise ConformanceError("features change when saved. Keep tensors in parameters or buffers")


@torch.no_grad()
def _compute_features(network: PretrainingModule, samples: Tensor) -> Tensor:
    tower = network.eval().tower
    return tower.contexts(tower.latents(samples))


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-4)


CHECKS: dict[str, Callable[[ModelUnderTest], None]] = {
    "hop and width": check_declared_geometry,
    "future": check_stage_causality,
    "batch statistics": check_batch_independence,
    "padding": check_padding_invariance,
    "seed": check_determinism,
    "validation": check_validation_metrics,
    "NaN": check_finite_outputs,
    "saving": check_save_load_roundtrip,
}
"""Each check by its documented name. It receives a new `ModelUnderTest` in evaluation mode."""
