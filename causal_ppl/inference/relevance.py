"""Which covariates the costly primitives read, judged from the opening fit."""

from collections import defaultdict

import numpy as np

from causal_ppl.inference import derivatives
from causal_ppl.inference.term_search import TermSearch, term_weights
from causal_ppl.inference.training import Fit
from causal_ppl.models.grammar import KERNEL_OPTIONS, Setting
from causal_ppl.models.primitive import Leaf, Positions
from causal_ppl.models.terms import Terms, is_effect

NETWORK_COLUMNS = 20
MODIFIERS = 6
LEAST_GAIN = 2.0  # nats


def predictors(fit: Fit, setting: Setting) -> Positions:
    """The covariates that matter most to a fit, by its slopes and its terms."""
    size = np.zeros(len(setting.covariates) + len(setting.propensity))
    for site in fit.program.sites:
        if isinstance(site.node, Leaf) and not site.node.reads_action:
            size[list(site.node.columns)] += fit.mean[site.span].abs().cpu().numpy()
    for term, weight in term_weights(fit).items():
        size[[factor.column for factor in term if factor.column >= 0]] += abs(weight)
    count = len(setting.covariates)
    # A few more columns are not worth the risk of dropping one that matters.
    kept = count if count <= 1.3 * NETWORK_COLUMNS else NETWORK_COLUMNS
    return Positions(np.argsort(-size[:count], kind="stable")[:kept].tolist())


def modifiers(fit: Fit, search: TermSearch) -> Positions:
    """The covariates that a fit's effect terms use most, then those that its residual suggests."""
    likelihood, weights = search.likelihood, term_weights(fit)
    terms = [term for term in weights if is_effect(term)]
    if not terms:
        return Positions()
    value = derivatives.values(fit.program, fit.mean, likelihood)
    score, information = likelihood.score(value, fit.noise)
    gains: dict[int, float] = defaultdict(float)
    for acted in likelihood.inputs.action.T[: 2 + KERNEL_OPTIONS]:
        if acted.std() > 0:
            screened = search.screen.best_gains(acted - acted.mean(), score, information)
            gains |= {column: max(gain, gains[column]) for column, gain in screened.items()}
    spreads = Terms(terms=terms).features(likelihood.inputs).var(1) * information.sum() / 4
    for term, spread in zip(terms, spreads.tolist(), strict=True):
        for column in {factor.column for factor in term}:
            gains[column] += weights[term] ** 2 * spread + LEAST_GAIN
    ranked = sorted((c for c in gains if c >= 0 and gains[c] > LEAST_GAIN), key=lambda c: -gains[c])
    return Positions(sorted(ranked[:MODIFIERS]))
