"""Which covariates the costly primitives read, judged from the opening fit."""

from collections import defaultdict

import numpy as np

from causal_ppl.frames.log import Inputs
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.search.astar import MARGIN
from causal_ppl.inference.search.rule_search import RuleSearch, rule_weights
from causal_ppl.models.grammar import KERNEL_OPTIONS
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Leaf, Positions
from causal_ppl.models.readable import Affine

# Gauss-Newton is cubic in the parameters, so narrow networks and shapes read few columns.
NETWORK_COLUMNS, MODIFIERS = 20, 6


def predictors(fit: Fit, count: int, most: int = NETWORK_COLUMNS) -> Positions:
    """Which of the `count` covariates matter most to a fit, by its slopes and its rules."""
    size = np.zeros(count)
    for site in fit.program.sites:
        if isinstance(site.node, Affine) and max(site.node.columns, default=count) < count:
            own = [column for column in site.node.columns if column >= 0]
            size[own] += fit.mean[site.span][: len(own)].abs().cpu().numpy()
    for rule, weight in rule_weights(fit).items():
        size[[factor.column for factor in rule if factor.column >= 0]] += abs(weight)
    # A few more columns are not worth the risk of dropping one that matters.
    kept = count if count <= 1.3 * most else most
    return Positions(np.argsort(-size, kind="stable")[:kept].tolist())


def modifiers(fit: Fit, search: RuleSearch) -> Positions:
    """The covariates that a fit's effect leans on most, then those that its residual suggests."""
    likelihood = search.likelihood
    gains = _reliance(fit, likelihood)
    if not gains:
        return Positions()
    value = jacobians.values(fit.program, fit.mean, likelihood)
    score, information = likelihood.score(value, fit.noise)
    hints: dict[int, float] = defaultdict(float)
    for acted in likelihood.inputs.action.T[: 2 + KERNEL_OPTIONS]:
        if acted.std() > 0:
            screened = search.screen.best_gains(acted - acted.mean(), score, information)
            hints |= {column: max(gain, hints[column]) for column, gain in screened.items()}
    contrast = float(information.sum()) / 4  # what two equal arms know of their difference
    for column, gain in gains.items():
        hints[column] += gain * contrast + MARGIN
    ranked = sorted((c for c in hints if c >= 0 and hints[c] > MARGIN), key=lambda c: -hints[c])
    return Positions(sorted(ranked[:MODIFIERS]))


def _reliance(fit: Fit, likelihood: Likelihood) -> dict[int, float]:
    """For each covariate in the effect, the mean square by which shuffling it moves the effect."""
    effect = fit.program.effect
    used = {factor.column for rule in effect.rules for factor in rule}
    used.update(c for node in effect.nodes if isinstance(node, Leaf) for c in node.columns)
    inputs = likelihood.inputs
    params = fit.program.unpack(fit.mean.to(inputs.x))
    before, reliance = effect.compute(params, inputs), {}
    for column in sorted(c for c in used if c >= 0):
        x = inputs.x.clone()
        x[:, column] = x[:, column].roll(len(x) // 2)
        after = effect.compute(params, Inputs(x, inputs.action))
        reliance[column] = float((after - before).square().mean())
    return reliance
