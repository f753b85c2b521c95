"""Fitting hierarchical intercepts beside a program, by indexing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from causal_ppl.frames.log import Log
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import LAST_STEPS, Fit, fit_program
from causal_ppl.inference.fitting.ridge import Ridge, indicators, likeliest_variance
from causal_ppl.inference.search import level_screening
from causal_ppl.inference.search.level_screening import Between, Term
from causal_ppl.models.levels import Levels
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Multiply
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.readable import Treated

ROUNDS, MOST_ADDITIONS, TOLERANCE = 4, 4, 1e-5
VARIANCES = 2.0 ** np.arange(-14, 6.1, 0.25)  # tried for each term, in the program's units
FIRST_VARIANCE = 0.1
VAGUE = 0.01  # the prior precision of the weights that are not shrunk
LARGEST_STEP = 3.0  # of a linked value, beyond which its quadratic expansion says little


def with_needed_levels(
    fit: Fit, sample: Likelihood, everything: Likelihood, rng: np.random.Generator, first: bool
) -> Fit:
    """The fit with a table for each further term that its residuals on the sample call for."""
    log = sample.log
    for addition in range(MOST_ADDITIONS if log.groupings else 0):
        known = Term.all_in(fit.program, log)
        score = sample.score(jacobians.values(fit.program, fit.mean, sample), fit.noise)[0]
        new = level_screening.called_for(log, score, known, first)
        if first and not addition and level_screening.confounds_within(everything.log):
            new += level_screening.cluster_terms(log)
        if not new:
            break
        fit = with_levels(fit, [*known, *new], everything, rng)
    return fit


def with_levels(
    fit: Fit, terms: Sequence[Term], likelihood: Likelihood, rng: np.random.Generator
) -> Fit:
    """Alternate between these terms' intercepts and the program's weights."""
    log, bare = likelihood.log, fit.program.with_tables(())
    loose = replace(likelihood, log=replace(log, cluster=None))
    design = _Design(log, terms)
    variances, own_part = [FIRST_VARIANCE] * len(design.blocks), np.zeros(len(log))
    coefficients = np.zeros(sum(part.shape[1] for part in (design.dense, *design.blocks)))
    for _ in range(ROUNDS):
        value = jacobians.values(bare, fit.mean, loose)
        value += torch.from_numpy(own_part).to(value)
        score, information = (part.cpu().numpy() for part in loose.score(value, fit.noise))
        for _ in range(2):
            ridge = design.ridge(information, variances)
            solution = ridge.solve(ridge.sums(score + information * own_part), TOLERANCE)
            variances = _likeliest_variances(ridge, solution, variances)
        step = solution - coefficients
        step[: design.ends[0]] = 0
        if likelihood.family.link:
            step /= max(1, np.quantile(np.abs(ridge.times(step)), 0.99) / LARGEST_STEP)
        coefficients += step
        own_part = ridge.times(coefficients)
        program = bare.with_tables([*design.tables(ridge, coefficients, variances)])
        fit = fit_program(program, likelihood, rng, fit.start, LAST_STEPS)
    return fit


class _Design:
    """The columns that give each level its intercept.

    A level's prior mean is linear in its mean action (Mundlak's device). Shrinkage would otherwise
    leave part of its intercept to be taken for the action's effect. A cluster's table holds that
    prior mean alone, since the likelihood integrates out the rest.
    """

    def __init__(self, log: Log, terms: Sequence[Term]) -> None:
        self.log, self.terms = log, terms
        self.clusters = level_screening.cluster_terms(log) if log.cluster is not None else []
        every = list(dict.fromkeys([*terms, *self.clusters]))
        treated = log.treated.cpu().numpy()
        action = level_screening.action_summaries(log).cpu().numpy()
        self.codes = [term.codes(log) for term in every]
        self.blocks, self.means = [], []
        for term, codes in zip(every, self.codes, strict=True):
            size, is_pushed = math.prod(term.sizes(log)), term in terms and not term.gated
            self.blocks.append(indicators(codes, size, treated if term.gated else 1.0))
            self.means.append(_mean_actions(log, codes, size, action if is_pushed else action[:0]))
        # The program's own constant and mean effects move with the tables, or rounds would be slow.
        shared = np.column_stack([np.ones(len(log)), *action])
        own = (means[codes] for means, codes in zip(self.means, self.codes, strict=True))
        self.dense = np.column_stack([shared, *own])
        self.ends = np.cumsum([part.shape[1] for part in (shared, *self.means)])

    def ridge(self, information: np.ndarray, variances: list[float]) -> Ridge:
        sizes = [part.shape[1] for part in (self.dense, *self.blocks)]
        precision = np.repeat([VAGUE, *(1 / variance for variance in variances)], sizes)
        return Ridge(self.dense, self.blocks, information, precision)

    def tables(
        self, ridge: Ridge, coefficients: np.ndarray, variances: list[float]
    ) -> Iterator[Primitive]:
        slopes, *intercepts = ridge.split(coefficients)
        for i, term in enumerate(self.terms):
            is_own, codes = term not in self.clusters, self.codes[i]
            masses = ridge.weight @ self.blocks[i]
            expected = self.means[i] @ slopes[self.ends[i] : self.ends[i + 1]]
            variance = is_own / (masses + 1 / variances[i])
            used = variance @ masses
            variance[masses == 0] += is_own * expected[codes].var()  # its actions are unknown
            mean = expected + is_own * intercepts[i]
            table = table_of(term, self.log, codes, mean, variance, used)
            yield Multiply(Treated(), table) if term.gated else table


def _mean_actions(log: Log, codes: np.ndarray, size: int, action: np.ndarray) -> np.ndarray:
    """Each level's centred mean of the parts of the action that differ by level, and of what the
    covariates predict of it. Shaped (levels, parts)."""
    parts = [part for part in action if Between.of(codes, part).p_value < 0.05]
    if parts and log.propensity is not None:
        parts.append(log.propensity[:, -1].double().cpu().numpy())
    counts = np.bincount(codes, minlength=size).clip(1)
    means = np.array([np.bincount(codes, p - p.mean(), size) / counts for p in parts])
    return means.reshape(-1, size).T * (np.arange(size) > 0)[:, None]


def _likeliest_variances(ridge: Ridge, solution: np.ndarray, variances: list[float]) -> list[float]:
    """By the marginal likelihood of each term's levels, given the other terms."""
    found = []
    for block, own, old in zip(ridge.levels, ridge.split(solution)[1:], variances, strict=True):
        masses = ridge.weight @ block
        scores, seen = own * (masses + 1 / old), masses > 0
        found.append(float(likeliest_variance(VARIANCES, scores[seen], masses[seen])))
    return found


def table_of(
    term: Term, log: Log, codes: np.ndarray, mean: np.ndarray, variance: np.ndarray, used: float
) -> Levels:
    return Levels(
        name=term.name(log),
        places=tuple(place - len(log.groupings) for place in term.groupings),
        sizes=term.sizes(log),
        mean=torch.from_numpy(mean).float(),
        variance=torch.from_numpy(variance).float(),
        spread=float(mean[codes].std()),
        leverage=float(used) / len(log),
    )
