"""What a first search shows about the family: saturation, unequal noise, and the clusters."""

from dataclasses import replace

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.ceilings import with_ceilings
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.searches import (
    FIRST_ROWS,
    SECOND_ROWS,
    Recipe,
    affine_and_rules,
    prepare,
)
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import BRIEF_STEPS, Fit, fit_program
from causal_ppl.inference.search.astar import MARGIN
from causal_ppl.inference.search.expansion import Tree, opening
from causal_ppl.inference.search.scoring import Scorer
from causal_ppl.models.families import Amount, Family, Saturating, Spread
from causal_ppl.models.hazard import Hazard
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Exp

# Noise is taken to vary if that gains this many nats a row, as when its scale varies by a seventh.
UNEQUAL_NOISE = 0.02
# An outcome is tried under a saturating link if its range is under this many standard deviations.
# A few hundred Normal draws already span more.
BOUNDED_RANGE = 5.5
BASELINE_ROUNDS = 3
WORTH_A_SEARCH = 0.005  # nats a row that a new baseline hazard must gain


def saturating(
    best: Fit,
    scorer: Scorer,
    y: Tensor,
    recipe: Recipe,
    parents: tuple[int, ...],
    rng: np.random.Generator,
) -> Saturating | None:
    """A saturating link, if the opening program under it beats the best program without."""
    sample = scorer.rules.likelihood
    plain = sample.family
    is_bounded = y.max() - y.min() < BOUNDED_RANGE * y.std()
    if not (plain.is_quadratic and is_bounded and recipe.grammar.has("saturation")):
        return None
    family = Saturating.of(y)
    linked = Likelihood.of(sample.log, plain.decode(sample.y), family)
    fit = Tree((), linked).best_fits([opening(prepare(linked, recipe, parents, rng))])[0]
    units = float(sample.log.weight.sum()) * np.log(family.unit / plain.scale)
    return family if fit.score + units + Exp.cost + MARGIN < best.score else None


def with_baseline(family: Hazard, log: Log, y: Tensor, rng: np.random.Generator) -> Hazard:
    """The baseline hazard under the opening program. One that ignored risk would fall with time."""
    sample = Likelihood.of(log, y, family).sample(SECOND_ROWS)
    family = family.around(torch.zeros_like(sample.y), sample.y, sample.log.weight)
    sample = replace(sample, family=family)
    return _baseline_under(opening(prepare(sample, Recipe(), (), rng)).fit, sample, rng)[0]


def _baseline_under(
    fit: Fit, likelihood: Likelihood, rng: np.random.Generator
) -> tuple[Hazard, Fit]:
    family, log = likelihood.family, likelihood.log
    assert isinstance(family, Hazard)
    for _ in range(BASELINE_ROUNDS):
        value = jacobians.values(fit.program, fit.mean, likelihood)
        if log.cluster is not None:
            value = value + likelihood.intercept_moments(value, fit.noise)[0][log.cluster]
        family = family.around(value, likelihood.y, log.weight)
        likelihood = replace(likelihood, family=family)
        fit = fit_program(fit.program, likelihood, rng, fit.start, BRIEF_STEPS)
    return family, fit


def with_own_noise(fit: Fit, likelihood: Likelihood, rng: np.random.Generator) -> Family | None:
    """The family with the noise that this fit leaves, if that is not what the search assumed."""
    family = likelihood.family
    if isinstance(family, Hazard):
        hazard, refit = _baseline_under(fit, likelihood, rng)
        gain = (fit.training_loss - refit.training_loss) / len(likelihood)
        return hazard if gain > WORTH_A_SEARCH else None
    if isinstance(family, Amount):
        judged = family.around(jacobians.values(fit.program, fit.mean, likelihood), likelihood.y)
        return None if abs(np.log(judged.dispersion / family.dispersion)) < 0.2 else judged
    if family.name in ("bernoulli", "count"):
        return None
    spread = _spread(fit, likelihood, rng)
    return None if spread is None else replace(family, spread=spread)


def _spread(fit: Fit, likelihood: Likelihood, rng: np.random.Generator) -> Spread | None:
    """How the size of the residuals varies between subjects, if it clearly does."""
    likelihood = likelihood.sample(FIRST_ROWS)
    score, information = likelihood.score(
        jacobians.values(fit.program, fit.mean, likelihood), fit.noise
    )
    size = (score / (information * likelihood.log.weight).sqrt()).abs()
    model = affine_and_rules(
        replace(likelihood.log, groupings=(), noise=None), size, Amount.of(size), rng
    )
    log_scale = Spread(model.program, model.mean).log_scale(likelihood.inputs)
    usual = float((2 * log_scale).exp().mean())
    # For Normal noise, the expected gain per row over equal noise.
    gain = np.log(usual) / 2 - float(log_scale.mean())
    clear = gain * len(size) > model.loss - model.training_loss + model.cost
    return Spread(model.program, model.mean, usual) if gain > UNEQUAL_NOISE and clear else None


def finished(mixture: Mixture, likelihood: Likelihood) -> Mixture:
    """Bound the exponentials and, under a link, average over the clusters' intercepts.

    Those need not be Normal, so their mean is set to reproduce the mean outcome.
    """
    mixture, log = with_ceilings(mixture, likelihood), likelihood.log
    family, fit = mixture.family, mixture.fits[0]
    if log.cluster is None or not family.link:
        return mixture
    if isinstance(family, Hazard):  # whose mean outcome is not in the rows
        intercepts = 0.0, fit.noise.cluster_variance**0.5
        return replace(mixture, family=replace(family, intercepts=intercepts))
    value = jacobians.values(fit.program, fit.mean, likelihood)
    sd = 0.0 if family.link == "log" else fit.noise.cluster_variance**0.5  # there, a mere factor

    def excess(shift: float) -> float:
        means = replace(family, intercepts=(shift, sd)).average(value)
        return abs(float(log.weight @ (means - family.decode(likelihood.y))))

    shift = float(
        optimize.minimize_scalar(excess, bounds=(-Exp.LARGEST_EXPONENT, Exp.LARGEST_EXPONENT)).x
    )
    ceiling = family.ceiling + shift * (family.link == "log")
    return replace(mixture, family=replace(family, intercepts=(shift, sd), ceiling=ceiling))
