"""The likelihood of one outcome on logged rows, and the Pyro model built on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor

from causal_ppl.frames.limits import MAX_ARMS
from causal_ppl.frames.log import Inputs, Log
from causal_ppl.models.clusters import Intercepts, by_cluster
from causal_ppl.models.families import Family, Noise
from causal_ppl.models.primitive import Values
from causal_ppl.models.program import Program
from causal_ppl.runtime import chunks

CACHED_ROWS = 200_000


@dataclass(frozen=True)
class Likelihood:
    """Rows, one outcome in the family's units, and the family.

    Each cluster has a Normal intercept, integrated out: by quadrature under a link, and
    otherwise from the quadratic expansion, which is exact for Normal noise.
    """

    log: Log
    y: Tensor
    family: Family
    offset: Tensor | float = 0.0

    @classmethod
    def of(cls, log: Log, y: Tensor, family: Family) -> Likelihood:
        """Rows whose outcome is missing say nothing of it."""
        if (missing := y.isnan()).any():
            log, y = log[~missing], y[~missing]
        return cls(log, family.encode(y), family)

    def __len__(self) -> int:
        return len(self.log)

    @cached_property
    def sample_order(self) -> Tensor:
        """A fixed random order, whose first rows serve as a sample."""
        return self.log.shuffle(np.random.default_rng(0))

    def sample(self, count: int) -> Likelihood:
        """About this many rows. Leaving out under a third of them would save too little."""
        if len(self) <= 1.5 * count:
            return self
        rows = self.sample_order[:count].sort().values
        return Likelihood(self.log[rows], self.y[rows], self.family)

    def thinned(self, rows: Tensor) -> Likelihood:
        """Some rows, weighted to stand for all."""
        log = self.log[rows]
        log = replace(log, weight=log.weight * self.log.weight.sum() / log.weight.sum())
        return Likelihood(log, self.y[rows], self.family)

    @cached_property
    def inputs(self) -> Inputs:
        """Stored by column, which is how rules and Jacobians read them."""
        return Inputs(*(part.T.contiguous().T for part in self.log.inputs(self.log.dtype)))

    @property
    def is_cached(self) -> bool:
        """Whether the rows are few enough to keep tables of them between passes."""
        return len(self) <= CACHED_ROWS

    def blocks(self) -> Iterator[tuple[slice, Inputs]]:
        """All rows, in as few pieces as memory allows."""
        for start in range(0, len(self), CACHED_ROWS):
            rows = slice(start, start + CACHED_ROWS)
            yield rows, self.inputs if self.is_cached else self.log[rows].inputs(self.log.dtype)

    def batches(self, width: int) -> Iterator[tuple[slice, Inputs]]:
        # Short batches also bound the rounding error of single-precision sums.
        for rows in chunks(len(self), max(width, 128)):
            if self.is_cached:
                yield rows, Inputs(self.inputs.x[rows], self.inputs.action[rows])
            else:
                yield rows, self.log[rows].inputs(self.log.dtype)

    @cached_property
    def arm(self) -> Tensor:
        """Which noise scale each row has."""
        return self.log.option if len(self.log.options) <= MAX_ARMS else self.log.treated.long()

    @cached_property
    def spread(self) -> Tensor | float:
        """Each row's noise, relative to its arm's."""
        spread, known = self.family.spread, 1.0 if self.log.noise is None else self.log.noise
        if spread is None:
            return known
        return known * torch.cat([spread(part) for _, part in self.batches(128)])

    def scale(self, noise: Noise) -> Tensor:
        scale = noise.scale.take(self.arm)
        return scale if isinstance(self.spread, float) else scale * self.spread

    def first_noise(self) -> Noise:
        arms = len(self.log.options)
        return Noise(self.y.new_ones(arms if arms <= MAX_ARMS else 2))

    def _raw_score(self, value: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        parts = self.family.score(value, self.y, self.scale(noise), noise.shape)
        return parts[0] * self.log.weight, parts[1] * self.log.weight

    def cluster_precision(self, information: Tensor, noise: Noise) -> Tensor:
        assert self.log.cluster is not None
        return by_cluster(information, self.log.cluster) + 1 / noise.cluster_variance

    def _intercepts(self, value: Tensor, noise: Noise) -> Intercepts:
        assert self.log.cluster is not None
        score, heights = partial(self._raw_score, noise=noise), partial(self.rows, noise=noise)
        return Intercepts.of(value, self.log.cluster, noise.cluster_variance, score, heights)

    def intercept_moments(self, value: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Each cluster's posterior mean and variance."""
        assert self.log.cluster is not None
        if self.family.link:
            return self._intercepts(value, noise).moments
        score, information = self._raw_score(value, noise)
        variance = 1 / self.cluster_precision(information, noise)
        return by_cluster(score, self.log.cluster) * variance, variance

    def score(self, value: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Each row's score, net of its cluster's intercept, and its information."""
        if (cluster := self.log.cluster) is None:
            return self._raw_score(value, noise)
        if self.family.link:
            points, masses, _ = self._intercepts(value, noise)
            score, information = self._raw_score(value + points[:, cluster], noise)
            return (masses[:, cluster] * score).sum(0), (masses[:, cluster] * information).sum(0)
        score, information = self._raw_score(value, noise)
        return score - information * self.intercept_moments(value, noise)[0][cluster], information

    def cluster_log_probs(self, value: Tensor, noise: Noise) -> Tensor:
        """What integrating out each intercept adds to the log likelihood of independent rows."""
        if self.log.cluster is None:
            return value.new_zeros(0)
        if self.family.link:
            return self._intercepts(value, noise).gain
        mean, variance = self.intercept_moments(value, noise)
        return (mean**2 / variance + (variance / noise.cluster_variance).log()) / 2

    def distribution(self, value: Tensor, noise: Noise) -> pyro.distributions.TorchDistribution:
        return self.family.distribution(value, self.scale(noise), noise.shape)

    def rows(self, value: Tensor, noise: Noise) -> Tensor:
        """Each row's weighted log likelihood, as if rows were independent."""
        return self.log.weight * self.distribution(value, noise).log_prob(self.y)

    def log_prob(self, value: Tensor, noise: Noise) -> Tensor:
        total = self.rows(value, noise).sum()
        if self.log.cluster is None:
            return total
        return total + self.cluster_log_probs(value, noise).sum()

    def fit_noise(self, value: Tensor, noise: Noise, used: float) -> Noise:
        if self.log.cluster is not None:
            intercept, spread = self.intercept_moments(value, noise)
            resolved = max(float((1 - spread / noise.cluster_variance).sum()), 1e-6)
            # The constant and the effect also draw on differences between clusters.
            free = resolved * max(0.5, 1 - 2 / len(spread))
            most = 16.0 if self.family.link else 4.0
            variance = min(max(float(intercept @ intercept) / free, 1e-4), most)
            noise = replace(noise, cluster_variance=variance)
            value, used = value + intercept[self.log.cluster], used + resolved
        return self.family.fit_noise(
            value, self.y, self.log.weight, self.arm, self.spread, noise, used
        )


class OutcomeModel(PyroModule):
    """A program as a Pyro model, with its prior scales and noise at their fitted values.

    Call it with no arguments for the fitted rows, or with another `Log`. The site `outcome` is in
    the family's units (standardised, for Normal and Student); `mean` is in the data's.
    """

    def __init__(
        self, program: Program, precision: Tensor, family: Family, noise: Noise, log: Log | None
    ) -> None:
        super().__init__()
        self.program, self.precision, self.family = program, precision, family
        self.noise, self.log = noise, log

    def forward(self, log: Log | None = None, observed: bool = True) -> Tensor:
        log = self.log if log is None else log
        if log is None:
            raise ValueError("A loaded model holds no rows. Call it with `estimator.encode(data)`.")
        likelihood = Likelihood.of(log, log.y[:, 0], self.family)
        log, inputs = likelihood.log, likelihood.log.inputs()

        def under(values: Values) -> dict[str, Tensor]:
            value = self.program.compute(values, inputs)
            found = {"value": value}
            if observed and (penalties := self.program.penalties(values, inputs)) is not None:
                found["balance"] = -penalties @ penalties / 2
            if observed and log.cluster is not None:
                found["clusters"] = likelihood.cluster_log_probs(value, self.noise).sum()
            return found

        factors = self.program.sampled(under, inputs.x, self.precision)
        value = factors.pop("value")
        # Beside a dimension of particles, sites outside the plate keep its place free.
        outside = (slice(None),) * (value.dim() - 1) + (None,) * (value.dim() > 1)
        pyro.deterministic("mean", self.family.average(value)[outside], event_dim=1)
        for name, factor in factors.items():
            pyro.factor(name, factor[outside])
        with pyro.plate("rows", len(log)), pyro.poutine.scale(scale=log.weight):
            outcome = likelihood.distribution(value, self.noise)
            return pyro.sample("outcome", outcome, obs=likelihood.y if observed else None)


def log_joint(
    program: Program,
    flat: Tensor,
    precision: Tensor,
    likelihood: Likelihood,
    noise: Noise,
    design: Tensor | None = None,
) -> Tensor:
    """`OutcomeModel`'s log joint without handlers. A linear program may pass its Jacobian."""
    prior = ((precision / (2 * math.pi)).log() - precision * flat**2).sum() / 2
    if design is not None:
        return prior + likelihood.log_prob(flat @ design, noise)
    values, inputs = program.unpack(flat), likelihood.log.inputs()
    total = prior + likelihood.log_prob(program.compute(values, inputs), noise)
    penalties = program.penalties(values, inputs)
    return total if penalties is None else total - penalties @ penalties / 2
