"""A distribution of amounts that are often exactly zero."""

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import broadcast_all


class Tweedie(dist.TorchDistribution):
    """A Poisson number of exponential amounts: the Tweedie whose variance is `dispersion·loc^1.5`.

    With λ amounts of mean β, `P(0) = exp(-λ)`, and the density above zero is
    `exp(-λ - y/β) · sqrt(λ / (βy)) · I₁(2·sqrt(λy/β))`. Choose it for spend and claims.
    """

    arg_constraints: ClassVar = {"loc": constraints.positive, "dispersion": constraints.positive}  # type: ignore[misc]
    support = constraints.nonnegative

    def __init__(
        self, loc: Tensor | float, dispersion: Tensor | float, validate_args: bool | None = None
    ):
        self.loc, self.dispersion = broadcast_all(loc, dispersion)
        super().__init__(self.loc.shape, validate_args=validate_args)

    def expand(self, batch_shape: torch.Size, _instance: Any = None) -> Tweedie:  # type: ignore[override]
        new = self._get_checked_instance(Tweedie, _instance)
        loc, dispersion = (part.expand(batch_shape) for part in (self.loc, self.dispersion))
        Tweedie.__init__(new, loc, dispersion, self._validate_args)
        return new

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def _count_and_size(self) -> tuple[Tensor, Tensor]:
        return 2 * self.loc.sqrt() / self.dispersion, self.dispersion * self.loc.sqrt() / 2

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        (count, size), amount = self._count_and_size, value.where(value > 0, 1.0)
        argument = 4 * amount.sqrt() / self.dispersion
        bessel = torch.special.i1e(argument).log() + argument
        density = bessel + (2 / self.dispersion).log() - amount.log() / 2 - amount / size
        return density.where(value > 0, 0.0) - count

    def sample(self, sample_shape: torch.Size = torch.Size()) -> Tensor:  # type: ignore[override]  # noqa: B008
        count, size = (
            part.detach().expand(self._extended_shape(sample_shape))
            for part in self._count_and_size
        )
        drawn = torch.poisson(count)
        return dist.Gamma(drawn.clamp(min=1), 1 / size).sample() * (drawn > 0)
