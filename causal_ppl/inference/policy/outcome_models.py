"""CTPM's model of one outcome: a searched program, blended with two-tower networks."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.limits import MIN_ROWS
from causal_ppl.frames.log import Log, action_columns
from causal_ppl.inference.ensemble.family_choice import with_own_noise
from causal_ppl.inference.ensemble.learning import synthesise
from causal_ppl.inference.ensemble.mixture import Mixture, Refit
from causal_ppl.inference.ensemble.searches import FIRST_ROWS, Recipe, prepare
from causal_ppl.inference.estimation.completion import completed
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.tower_training import MEMBERS, train_towers, untrained_towers
from causal_ppl.inference.search.column_selection import NETWORK_COLUMNS
from causal_ppl.inference.search.expansion import opening
from causal_ppl.models.families import Amount, Family
from causal_ppl.models.hazard import Hazard
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.program import Program
from causal_ppl.models.zeros import Zeros

FOLDS = MEMBERS
# With fewer rows, programs have all the capacity that pays, if their networks read every column.
TOWER_ROWS, FEWEST_ROWS = 3_000, 500
EPOCHS, FURTHER_EPOCHS = 15, 10
LEAST_SHARE = 0.1  # networks with less weight are not worth their time in every later call
MOST_SHARE = 0.98  # the programs' posterior gives the intervals, so they always stay
JUDGED_ROWS, OTHER_ACTIONS = 30_000, 3


@dataclass(frozen=True)
class OutcomeLearner:
    """How to model the outcome in one column of a log."""

    column: int
    family: Family
    recipe: Recipe
    zeros: Zeros | None = None

    def as_cost(self, log: Log) -> OutcomeLearner:
        """With a link if it is never negative, and is zero without treatment or has no control.

        No prediction can then be negative, and so pay for other rows out of a budget.
        """
        if (missing := log.y[:, self.column].isnan()).any():
            log = log[~missing]
        y = log.y[:, self.column]
        if isinstance(self.family, Hazard) or y.min() < 0 or y[~log.treated].any() or not y.any():
            return self
        learner = replace(self, zeros=Zeros.of(log, y))
        y = y[learner._uncertain(log)]
        if len(y) < MIN_ROWS:
            return self
        return replace(learner, family=(type(self.family) if self.family.link else Amount).of(y))

    def _uncertain(self, log: Log) -> Tensor | slice:
        if self.zeros is None:
            return slice(None)
        return ~self.zeros.hold(action_columns(log.options, log.option, log.dose))

    def _likelihood(self, log: Log, family: Family) -> Likelihood:
        log = log[self._uncertain(log)]
        return Likelihood.of(log, log.y[:, self.column], family)

    def programs(
        self,
        log: Log,
        parents: tuple[int, ...],
        rng: np.random.Generator,
        like: Mixture | None = None,
        bar: tqdm | None = None,
    ) -> Mixture:
        family, rows = self.family, log[self._uncertain(log)]
        if isinstance(family, Amount) and like is not None:
            family = replace(family, dispersion=like.family.dispersion)  # type: ignore[attr-defined]
        elif isinstance(family, Amount):
            sample = self._likelihood(log, family).sample(FIRST_ROWS)
            fit = opening(prepare(sample, self.recipe, parents, rng)).fit
            family = with_own_noise(fit, sample, rng) or family
        y = rows.y[:, self.column].contiguous()
        found = synthesise(rows, y, family, self.recipe, rng, parents=parents, like=like, bar=bar)
        return replace(found, zeros=self.zeros)

    def cross_fitted(
        self, mixture: Mixture, log: Log, fold: Tensor, rng: np.random.Generator
    ) -> tuple[Mixture, list[Mixture]]:
        """The programs with networks beside them, and the same with weights that lack each fold."""
        likelihood, modelled = self._likelihood(log, mixture.family), self._uncertain(log)
        own = fold[modelled][~log.y[modelled, self.column].isnan()]
        parts = [
            replace(
                mixture, fits=tuple(_without(fit, likelihood, own == k) for fit in mixture.fits)
            )
            for k in range(FOLDS)
        ]
        rows = [(own != k).nonzero()[:, 0] for k in range(FOLDS)]
        least = FEWEST_ROWS if log.x.shape[1] > NETWORK_COLUMNS else TOWER_ROWS
        if len(likelihood) < least or not log.x.shape[1] or not all(map(len, rows)):
            return mixture, parts
        program, start = untrained_towers(likelihood, rng)
        members = train_towers(
            program, start, rows, likelihood, mixture.best.noise.shape, EPOCHS, rng
        )
        parts = [_beside(part, program, members[[k]], 1.0) for k, part in enumerate(parts)]
        share = self._share([(part, log[fold == k]) for k, part in enumerate(parts)], rng)
        parts = [_beside(part, program, members[[k]], share) for k, part in enumerate(parts)]
        return _beside(mixture, program, members, share), parts

    def continued(
        self, mixture: Mixture, log: Log, like: Mixture, unseen: Log, rng: np.random.Generator
    ) -> Mixture:
        """With the networks of `like`, judged on rows that it never saw, then trained on all."""
        if not like.refits:
            return mixture
        share, program = self._share([(like, unseen)], rng), like.refits[0].program
        members = torch.stack([refit.mean for refit in like.refits])
        if share >= LEAST_SHARE:
            likelihood = self._likelihood(log, mixture.family)
            rows = [torch.arange(len(likelihood), device=members.device)] * len(members)
            members = train_towers(
                program, members, rows, likelihood, like.best.noise.shape, FURTHER_EPOCHS, rng
            )
        return _beside(mixture, program, members, share)

    def _share(self, unseen: list[tuple[Mixture, Log]], rng: np.random.Generator) -> float:
        """The networks' weight, by least squares on how they differ about the action's effect.

        How they differ about the subject's level, under other rows' actions, is set aside.
        """
        tables = []
        for mixture, log in unseen:
            log = log[: JUDGED_ROWS // len(unseen)]
            ours, theirs = replace(mixture, refits=()), replace(mixture, refit_share=1.0)
            orders = [log.shuffle(rng) for _ in range(OTHER_ACTIONS)]
            logs = [log, *(log.given(log.option[order], log.dose[order]) for order in orders)]
            gaps = torch.stack([theirs.predict(part) - ours.predict(part) for part in logs])
            residual = completed(ours, log, log.y[:, self.column]) - ours.predict(log)
            tables.append(torch.stack([gaps[0], gaps[1:].mean(0), residual]) * log.weight.sqrt())
        table = torch.cat(tables, 1).cpu().numpy()
        return float(np.linalg.lstsq(table[:2].T, table[2])[0][0].clip(0, MOST_SHARE))


def _beside(mixture: Mixture, program: Program, members: Tensor, share: float) -> Mixture:
    refits = tuple(Refit(program, flat, 1 / len(members)) for flat in members)
    return replace(mixture, refits=refits * (share >= LEAST_SHARE), refit_share=share)


def _without(fit: Fit, likelihood: Likelihood, rows: Tensor) -> Fit:
    """To first order. A posterior mean's derivative in the likelihood is its covariance."""
    score = likelihood.score(jacobians.values(fit.program, fit.mean, likelihood), fit.noise)[0]
    gradient = jacobians.gradient(
        fit.program, fit.mean, likelihood, score * (rows.double() - 1 / FOLDS)
    )
    return replace(fit, mean=fit.mean - fit.covariance @ gradient * FOLDS / (FOLDS - 1))
