"""Fitting hierarchical intercepts beside a program, by indexing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from causal_ppl.frames.log import Log
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit, fit_program
from causal_ppl.inference.fitting.ridge import Ridge, indicators
from causal_ppl.inference.search import level_screening
from causal_ppl.inference.search.level_screening import Between, Term
from causal_ppl.models.levels import Levels
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Multiply
from causal_ppl.models.readable import Treated

ROUNDS, MOST_ADDITIONS, TOLERANCE = 4, 4, 1e-5
VARIANCES = 2.0 ** np.arange(-14, 6.1, 0.25)  # tried for each term, in the program's units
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
    """Alternate between these terms' intercepts and the program's weights.

    A level's prior mean is linear in its mean action (Mundlak's device). Shrinkage would otherwise
    leave part of its intercept to be taken for the action's effect. A cluster's table holds that
    prior mean alone, since the likelihood integrates out the rest.
    """
    log, bare = likelihood.log, fit.program.with_tables(())
    loose = replace(likelihood, log=replace(log, cluster=None))
    clusters = level_screening.cluster_terms(log) if log.cluster is not None else []
    every = list(dict.fromkeys([*terms, *clusters]))
    codes = [term.codes(log) for term in every]
    treated, action = log.treated.cpu().numpy(), level_screening.action_summaries(log).cpu().numpy()
    blocks = [
        indicators(own, math.prod(term.sizes(log)), treated if term.gated else 1.0)
        for term, own in zip(every, codes, strict=True)
    ]
    means = [
        _mean_actions(log, own, block.shape[1], action[: len(action) * is_pushed])
        for term, own, block in zip(every, codes, blocks, strict=True)
        for is_pushed in [term in terms and not term.gated]
    ]
    # The program's own constant and mean effects move with the tables, or rounds would be slow.
    shared = np.column_stack([np.ones(len(log)), *action])
    dense = np.column_stack([shared, *(m[own] for m, own in zip(means, codes, strict=True))])
    ends = shared.shape[1] + np.cumsum([0, *(table.shape[1] for table in means)])
    variances = [0.1] * len(every)
    coefficients = np.zeros(dense.shape[1] + sum(block.shape[1] for block in blocks))
    own_part = np.zeros(len(log))
    for _ in range(ROUNDS):
        value = jacobians.values(bare, fit.mean, loose)
        value += torch.from_numpy(own_part).to(value)
        score, information = (part.cpu().numpy() for part in loose.score(value, fit.noise))
        masses = [information @ block for block in blocks]
        for _ in range(2):
            parts = [np.full(b.shape[1], 1 / v) for b, v in zip(blocks, variances, strict=True)]
            precision = np.concatenate([np.full(dense.shape[1], VAGUE), *parts])
            ridge = Ridge(dense, blocks, information, precision)
            solution = ridge.solve(ridge.sums(score + information * own_part), TOLERANCE)
            intercepts = ridge.split(solution)[1:]
            variances = [*map(_likeliest_variance, intercepts, masses, variances)]
        step = solution - coefficients
        step[: shared.shape[1]] = 0
        if likelihood.family.link:
            step /= max(1, np.quantile(np.abs(ridge.times(step)), 0.99) / LARGEST_STEP)
        coefficients += step
        own_part = ridge.times(coefficients)
        slopes, *intercepts = ridge.split(coefficients)
        tables = []
        for i, term in enumerate(terms):
            is_own = term not in clusters
            expected = means[i] @ slopes[ends[i] : ends[i + 1]]
            variance = is_own / (masses[i] + 1 / variances[i])
            used = variance @ masses[i]
            variance[masses[i] == 0] += is_own * expected[codes[i]].var()  # its actions are unknown
            mean = expected + is_own * intercepts[i]
            table = table_of(term, log, codes[i], mean, variance, used)
            tables.append(Multiply(Treated(), table) if term.gated else table)
        fit = fit_program(bare.with_tables(tables), likelihood, rng, fit.start, steps=2)
    return fit


def _mean_actions(log: Log, codes: np.ndarray, size: int, action: np.ndarray) -> np.ndarray:
    """Each level's centred mean of the parts of the action that differ by level, and of what the
    covariates predict of it. Shaped (levels, parts)."""
    parts = [part for part in action if Between.of(codes, part).p_value < 0.05]
    if parts and log.propensity is not None:
        parts.append(log.propensity[:, -1].double().cpu().numpy())
    counts = np.bincount(codes, minlength=size).clip(1)
    means = np.array([np.bincount(codes, p - p.mean(), size) / counts for p in parts])
    return means.reshape(-1, size).T * (np.arange(size) > 0)[:, None]


def _likeliest_variance(intercepts: np.ndarray, masses: np.ndarray, variance: float) -> float:
    """By the marginal likelihood of one term's levels, given the other terms."""
    seen = masses > 0
    squares, masses = (intercepts * (masses + 1 / variance))[seen] ** 2, masses[seen]
    growth = np.outer(VARIANCES, masses)
    gains = VARIANCES * (squares / (1 + growth)).sum(1) - np.log1p(growth).sum(1)
    return float(VARIANCES[gains.argmax()])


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
