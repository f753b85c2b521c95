"""The outcome model of both estimators: weighted fits on all rows, and refits on halves."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Inputs, Log
from causal_ppl.inference.ensemble.pooling import Member
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.nuts import Chains
from causal_ppl.inference.search.scoring import Branch
from causal_ppl.models.factors import Rule
from causal_ppl.models.families import Family
from causal_ppl.models.program import Program
from causal_ppl.models.zeros import Zeros
from causal_ppl.runtime import chunks

Moments = tuple[Tensor, Tensor]
# The refits' share of the estimate. Each has half of the rows, but they err in different ways.
REFIT_SHARE = 0.5


@dataclass(frozen=True)
class Refit:
    """A program from a search on half of the rows, or a network, with its share of all refits."""

    program: Program
    mean: Tensor
    weight: float
    rules: tuple[Rule, ...] = ()  # of its likeliest set; the program has those of all sampled sets


@dataclass(frozen=True)
class Mixture:
    """Pooled fits with their weights, the programs inside them, and the single best program."""

    family: Family
    fits: tuple[Fit, ...]
    weights: tuple[float, ...]
    members: tuple[Member, ...]
    best: Fit
    chains: Chains | None = None
    refits: tuple[Refit, ...] = ()
    variance_factor: float = 1.0  # for a model from format 1, which has no refits
    shift: tuple[float, float] = (0.0, 0.0)  # added to the treated rows' means, and its sd
    refit_share: float = REFIT_SHARE
    zeros: Zeros | None = None  # needs a link
    loss: Mixture | None = None  # of who responds, or of the time to censoring
    hopeless: frozenset[Branch] = frozenset()  # what refits need not search; never saved

    @property
    def own_share(self) -> float:
        """The weight of the fits on all rows, together."""
        return 1 - self.refit_share * bool(self.refits)

    @property
    def components(self) -> list[Refit]:
        """Every program of the ensemble with its weight, the fits on all rows first."""
        own = self.own_share
        pairs = zip(self.fits, self.weights, strict=True)
        refits = (replace(refit, weight=self.refit_share * refit.weight) for refit in self.refits)
        return [*(Refit(fit.program, fit.mean, own * weight) for fit, weight in pairs), *refits]

    def with_refits(self, others: Sequence[Mixture]) -> Mixture:
        refits = []
        for other in others:
            for place, (fit, weight) in enumerate(zip(other.fits, other.weights, strict=True)):
                best = next(member for member in other.members if member.fit == place)
                rules = tuple(fit.program.rules[rule] for rule in best.rules)
                refits.append(Refit(fit.program, fit.mean, weight / len(others), rules))
        return replace(self, refits=tuple(refits))

    @property
    def centre(self) -> float:
        return 0.0 if self.family.link else self.family.center

    def mean(self, inputs: Inputs, centred: bool = False) -> Tensor:
        """The expected outcome, less `centre` if asked. Inputs may cross subjects with actions."""
        family = replace(self.family, center=self.family.center - centred * self.centre)
        total = inputs.x.new_zeros(())
        for part in self.components:
            value = part.program.compute(part.program.unpack(part.mean.to(inputs.x)), inputs)
            total = total + part.weight * family.average(self._zeroed(value, inputs))
        return total + self.shift[0] * inputs.action[..., 0] if self.shift[0] else total

    def _zeroed(self, value: Tensor, inputs: Inputs) -> Tensor:
        return value if self.zeros is None else self.zeros.imposed(value, inputs)

    def predict(self, log: Log) -> Tensor:
        width = max(jacobians.width(part.program) for part in self.components)
        return torch.cat([self.mean(log[rows].inputs()) for rows in chunks(len(log), width)])

    def moments(self, log: Log, baseline: Log | None = None, *, bar: tqdm | None = None) -> Moments:
        """Each row's mean and variance of the expected outcome, less the baseline's.

        The variance is the posterior's on all rows, plus the refits' mean square deviation.
        """

        def of_chunk(rows: slice) -> Moments:
            sides = [part[rows].inputs() for part in (log, baseline) if part is not None]
            means, weights = self.each(sides)
            mean = means[0] + weights @ (means - means[0])
            variance = torch.zeros_like(mean)
            for gaps, shares in self.deviations(means, weights):
                variance += shares @ gaps**2
            for fit, weight in zip(self.fits, self.weights, strict=True):
                variance += weight * self._variance(fit, sides)
            variance *= self.variance_factor if baseline is not None else 1
            if self.chains:
                mean, variance = self._corrected(mean, variance, sides)
            for fit, weight in zip(self.fits, self.weights, strict=True):
                variance += weight * sum(sd**2 for sd, _ in self.further_errors(fit, sides))
            return mean, variance

        width = max(fit.program.size for fit in self.fits)
        mean, variance = log.weight.new_empty(2, len(log))
        for rows in chunks(len(log), width):
            mean[rows], variance[rows] = of_chunk(rows)
            if bar is not None:
                bar.update(rows.stop - rows.start)
        return mean, variance

    def each(self, sides: list[Inputs]) -> tuple[Tensor, Tensor]:
        """The mean, or contrast, under each component, shaped (components, rows); and weights."""
        parts = self.components
        means = torch.stack([self._in_units(self._values(part, sides)) for part in parts])
        means += self.shift[0] * _difference([side.action[:, 0] for side in sides])
        return means, means.new_tensor([part.weight for part in parts])

    def deviations(self, means: Tensor, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
        """From `each`: the fits about their mean, and any refits about the estimate; with shares.

        A fit on half of the rows strays from one on all about as far as that strays from the truth.
        """
        own, gaps = len(self.fits), means - means[0]
        first, rest = (part / part.sum() for part in (weights[:own], weights[own:]))
        found = [(gaps[:own] - first @ gaps[:own], first), (gaps[own:] - weights @ gaps, rest)]
        return found[: 1 + bool(self.refits)]

    def _acting(self, program: Program, sides: list[Inputs]) -> Program:
        """Without a link the baseline's parts cancel from a contrast, and need not be computed."""
        return program.effect if len(sides) == 2 and not self.family.link else program

    def _values(self, fit: Fit | Refit, sides: list[Inputs]) -> list[Tensor]:
        params = fit.program.unpack(fit.mean.to(sides[0].x))
        program = self._acting(fit.program, sides)
        return [self._zeroed(program.compute(params, inputs), inputs) for inputs in sides]

    def sensitivities(self, fit: Fit, sides: list[Inputs]) -> tuple[Tensor, Tensor]:
        """The derivatives of the mean, or contrast, in the parameters, and their covariance."""
        program = self._acting(fit.program, sides)
        spans, places = fit.program.spans, range(fit.program.size)
        index = [i for site in program.sites for i in places[spans[site.node, site.key]]]
        # A network's flat directions are flat only at the point where they were found.
        anchor = (fit.mean if fit.anchor is None else fit.anchor)[index].to(sides[0].x)
        derivatives = [jacobians.jacobian(program, anchor, inputs) for inputs in sides]
        slopes = self._slopes(fit, sides)
        difference = _difference([d.mul_(s) for d, s in zip(derivatives, slopes, strict=True)])
        return difference, fit.covariance[index][:, index].to(difference)

    def _variance(self, fit: Fit, sides: list[Inputs]) -> Tensor:
        derivatives, covariance = self.sensitivities(fit, sides)
        return (covariance @ derivatives).mul_(derivatives).sum(0).clamp(min=0)

    def further_errors(self, fit: Fit, sides: list[Inputs]) -> Iterator[tuple[Tensor, Tensor]]:
        """Those of the shift and of each table: every row's sd, and which rows share an error."""
        treated = [side.action[:, 0] for side in sides]
        yield self.shift[1] * _difference(treated), torch.zeros_like(treated[0])
        for addend, table in fit.program.tables.items():
            pairs = zip(self._slopes(fit, sides), treated, strict=True)
            slope = _difference([own * gate if addend.reads_action else own for own, gate in pairs])
            cells = table.cells(sides[0])
            yield slope * table.settings["variance"].to(slope)[cells].sqrt(), cells

    def _slopes(self, fit: Fit, sides: list[Inputs]) -> list[Tensor]:
        """The derivative of each side's mean in the program's value."""
        if self.family.link:
            return [self.family.average(v, self.family.slope) for v in self._values(fit, sides)]
        return [inputs.x.new_tensor(self.family.scale) for inputs in sides]

    def _in_units(self, values: list[Tensor]) -> Tensor:
        if len(values) == 2 and not self.family.link:
            return self.family.scale * _difference(values)
        return _difference([self.family.average(value) for value in values])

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
        laplace_mean = self._in_units(self._values(self.best, sides))
        beyond = (variance - self._variance(self.best, sides)).clamp(min=0)
        return mean + sampled.mean(0) - laplace_mean, beyond + sampled.var(0)


def _difference(sides: list[Tensor]) -> Tensor:
    return sides[0] if len(sides) == 1 else sides[0] - sides[1]
