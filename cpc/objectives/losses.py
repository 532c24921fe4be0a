"""InfoNCE, the family of contrastive losses that generalizes it, and metrics of their logits.

Following Tian (arXiv 2201.12680), a loss of the family has the form φ(Σ ψ(x)). The sum runs over
the negatives, and x is the anchor's cosine with a negative minus its cosine with the positive.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor
from torch.nn import functional as F

from cpc.nn.kernels.linear import disable_autocast, linear
from cpc.utils.settings import Settings

type LossName = Literal[
    "infonce",
    "mine",
    "triplet",
    "soft-triplet",
    "tuplet",
    "lifted",
    "modified-triplet",
    "quadratic",
    "alpha-direct",
]
type LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps positive logits `(...)` and negative logits `(..., n)` to unreduced losses `(...)`."""
_MIN_UNJOINED_LOGITS = 1 << 16
"""From this size on a CPU, joining the logits for `log_softmax` costs more than the whole loss."""


def info_nce(positive: Tensor, negatives: Tensor) -> Tensor:
    """Return the unreduced InfoNCE loss: the cross-entropy of each positive among its negatives.

    Args:
        positive: Logits of any shape `(...)`, which is also the shape of the result.
        negatives: Logits of the shape `(..., n)`. Those equal to `-inf` are ignored.
    """
    if not negatives.is_cpu or negatives.numel() < _MIN_UNJOINED_LOGITS:
        return -torch.cat([positive[..., None], negatives], dim=-1).log_softmax(-1)[..., 0]
    shift = torch.maximum(positive.detach(), negatives.detach().amax(-1))
    total = (positive - shift).exp() + (negatives - shift[..., None]).exp_().sum(-1)
    return total.log() + (shift - positive)


def compute_chance_loss(negatives: Tensor) -> Tensor:
    """Return log N, the InfoNCE loss of a uniform guess among the N unmasked candidates."""
    return (negatives > -torch.inf).sum(-1).log1p()


class _LossSpec(NamedTuple):
    """φ and ψ as functions of a tensor, the temperature `t` and the margin `e`."""

    phi: Callable[[Tensor, float, float], Tensor] = lambda total, t, e: total
    psi: Callable[[Tensor, float, float], Tensor] = lambda x, t, e: x
    log_domain: bool = False
    """If True, `psi` returns log ψ and `phi` takes log Σ ψ, which avoids overflow."""
    temperature: float | None = None
    """The default temperature, or None if the loss has no temperature."""
    margin: float | None = None
    """The default margin, or None if the loss has no margin."""


_LOSS_SPECS = {
    "infonce": _LossSpec(
        phi=lambda total, t, e: t * (F.softplus(total - math.log(e)) + math.log(e)),
        psi=lambda x, t, e: x / t,
        log_domain=True,
        temperature=0.2,
        margin=1,
    ),
    "mine": _LossSpec(log_domain=True),
    "triplet": _LossSpec(psi=lambda x, t, e: (x + e).relu(), margin=0.5),
    "soft-triplet": _LossSpec(
        phi=lambda total, t, e: t * F.softplus(total),
        psi=lambda x, t, e: x / t + e,
        log_domain=True,
        temperature=0.2,
        margin=1,
    ),
    "tuplet": _LossSpec(phi=lambda total, t, e: F.softplus(total), log_domain=True),
    "lifted": _LossSpec(
        lambda total, t, e: total.relu().square(), lambda x, t, e: x + e, log_domain=True, margin=1
    ),
    "modified-triplet": _LossSpec(psi=lambda x, t, e: (x / t).sigmoid(), temperature=0.2),
    "quadratic": _LossSpec(),
    "alpha-direct": _LossSpec(temperature=0.5),
}


@dataclass(frozen=True)
class ContrastiveLoss:
    """A loss of the family, with its temperature τ and margin ε."""

    name: LossName = "infonce"
    temperature: float = 1.0
    margin: float = 1.0

    @classmethod
    def from_name(
        cls, name: LossName, temperature: float | None = None, margin: float | None = None
    ) -> ContrastiveLoss:
        """Create a loss, with its default `temperature` and `margin` where they are None.

        Raises:
            ValueError: If `name` is unknown, or a parameter is not positive or is not applicable.
        """
        if name not in _LOSS_SPECS:
            raise ValueError(f"loss={name!r} must be one of {', '.join(_LOSS_SPECS)}")
        spec = _LOSS_SPECS[name]
        for parameter, value in {"temperature": temperature, "margin": margin}.items():
            if value is not None and not value > 0:
                raise ValueError(f"{parameter}={value} must be greater than 0")
            if value is not None and getattr(spec, parameter) is None:
                raise ValueError(f"{parameter}={value} must be unset for loss={name!r}")
        return cls(name, temperature or spec.temperature or 1, margin or spec.margin or 1)

    def __call__(self, positive: Tensor, negatives: Tensor) -> Tensor:
        """Return the unreduced loss divided by τ, which puts InfoNCE in nats.

        The arguments are as for `info_nce`, and each logit is a cosine divided by τ.
        """
        if self.name == "infonce" and self.margin == 1:  # The same value from a fused kernel.
            return info_nce(positive, negatives)
        spec = _LOSS_SPECS[self.name]
        t, e = self.temperature, self.margin
        is_masked = negatives == -torch.inf
        min_value = torch.finfo(negatives.dtype).min
        cosines = t * negatives.masked_fill(is_masked, 0)
        terms = spec.psi(cosines - t * positive[..., None], t, e)
        if self.name == "alpha-direct":
            log_alpha = -(1 - cosines.detach()).pow(2) / t
            terms = terms * log_alpha.masked_fill(is_masked, min_value).softmax(-1)
        terms = terms.masked_fill(is_masked, min_value if spec.log_domain else 0)
        total = terms.logsumexp(-1) if spec.log_domain else terms.sum(-1)
        return spec.phi(total, t, e).masked_fill(is_masked.all(-1), 0) / t


class ContrastiveLossSettings(Settings):
    """The settings that all objectives with negatives share."""

    loss: LossName = "infonce"
    """The contrastive loss: infonce, or another of the family, such as triplet or alpha-direct."""
    temperature: PositiveFloat | None = None
    """Divides the cosines. If null, the loss's default; cpc with infonce then uses dot products."""
    margin: PositiveFloat | None = None
    """The epsilon of a loss that has one. If null, the loss's default."""

    @model_validator(mode="after")
    def _validate_loss_parameters(self) -> Self:
        ContrastiveLoss.from_name(self.loss, self.temperature, self.margin)
        return self

    @property
    def loss_function(self) -> ContrastiveLoss:
        """The loss that these settings select."""
        return ContrastiveLoss.from_name(self.loss, self.temperature, self.margin)


@dataclass(frozen=True)
class ContrastiveLogits:
    """The float32 logits of a batch of predictions, from which the loss and metrics follow."""

    positive: Tensor
    """`(batch, anchors, steps)`."""
    negatives: Tensor
    """`(batch, anchors, steps, candidates)`, with `-inf` for excluded candidates."""
    valid: Tensor
    """`(batch, anchors, steps)`: True where both the anchor and the target are valid frames."""
    loss_function: LossFunction = info_nce
    is_target: Tensor | None = None
    """True for the unmasked `negatives` that are the target itself, which accuracy ignores."""

    @classmethod
    def from_flat(cls, positive: Tensor, negatives: Tensor, loss_function: LossFunction) -> Self:
        """Wrap `(n,)` and `(n, candidates)` logits as `n` valid steps of a single anchor."""
        valid = torch.ones_like(positive, dtype=torch.bool)
        return cls(positive[None, None], negatives[None, None], valid[None, None], loss_function)

    def compute_mean_loss(self) -> Tensor:
        """Return the mean loss of the valid predictions, or 0 if there are none."""
        return self._compute_masked_mean(self.loss_function(self.positive, self.negatives))

    def compute_loss_sum_and_count(self) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the number of the valid predictions."""
        losses = self.loss_function(self.positive, self.negatives)
        return (losses * self.valid).sum(), self.valid.sum()

    def compute_mi_lower_bound(self) -> Tensor:
        """Return InfoNCE's lower bound on the mutual information, whichever loss is trained."""
        losses = info_nce(self.positive, self.negatives)
        return self._compute_masked_mean(compute_chance_loss(self.negatives) - losses)

    def compute_accuracy(self) -> Tensor:
        """Return the accuracy of each step. Ties are errors, so constant features score 0."""
        negatives = self.negatives
        if self.is_target is not None:
            negatives = negatives.masked_fill(self.is_target, -torch.inf)
        is_correct = (self.positive > negatives.amax(-1)) & self.valid
        return is_correct.sum((0, 1)) / self.valid.sum((0, 1)).clamp_min(1)

    def compute_metrics(self, accuracy_by_step: dict[int, float] | None = None) -> dict[str, float]:
        """Return `loss`, `bound`, and `accuracy/STEP` for each step or else the mean `accuracy`."""
        loss, bound = self.compute_mean_loss().item(), self.compute_mi_lower_bound().item()
        metrics = {"loss": loss, "bound": bound}
        if not accuracy_by_step:
            return metrics | {"accuracy": self.compute_accuracy().mean().item()}
        return metrics | {f"accuracy/{step:02d}": value for step, value in accuracy_by_step.items()}

    def _compute_masked_mean(self, values: Tensor) -> Tensor:
        return (values * self.valid).sum() / self.valid.sum().clamp_min(1)


def l2_normalize(x: Tensor) -> Tensor:
    """Scale the last axis to unit length, in float32."""
    return F.normalize(x.float(), dim=-1)


def compute_cosine_logits(
    anchors: Tensor, positives: Tensor, candidates: Tensor, excluded: Tensor, loss: ContrastiveLoss
) -> ContrastiveLogits:
    """Compare L2-normalized embeddings by their cosine divided by `loss.temperature`.

    Args:
        anchors: `(n, width)`.
        positives: `(n, width)`, the target of each anchor.
        candidates: `(m, width)`, the negatives that all anchors share.
        excluded: `(n, m)`, True where a candidate is not a negative of an anchor.
        loss: The loss that the result computes.
    """
    with disable_autocast(anchors):
        anchors = anchors / loss.temperature
        negatives = linear(anchors[None], candidates)[0].masked_fill(excluded, -torch.inf)
    return ContrastiveLogits.from_flat((anchors * positives).sum(-1), negatives, loss)
