"""The interface between the training loop and an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from cpc.errors import CPCError
from cpc.nn.base import Augmentations, Batch
from cpc.nn.tower import Tower
from cpc.utils.settings import Component

type SumAndCount = tuple[Tensor, Tensor]


class Objective(nn.Module, ABC):
    """A loss over the outputs of a tower, together with the heads and buffers that it needs."""

    min_frames: int = 1
    """The minimum number of frames in a training clip."""
    windows_per_group: int = 1
    """The number of windows that a batch samples from each of its groups."""
    min_batch_size: int = 1
    """The minimum number of windows in a micro-batch, summed over all ranks."""

    def bind_towers(self, towers: Sequence[Tower], augmentations: Sequence[Augmentations]) -> None:
        """Receive all towers of the model and the augmentations of each, after construction.

        The other methods receive only the first tower, so an objective of several towers must
        register the rest as submodules here.
        """

    def before_step(self, tower: Tower, step: int) -> None:
        """Update state that tracks the parameters, such as a moving average, before step `step`.

        State that is stored in buffers is saved in checkpoints.
        """

    @abstractmethod
    def forward(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> Tensor:
        """Return the scalar loss to minimize. This must not synchronize with the device.

        Args:
            tower: The network that is being trained.
            batch: This rank's shard of the micro-batch.
            augmentations: The transforms to pass to `tower.latents`.
        """

    def terms(self, tower: Tower, batch: Batch, augmentations: Augmentations) -> SumAndCount:
        """Return the loss as a scalar sum and a scalar count, which both add up across shards.

        The default weights each window equally.
        """
        loss = self(tower, batch, augmentations).float()
        return loss * len(batch.samples), torch.full_like(loss, len(batch.samples))

    def measure(self, tower: Tower, batch: Batch) -> dict[str, float]:
        """Return the validation metrics. The default is `loss` alone, without augmentations.

        `loss` is required. `bound`, the nats by which the loss is better than chance, is optional.
        """
        return {"loss": self(tower, batch, ()).item()}

    def compute_features(self, tower: Tower, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the latents and contexts of the valid frames or patches, each `(rows, width)`."""
        latents, valid_mask = tower.encode_batch(batch)
        return latents[valid_mask], tower.contexts(latents)[valid_mask]

    def projections(self, tower: Tower, batch: Batch) -> Tensor | None:
        """Return the `(rows, width)` embeddings that the loss compares, or None without a head.

        Validation logs their singular values.
        """
        return None

    def verify(self, tower: Tower, shape: tuple[int, ...]) -> None:
        """Check, before training, that `tower` cannot leak the targets of this objective.

        Args:
            tower: The network that will be trained.
            shape: The shape of one sample: `(channels,)`, or `(columns, channels)` for grids.

        Raises:
            TrainingError: If the tower leaks.
        """


class ObjectiveSettings(Component, ABC):
    """The settings of an objective."""

    provides = "objective"
    tower_count: ClassVar[int] = 1
    """The number of towers, and of inputs per batch, that the objective trains."""

    @property
    def shares_tower(self) -> bool:
        """Whether a single tower encodes all of the inputs."""
        return False

    @classmethod
    def check_tower_count(cls, name: str, count: int) -> None:
        """Raise `CPCError` unless the objective, registered as `name`, trains `count` towers."""
        if count != cls.tower_count:
            raise CPCError(
                f"`objective.name={name!r}` needs {cls.tower_count} tower(s), not {count}"
            )

    @abstractmethod
    def build(self, tower: Tower) -> Objective:
        """Create the objective for the widths `tower.encoder.width` and `tower.context.width`."""


def compute_mean_context(tower: Tower, batch: Batch, augmentations: Augmentations = ()) -> Tensor:
    """Return each item's mean context, `(batch, width)`, before any joint-space projection."""
    context = tower.get_components()[-1]
    latents, valid_mask = tower.encode_batch(batch, augmentations)
    contexts, _ = context(latents, context.initial_state(len(latents)))
    return tower.average_frames(contexts, valid_mask)
