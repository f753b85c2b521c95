"""Choosing and weighting skeletons: the parts of a program other than its terms."""

from dataclasses import replace

import numpy as np

from causal_ppl.frames.features import TREATED
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit, Start
from causal_ppl.inference.search import column_selection
from causal_ppl.inference.search.astar import search
from causal_ppl.inference.search.scoring import MARGIN, Pricer, shape_of
from causal_ppl.models.grammar import Grammar
from causal_ppl.models.program import Program

MAX_EXPANSIONS = {"default": 12, "paper": 4}
FAR_AHEAD = 15.0  # nats
MAX_LEADERS = 4
MIN_WEIGHT = 0.08
TEMPER = 2.2
# Over doses or several arms no one skeleton is likely to be right, so more of them get a say.
CURVED_TEMPER = 3.0


def opening(pricer: Pricer, rounds: int) -> Fit:
    """Affine plus terms: the first incumbent, whose terms the other programs are offered."""
    plain = Grammar(without=pricer.grammar.without if pricer.grammar.has("terms") else ("terms",))
    skeleton = plain.start(pricer.setting)[0].skeleton
    fit = pricer.fits[shape_of(skeleton)] = replace(pricer, grammar=plain).train(
        skeleton, rounds=rounds
    )
    return fit


def explore(pricer: Pricer, first: Fit) -> tuple[list[Fit], bool]:
    """The complete programs that A* meets, and whether it stopped at its cap."""
    setting = pricer.setting = replace(
        pricer.setting, screened=column_selection.predictors(first, pricer.setting)
    )
    start = [
        node for program in pricer.grammar.start(setting) for node in pricer.price(program, None)
    ]
    found = search(start, pricer.expand, MAX_EXPANSIONS[pricer.grammar.name], MARGIN)
    fits = [priced.node[1] for priced in found.complete]
    fits += _focused(pricer, first)
    return fits if pricer.grammar.name == "paper" else [first, *fits], found.capped


def _focused(pricer: Pricer, first: Fit) -> list[Fit]:
    """Effects in few modifiers. One that far outdoes the opening fit gets to choose them again."""
    few = column_selection.modifiers(first, pricer.terms)
    programs = pricer.grammar.focused(pricer.setting, few)
    fits = [pricer.refocus(program.skeleton, first) for program in programs]
    scores = [fit.score for fit in fits]
    if min(scores, default=np.inf) < first.score - FAR_AHEAD:
        best = int(np.argmin(scores))
        if (again := column_selection.modifiers(fits[best], pricer.terms)) not in (few, ()):
            program = pricer.grammar.focused(pricer.setting, again)[best]
            fits.append(pricer.refocus(program.skeleton, fits[best]))
    return fits


def leaders(fits: list[Fit], pricer: Pricer, few: bool) -> list[tuple[Fit, float]]:
    """The best fits with weights by score, tempered by the sampling error of each gap.

    `few` is for when time matters more than the width of intervals.
    """
    likelihood, two_arms = pricer.terms.likelihood, pricer.setting.action == (TREATED,)
    most, temper = (2, 0.6) if few else (MAX_LEADERS, TEMPER if two_arms else CURVED_TEMPER)
    fits = sorted(fits, key=lambda fit: fit.score)
    if len(fits) == 1:
        return [(fits[0], 1.0)]
    values = [jacobians.values(fit.program, fit.mean, likelihood) for fit in fits]
    differences = [
        likelihood.rows(value, fit.noise) - likelihood.rows(values[0], fit.noise)
        for fit, value in zip(fits, values, strict=True)
    ]
    errors = np.array([float(row.clamp(-2, 2).std()) * len(row) ** 0.5 for row in differences])
    gaps = np.array([fit.score - fits[0].score for fit in fits])
    weights = np.exp(-gaps / np.maximum(1, temper * errors))
    order = [i for i in np.argsort(-weights, kind="stable")[:most] if weights[i] >= MIN_WEIGHT]
    return [(fits[i], float(weights[i] / weights[order].sum())) for i in order]


def continued(pricer: Pricer, programs: list[tuple[Program, Start]]) -> list[Fit]:
    """Train programs further on the pricer's rows. Linear ones go first, to find terms cheaply."""
    return [
        pricer.judged(pricer.train(program, start, rounds=8 if program.is_linear else 1, steps=15))
        for program, start in sorted(programs, key=lambda pair: not pair[0].is_linear)
    ]
