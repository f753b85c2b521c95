"""The weighted fits: the outcome model of both estimators."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Inputs, Log
from causal_ppl.inference.ensemble.pooling import Member
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.nuts import Chains
from causal_ppl.models.families import Family
from causal_ppl.models.program import Program
from causal_ppl.models.rules import is_effect
from causal_ppl.runtime import chunks

Moments = tuple[Tensor, Tensor]
# Multiples of a typical row's variance, and of the part of it that is disagreement on rules.
UNSEEN_ROUGH, UNSEEN_WITH_RULES = 0.35, 1.2
WELL_RESOLVED = 40.0  # variance of the effects over a typical row's posterior variance


@dataclass(frozen=True)
class Mixture:
    """Pooled fits with their weights, the programs inside them, and the single best program."""

    family: Family
    fits: tuple[Fit, ...]
    weights: tuple[float, ...]
    members: tuple[Member, ...]
    best: Fit
    chains: Chains | None = None
    unseen: tuple[float, float] = (0.0, 1.0)  # a variance to add, and the usual one; see `widened`

    @property
    def centre(self) -> float:
        return 0.0 if self.family.link else self.family.center

    def mean(self, inputs: Inputs, centred: bool = False) -> Tensor:
        """The expected outcome, less `centre` if asked. Inputs may cross subjects with actions."""
        family = replace(self.family, center=self.family.center - centred * self.centre)
        total = inputs.x.new_zeros(())
        for fit, weight in zip(self.fits, self.weights, strict=True):
            value = fit.program.compute(fit.program.unpack(fit.mean.to(inputs.x)), inputs)
            total = total + weight * family.mean(value)
        return total

    def predict(self, log: Log) -> Tensor:
        width = max(jacobians.width(fit.program) for fit in self.fits)
        return torch.cat([self.mean(log[rows].inputs()) for rows in chunks(len(log), width)])

    def moments(self, log: Log, baseline: Log | None = None, bar: tqdm | None = None) -> Moments:
        """Each row's posterior mean and variance of the expected outcome, less the baseline's."""

        def of_chunk(rows: slice) -> Moments:
            sides = [part[rows].inputs() for part in (log, baseline) if part is not None]
            parts = [self._laplace(fit, sides) for fit in self.fits]
            means, variances = (torch.stack(column) for column in zip(*parts, strict=True))
            weights = means.new_tensor(self.weights)
            mean = means[0] + weights @ (means - means[0])
            variance = weights @ (variances + (means - mean) ** 2)
            if baseline is not None:
                variance = variance + self.unseen[0] * (variance / self.unseen[1]).clamp(max=1)
            return (
                (mean, variance) if self.chains is None else self._corrected(mean, variance, sides)
            )

        width = max(fit.program.size for fit in self.fits)
        mean, variance = log.weight.new_empty(2, len(log))
        for rows in chunks(len(log), width):
            mean[rows], variance[rows] = of_chunk(rows)
            if bar is not None:
                bar.update(rows.stop - rows.start)
        return mean, variance

    def widened(self, log: Log, baseline: Log) -> "Mixture":
        """Allow for parts of the effect that are too faint to have been sampled.

        The more roughly an effect is resolved, the more of it lies below the search's notice. The
        allowance fades where the effect shows no variation at all.
        """
        mean, variance = self.moments(log, baseline)
        alone = replace(self, fits=(self.best,), weights=(1.0,)).moments(log, baseline)[1]
        with_rules = sum(
            member.weight
            for member in self.members
            if any(is_effect(self.fits[member.fit].program.rules[i]) for i in member.rules)
        )
        disagreement = float((variance - alone).clamp(min=0).median())
        found, usual = float(mean.var()), float(variance.median()) or 1.0
        rough = 1 / (1 + (found / (WELL_RESOLVED * usual)) ** 2)
        extra = UNSEEN_ROUGH * rough * usual + UNSEEN_WITH_RULES * with_rules * disagreement
        extra *= found / (found + 2 * usual)
        return replace(self, unseen=(extra, usual))

    def _acting(self, fit: Fit, contrast: bool) -> tuple[Program, Tensor]:
        """Without a link the baseline's parts cancel from a contrast, and need not be computed."""
        if not contrast or self.family.link:
            return fit.program, torch.arange(fit.program.size)
        program = fit.program.effect
        spans = {(site.node, site.key): site.span for site in fit.program.sites}
        index = [
            i for site in program.sites for i in range(fit.program.size)[spans[site.node, site.key]]
        ]
        return program, torch.tensor(index, dtype=torch.long)

    def _laplace(self, fit: Fit, sides: list[Inputs]) -> Moments:
        program, index = self._acting(fit, len(sides) == 2)
        flat, covariance = fit.mean[index].to(sides[0].x), fit.covariance[index][:, index]
        values = [program.compute(program.unpack(flat), inputs) for inputs in sides]
        # A network's flat directions are flat only at the point where they were found.
        anchor = flat if fit.anchor is None else fit.anchor[index].to(flat)
        slope = _difference(
            [
                jacobians.jacobian(program, anchor, inputs).mul_(self.family.slope(value))
                for inputs, value in zip(sides, values, strict=True)
            ]
        )
        variance = (covariance.to(slope) @ slope).mul_(slope).sum(0).clamp(min=0)
        return self._in_units(values), variance

    def _in_units(self, values: list[Tensor]) -> Tensor:
        if len(values) == 2 and not self.family.link:
            return self.family.scale * _difference(values)
        return _difference([self.family.mean(value) for value in values])

    def _under_draws(self, program: Program, draws: Tensor, sides: list[Inputs]) -> Tensor:
        """The mean, or contrast, under each parameter vector; shaped (draws, rows)."""

        def one(flat: Tensor) -> Tensor:
            return self._in_units([program.compute(program.unpack(flat), side) for side in sides])

        mapped: Callable[[Tensor], Tensor] = torch.vmap(one, chunk_size=32)
        return mapped(draws.to(sides[0].x))

    def _corrected(self, mean: Tensor, variance: Tensor, sides: list[Inputs]) -> Moments:
        """Carry what NUTS changes in the best program over to the average of all programs."""
        assert self.chains is not None
        sampled = self._under_draws(self.best.program, self.chains.draws.flatten(0, 1), sides)
        laplace_mean, laplace_variance = self._laplace(self.best, sides)
        beyond = (variance - laplace_variance).clamp(min=0)
        return mean + sampled.mean(0) - laplace_mean, beyond + sampled.var(0)


def _difference(sides: list[Tensor]) -> Tensor:
    return sides[0] if len(sides) == 1 else sides[0] - sides[1]
