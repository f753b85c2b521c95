"""Outcome families: how a program's value becomes a mean, and the noise around it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from causal_ppl.frames.anonymity import outer_bounds
from causal_ppl.frames.log import Inputs
from causal_ppl.models.clusters import MASSES, POINTS
from causal_ppl.models.program import Program
from causal_ppl.models.tweedie import Tweedie

# Noise in standard units stays above this, so that an exact outcome has a finite likelihood.
NOISE_FLOOR = 0.01
# Of the mean variance, added to each row's: no row counts as much more precise than the average.
# Precision weights would otherwise fit the quiet rows alone, and miss the mean.
VARIANCE_FLOOR = 0.25


@dataclass(frozen=True)
class Noise:
    """A scale per arm, the family's tail or dispersion, and the cluster intercepts' variance."""

    scale: Tensor
    shape: float = 5.0
    cluster_variance: float = 0.1


@dataclass(frozen=True)
class Spread:
    """How the noise varies between subjects: a program for the log of its scale."""

    program: Program
    mean: Tensor
    usual: float = 1.0  # the mean square of that scale over the fitted rows

    def log_scale(self, inputs: Inputs) -> Tensor:
        return self.program.compute(self.program.unpack(self.mean.to(inputs.x)), inputs).double()

    def __call__(self, inputs: Inputs) -> Tensor:
        variance = (2 * self.log_scale(inputs)).clamp(max=30).exp() / self.usual
        return ((variance + VARIANCE_FLOOR) / (1 + VARIANCE_FLOOR)).sqrt()


@dataclass(frozen=True)
class Family:
    """Normal noise. The mean is `center + scale * value`; subclasses add a link or tails."""

    name: ClassVar[str] = "normal"
    link: ClassVar[str] = ""
    bounds: ClassVar[tuple[float, float]] = (-math.inf, math.inf)  # of the mean
    shapes: ClassVar[tuple[float, ...]] = ()

    center: float = 0.0
    scale: float = 1.0
    spread: Spread | None = None
    ceiling: float = 12.0  # the value at which a log link levels off
    intercepts: tuple[float, float] = (0.0, 0.0)  # the clusters' mean and sd, under a link

    @classmethod
    def of(cls, y: Tensor) -> Family:
        return cls(float(y.mean()), float(y.std()) or 1.0)

    @property
    def is_quadratic(self) -> bool:
        """Whether the log likelihood is quadratic in the program's value."""
        return type(self) is Family

    def encode(self, y: Tensor) -> Tensor:
        """Rounded, so that a change of units leaves the very same numbers."""
        return ((y - self.center) / self.scale).float().double()

    def decode(self, y: Tensor) -> Tensor:
        return self.center + self.scale * y

    def known_part(self, y: Tensor) -> Tensor:
        """The outcome with nothing unusual wherever it was lost."""
        return y.nan_to_num(float(y.nanmedian().nan_to_num()))

    def log_unit(self, y: Tensor) -> Tensor | float:
        """What a log density loses when encoded outcomes go back to their own units."""
        return math.log(self.scale)

    def mean(self, value: Tensor) -> Tensor:
        return self.center + self.scale * value

    def average(self, value: Tensor, of: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The mean, or another function of the value, over all clusters."""
        (shift, sd), of = self.intercepts, of or self.mean
        if not sd:
            return of(value + shift if shift else value)
        pairs = zip(POINTS.tolist(), MASSES.tolist(), strict=True)
        return torch.stack([m * of(value + (shift + sd * point)) for point, m in pairs]).sum(0)

    def slope(self, value: Tensor) -> Tensor:
        """The derivative of the mean."""
        return torch.full_like(value, self.scale)

    def distribution(self, value: Tensor, scale: Tensor, shape: float) -> dist.TorchDistribution:
        return dist.Normal(value, scale, validate_args=False)  # type: ignore[return-value]

    def score(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> tuple[Tensor, Tensor]:
        """The log likelihood's derivative in the value, and the Fisher information."""
        information = scale**-2
        return (y - value) * information, information

    def squares(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> Tensor | None:
        """Per-row estimates of the squared scale, where the family has one."""
        return (y - value) ** 2

    def fit_noise(
        self,
        value: Tensor,
        y: Tensor,
        weight: Tensor,
        arm: Tensor,
        spread: Tensor | float,
        noise: Noise,
        used: float,
    ) -> Noise:
        """Update the noise, given that the mean has used up `used` degrees of freedom."""
        scale = noise.scale[arm] * spread
        if self.shapes:
            fits = [weight @ self.distribution(value, scale, s).log_prob(y) for s in self.shapes]
            noise = replace(noise, shape=self.shapes[int(torch.stack(fits).argmax())])
        squares = self.squares(value, y, scale, noise.shape)
        if squares is None:
            return noise
        squares = squares / spread**2
        terms = weight, weight * squares
        rows, sums = (torch.bincount(arm, w, len(noise.scale)).cpu().numpy() for w in terms)
        # Shared parameters use rows in proportion; an arm's own parameters do not.
        taken = used * (rows / rows.sum() + (rows > 0) / (rows > 0).sum()) / 2
        free = np.maximum(rows - taken, 0.1 * rows)
        # The heavier the tails, the less an arm's own variance can be trusted over the common one.
        pooling = 4 * rows.sum() * float(terms[1] @ squares) / (sums.sum() ** 2 + 1e-30) + 1
        variance = (sums + pooling * sums.sum() / free.sum()) / (free + pooling)
        return replace(noise, scale=value.new_tensor(np.sqrt(variance).clip(NOISE_FLOOR)))


class Student(Family):
    """Heavy symmetric tails. On a skewed outcome it follows the bulk, not the mean."""

    name = "student"
    shapes = (2.0, 3.0, 4.0, 6.0, 10.0, 30.0)

    def distribution(self, value: Tensor, scale: Tensor, shape: float) -> dist.TorchDistribution:
        return dist.StudentT(shape, value, scale, validate_args=False)

    def score(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> tuple[Tensor, Tensor]:
        residual = y - value
        gradient = (shape + 1) * residual / (shape * scale**2 + residual**2)
        return gradient, (shape + 1) / (shape + 3) / scale**2

    def squares(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> Tensor:
        return self.score(value, y, scale, shape)[0] * (y - value) * scale**2


@dataclass(frozen=True)
class Saturating(Family):
    """Normal noise about a mean that levels off toward `low` and `high`, as test scores do."""

    link = "logit"

    low: float = 0.0
    high: float = 1.0

    @classmethod
    def of(cls, y: Tensor) -> Saturating:
        low, high = outer_bounds(y.sort().values.cpu().numpy())
        center = torch.logit(((y - low) / (high - low)).mean())
        return cls(float(center.float()), low=low, high=high)

    @property
    def unit(self) -> float:
        """A quarter of the range, in which the link's steepest slope is one."""
        return (self.high - self.low) / 4

    def encode(self, y: Tensor) -> Tensor:
        return ((y - self.low) / self.unit).float().double()

    def decode(self, y: Tensor) -> Tensor:
        return self.low + self.unit * y

    def log_unit(self, y: Tensor) -> float:
        return math.log(self.unit)

    def _encoded_mean(self, value: Tensor) -> Tensor:
        return 4 * torch.sigmoid(self.center + value)

    def mean(self, value: Tensor) -> Tensor:
        return self.decode(self._encoded_mean(value))

    def slope(self, value: Tensor) -> Tensor:
        mean = self._encoded_mean(value)
        return self.unit * (mean * (1 - mean / 4)).clamp(min=1e-5)

    def distribution(self, value: Tensor, scale: Tensor, shape: float) -> dist.TorchDistribution:
        return super().distribution(self._encoded_mean(value), scale, shape)

    def score(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> tuple[Tensor, Tensor]:
        rate = self.slope(value) / self.unit / scale
        return (y - self._encoded_mean(value)) / scale * rate, rate**2

    def squares(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> Tensor:
        return (y - self._encoded_mean(value)) ** 2


class _Linked(Family):
    """The outcome stays in its own units, and `center` is an offset on the link's scale."""

    def encode(self, y: Tensor) -> Tensor:
        return y

    def decode(self, y: Tensor) -> Tensor:
        return y

    def squares(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> None:
        return None


class Bernoulli(_Linked):
    """0/1 outcomes, with a logit link."""

    name = "bernoulli"
    link = "logit"
    bounds = (0.0, 1.0)

    @classmethod
    def of(cls, y: Tensor) -> Family:
        return cls(float(torch.logit(y.mean(), eps=1e-6)))

    def mean(self, value: Tensor) -> Tensor:
        return torch.sigmoid(self.center + value)

    def slope(self, value: Tensor) -> Tensor:
        mean = self.mean(value)
        return mean * (1 - mean)

    def distribution(self, value: Tensor, scale: Tensor, shape: float) -> dist.TorchDistribution:
        return dist.Bernoulli(logits=self.center + value, validate_args=False)

    def score(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> tuple[Tensor, Tensor]:
        return y - self.mean(value), self.slope(value).clamp(min=1e-10)


class Count(_Linked):
    """Over-dispersed counts: a negative binomial with a log link."""

    name = "count"
    link = "log"
    bounds = (0.0, math.inf)
    shapes = (*(2 ** (power / 2) for power in range(-10, 13)), 1000.0)

    @classmethod
    def of(cls, y: Tensor) -> Family:
        return cls(math.log(max(float(y.mean()), 1e-6)))

    def mean(self, value: Tensor) -> Tensor:
        return torch.exp(self.center + value.clamp(-30, self.ceiling))

    def slope(self, value: Tensor) -> Tensor:
        return self.mean(value)

    def distribution(self, value: Tensor, scale: Tensor, shape: float) -> dist.TorchDistribution:
        logits = (self.mean(value) / shape).log()
        return dist.NegativeBinomial(shape, logits=logits, validate_args=False)

    def score(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> tuple[Tensor, Tensor]:
        mean = self.mean(value)
        return (y - mean) / (1 + mean / shape), mean / (1 + mean / shape)


@dataclass(frozen=True)
class Amount(Count):
    """Amounts that are often zero: a Tweedie with a log link, whose variance is φ·mean^1.5.

    Its score is linear in the outcome, so it fits the mean whatever the amounts' true shape is.
    φ is Pearson's, which the likelihood does not peak at, so all programs compared must share it.
    """

    name = "amount"
    shapes = ()

    dispersion: float = 1.0

    @classmethod
    def of(cls, y: Tensor) -> Amount:
        family = cls(Count.of(y).center)
        return family.around(torch.zeros_like(y), family.encode(y))

    def around(self, value: Tensor, y: Tensor) -> Amount:
        """With the dispersion of encoded outcomes about these values."""
        mean = self._relative(value)
        squares = (y - mean) ** 2 / mean.clamp(min=0.05) ** 1.5  # or a tiny mean would decide it
        return replace(self, dispersion=max(float(squares.mean().float()), NOISE_FLOOR**2))

    def encode(self, y: Tensor) -> Tensor:
        return (y / math.exp(self.center)).float().double()

    def decode(self, y: Tensor) -> Tensor:
        return y * math.exp(self.center)

    def log_unit(self, y: Tensor) -> Tensor:
        return self.center * (y > 0).double()

    def _relative(self, value: Tensor) -> Tensor:
        return value.clamp(-30, self.ceiling).exp()

    def distribution(self, value: Tensor, scale: Tensor, shape: float) -> dist.TorchDistribution:
        return Tweedie(self._relative(value), self.dispersion, validate_args=False)

    def score(self, value: Tensor, y: Tensor, scale: Tensor, shape: float) -> tuple[Tensor, Tensor]:
        mean = self._relative(value)
        return (y - mean) * mean.rsqrt() / self.dispersion, mean.sqrt() / self.dispersion
