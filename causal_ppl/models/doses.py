"""Distributions of a dose on [0, 1]."""

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all
from torch.nn.functional import logsigmoid, softplus


class SigmoidDose(dist.TorchDistribution):
    """The sigmoid-derivative likelihood with a scale and its normaliser: a truncated logistic.

    The density is `σ'((p - loc) / scale) / (scale · Z)` on [0, 1]. Choose it when the best dose
    may lie on a bound: `loc` can go past either end.
    """

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}  # type: ignore[misc]
    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None
    ):
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @classmethod
    def peaked(cls, location: Tensor, sharpness: Tensor) -> SigmoidDose:
        """From two unconstrained numbers; at zeros it is broad and centred."""
        return cls(0.5 + location / 2, 0.5 * torch.exp(-sharpness), validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> SigmoidDose:  # type: ignore[override]
        new = self._get_checked_instance(SigmoidDose, _instance)
        new.loc, new.scale = self.loc.expand(batch_shape), self.scale.expand(batch_shape)
        super(SigmoidDose, new).__init__(torch.Size(batch_shape), validate_args=False)
        new._validate_args = self._validate_args
        return new

    def _log_mass(self, upto: Tensor | float) -> Tensor:
        """log(σ(b) - σ(a)), written so that it does not cancel in the tails."""
        width = -torch.expm1(-upto / self.scale)
        return (
            logsigmoid((upto - self.loc) / self.scale)
            + logsigmoid(self.loc / self.scale)
            + width.log()
        )

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        z = (value - self.loc) / self.scale
        return logsigmoid(z) + logsigmoid(-z) - self.scale.log() - self._log_mass(1.0)

    def cdf(self, value: Tensor) -> Tensor:
        return (self._log_mass(value.clamp(0, 1)) - self._log_mass(1.0)).exp()

    def icdf(self, value: Tensor) -> Tensor:
        ends = (-self.loc / self.scale, (1 - self.loc) / self.scale)
        below, above = (
            torch.logaddexp(
                (-value).log1p() + logsigmoid(sign * ends[0]),
                value.log() + logsigmoid(sign * ends[1]),
            )
            for sign in (1, -1)
        )
        return (self.loc + self.scale * (below - above)).clamp(0, 1)

    def rsample(self, sample_shape: torch.Size = torch.Size()) -> Tensor:  # type: ignore[override]  # noqa: B008
        return self.icdf(self.loc.new_empty(self._extended_shape(sample_shape)).uniform_())

    @property
    def mean(self) -> Tensor:
        # Mirrored so that the peak is on the right, where the sigmoids are small and exact. Past
        # 30 scales the density is an exponential, which moving the peak no longer changes.
        scale, mirrored = self.scale.double(), self.loc < 0.5
        top = ((1 - self.loc.where(~mirrored, 1 - self.loc)) / scale).clamp(min=-30)
        bottom = top - 1 / scale
        area = scale * (softplus(top, threshold=40) - softplus(bottom, threshold=40))
        mean = (top.sigmoid() - area) / (top.sigmoid() - bottom.sigmoid())
        return mean.where(~mirrored, 1 - mean).to(self.loc.dtype)

    @property
    def mode(self) -> Tensor:
        return self.loc.clamp(0, 1)


class BetaDose(dist.Beta):
    """A Beta by its mode: `α = 1 + mode · concentration`, `β = 1 + (1 - mode) · concentration`.

    Its density is finite on the bounds. Choose it when the best dose is usually inside the range.
    """

    def __init__(
        self, mode: Tensor | float, concentration: Tensor | float, validate_args: bool | None = None
    ):
        mode, concentration = broadcast_all(mode, concentration)
        validates = self._validate_args if validate_args is None else validate_args
        if validates and not ((mode >= 0) & (mode <= 1) & (concentration >= 0)).all():
            raise ValueError("BetaDose needs a mode in [0, 1] and a concentration of zero or more.")
        super().__init__(1 + mode * concentration, 1 + (1 - mode) * concentration, validate_args)

    @classmethod
    def peaked(cls, location: Tensor, sharpness: Tensor) -> BetaDose:
        """From two unconstrained numbers; at zeros it is broad and centred."""
        return cls(torch.sigmoid(2 * location), sharpness.exp(), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        """Torch's goes through a Dirichlet, which is several times slower on a grid of doses."""
        if self._validate_args or not ((value > 0) & (value < 1)).all():
            return super().log_prob(value)
        a, b = self.concentration1, self.concentration0
        normaliser = (a + b).lgamma() - a.lgamma() - b.lgamma()
        return normaliser.addcmul(a - 1, value.log()).addcmul(b - 1, (-value).log1p())

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> BetaDose:  # type: ignore[override]
        return super().expand(batch_shape, self._get_checked_instance(BetaDose, _instance))


DOSE_LIKELIHOODS: dict[str, type[BetaDose] | type[SigmoidDose]] = {
    "beta": BetaDose,
    "sigmoid": SigmoidDose,
}
