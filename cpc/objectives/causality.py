"""Checks, run before training, that a tower is causal and independent of chunk boundaries.

They run the actual modules on noise and compare outputs. Unlike a gradient test, this also detects
a dependence through detached or integer values.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from cpc.device import DeviceConfig, fork_seeded_rng
from cpc.errors import TrainingError
from cpc.nn.tower import Tower

_PAST_FRAMES = 5
"""The number of frames, or grid rows, before the part of the input that a check replaces."""
_CHUNK_SIZES = [_PAST_FRAMES, 1, 2, 4]


@torch.no_grad()
def check_causality(tower: Tower, predictor: nn.Module, channels: int, first_step: int) -> None:
    """Check that no information leaks from CPC's targets to the predictions for a sequence.

    Raises:
        TrainingError: If a prediction depends on later input or on another sequence, or a target
            `first_step` frames ahead depends on input that the context reads.
    """
    span = tower.geometry.span
    frame_count = _PAST_FRAMES + first_step + 3
    noise = 0.1 * _generate_noise(tower, 2, span.count_inputs(frame_count), channels)
    boundary = span.count_inputs(_PAST_FRAMES)

    def predict_future(samples: Tensor) -> Tensor:
        return cast(Tensor, predictor(tower.contexts(tower.latents(samples))))[0, :_PAST_FRAMES]

    def encode_targets(samples: Tensor) -> Tensor:
        return tower.latents(samples)[0, _PAST_FRAMES - 1 + first_step :]

    if (actual := tower.latents(noise).shape[1]) != frame_count:
        raise TrainingError(f"the encoder gave {actual} frames, its declared span {frame_count}")
    future, past = (0, slice(boundary, None)), (0, slice(boundary))
    _check_unchanged(predict_future, noise, future, "a prediction depends on later input")
    _check_unchanged(encode_targets, noise, past, "a target depends on the context's input")
    _check_unchanged(predict_future, noise, 1, "a prediction depends on other sequences")


@torch.no_grad()
def check_grid_causality(tower: Tower, networks: nn.ModuleList, channels: int) -> None:
    """Check that no information leaks from CPC's targets to the contexts of a grid.

    Args:
        tower: The tower whose patch encoder is checked.
        networks: The context network of each direction.
        channels: The number of input channels.

    Raises:
        TrainingError: If a latent depends on another patch, or a context depends on a lower row or
            on another grid.
    """
    patches = _generate_noise(tower, 2, channels, *[tower.geometry.span.size] * 2)
    _check_unchanged(lambda x: tower.encoder(x)[0], patches, 1, "a latent reads other patches")
    latents = _generate_noise(tower, 2, _PAST_FRAMES + 2, _PAST_FRAMES, tower.encoder.width)

    def encode_top_rows(x: Tensor) -> Tensor:
        return torch.cat([network(x)[0, :_PAST_FRAMES] for network in networks])

    lower_rows = 0, slice(_PAST_FRAMES, None)
    _check_unchanged(encode_top_rows, latents, lower_rows, "a context depends on lower rows")
    _check_unchanged(encode_top_rows, latents, 1, "a context depends on other grids")


@torch.no_grad()
def check_chunking(tower: Tower, channels: int) -> None:
    """Check that a sequence tower in eval mode gives the same features whole and in chunks.

    Inference and streaming split long inputs, so this must hold whichever objective trains the
    tower. It implies that the context network is causal and carries its history in its state.

    Raises:
        TrainingError: If the features differ, or axis 0 of a state tensor is not the batch.
    """
    device = next(tower.parameters()).device
    was_training = tower.training
    with fork_seeded_rng(0, device), DeviceConfig(device).disable_tf32():
        _check_encoder_chunking(tower.eval(), channels)
        _check_context_chunking(tower)
    tower.train(was_training)


def _check_encoder_chunking(tower: Tower, channels: int) -> None:
    span = tower.geometry.span
    samples = 0.1 * _generate_noise(tower, 3, span.count_inputs(sum(_CHUNK_SIZES)), channels)
    chunks = samples[:, : span.count_inputs(_PAST_FRAMES)], samples[:, _PAST_FRAMES * span.hop :]
    if not _are_close(torch.cat([*map(tower.latents, chunks)], dim=1), tower.latents(samples)):
        raise TrainingError(
            "the encoder's output changes when its input is split: the front end and the encoder "
            "must not pad, read beyond their declared span, or compute a statistic over time"
        )


def _check_context_chunking(tower: Tower) -> None:
    latents = _generate_noise(tower, 3, sum(_CHUNK_SIZES), tower.encoder.width)
    expected = tower.contexts(latents).split(_CHUNK_SIZES, dim=1)
    state = tower.context.initial_state(len(latents))
    for index, chunk in enumerate(latents.split(_CHUNK_SIZES, dim=1)):
        contexts, state = tower.context(chunk, state)
        if not _are_close(contexts, expected[index]):
            problem = "does not continue from its `state`" if index else "reads future frames"
            raise TrainingError(
                f"the context network {problem}, so features would depend on how a recording is "
                "split. It must be causal, and return all of its history as the next state"
            )
        if any(tensor.shape[:1] != latents.shape[:1] for tensor in state):
            raise TrainingError("axis 0 of each tensor in the context's `state` must be the batch")


def _generate_noise(tower: Tower, *shape: int) -> Tensor:
    """Draw Gaussian noise on the tower's device without advancing the global generator."""
    device = next(tower.parameters()).device
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare with a tolerance for kernels that sum in a different order at each input size."""
    same_shape = actual.shape == expected.shape
    return same_shape and torch.allclose(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)


def _check_unchanged(
    function: Callable[[Tensor], Tensor], x: Tensor, index: int | tuple[int, slice], message: str
) -> None:
    """Raise `TrainingError` with `message` if `function(x)` changes with `x[index]`."""
    perturbed = x.clone()
    perturbed[index] = 3 * x.flip(0)[index]
    outputs = []
    for inputs in (x, perturbed):
        with fork_seeded_rng(0, x.device):  # Both passes get the same dropout masks.
            outputs.append(function(inputs))
    if not outputs[0].isfinite().all():
        raise TrainingError("the untrained model gives NaN or infinite values on noise")
    if not torch.allclose(outputs[0], outputs[1], rtol=1e-5, atol=1e-6):
        raise TrainingError(
            f"the context can see its targets: {message}. Each layer must be causal, stay within "
            "its declared span, and compute no statistic over time or over the batch"
        )
