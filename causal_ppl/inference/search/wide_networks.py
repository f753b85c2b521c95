"""Adding wide networks to a program, where held-out rows call for them."""

from dataclasses import replace

import numpy as np

from causal_ppl.frames.features import TREATED
from causal_ppl.inference.fitting.gauss_newton import BRIEF_STEPS, Fit, fit_program
from causal_ppl.inference.fitting.gradient_descent import clearly_positive
from causal_ppl.inference.fitting.minibatches import BATCH, Residuals, Towers
from causal_ppl.inference.search import column_selection
from causal_ppl.inference.search.rule_search import rule_weights, with_rules
from causal_ppl.inference.search.scoring import Scorer
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Add
from causal_ppl.models.primitive import Linear, Positions
from causal_ppl.models.program import Program

LEAST_ROWS = 8_000  # below this, the narrow networks and rules have all the capacity that pays
COLUMNS = 100  # the most that they read
# Minibatches: enough for a trial, and for the full training in passes and at most.
TRIAL_STEPS, EPOCHS, MAX_STEPS = 300, 12, 4_000
UNFINISHED = 0.01  # of a trial's gain, which further training may yet add


def widened(fit: Fit, scorer: Scorer, everything: Likelihood) -> Fit | None:
    """The program with wide networks beside or in place of its other parts, if either pays."""
    setting, sample, rng = scorer.setting, scorer.rules.likelihood, scorer.rng(fit.program)
    own = column_selection.predictors(fit, len(setting.covariates), COLUMNS)
    acting = Positions((*own, *(column for column in setting.action if column != TREATED)))
    start = Towers.at_random((own, acting), setting.has_control, fit.mean, rng)
    linear = Program(Add(*(p for p in fit.program.base_model.addends if isinstance(p, Linear))))
    linear = linear.with_tables(fit.program.tables)
    bare = fit_program(linear, sample, rng, fit.start, BRIEF_STEPS, False)
    steps = int(np.clip(EPOCHS * len(everything) / BATCH, TRIAL_STEPS, MAX_STEPS))
    trials = []
    for base in (fit, bare):
        residuals = Residuals.of(base, everything)
        trials.append((base, residuals, residuals.train(start, max(TRIAL_STEPS, steps // 4), rng)))
    beside, instead = (r.checked(towers) for _, r, towers in trials)
    rival = trials[0][1].height
    now = rival[: len(beside)]
    # A short trial falls short of the full training, so it need only come near to go on.
    gained = (instead - trials[1][1].height[: len(now)]).mean()
    adds = clearly_positive(beside - now, 2.0)
    if not adds and clearly_positive(now - instead - UNFINISHED * gained, 2.0):
        return None
    base, residuals, towers = trials[0 if adds and clearly_positive(beside - instead, 2.0) else 1]
    towers = residuals.train(towers, steps, rng)
    program, values = with_rules(
        base, rule_weights(base), base_model=base.program.base_model.plus(towers.node)
    )
    trained = replace(scorer, reference=fit).train(program, values, BRIEF_STEPS)
    # Judged after that fit, which frees the slopes from what the networks now explain.
    held = Likelihood(everything.log[: len(now)], everything.y[: len(now)], everything.family)
    lead = float((Residuals.of(trained, held).height - now).mean())
    # The last layer and the rival have seen these rows, which is worth a nat for each parameter.
    if lead + (_used(fit) - _used(trained)) / len(sample) <= 0:
        return None
    return replace(trained, cost=trained.cost + residuals.optimism(towers, rival) * len(sample))


def _used(fit: Fit) -> float:
    """The effective number of parameters."""
    return fit.program.size - float(fit.precision @ fit.covariance.diagonal())
