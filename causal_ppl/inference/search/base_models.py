"""Choosing and weighting base models: the parts of a program other than its rules."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from causal_ppl.frames.features import TREATED
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit, Start
from causal_ppl.inference.search import column_selection
from causal_ppl.inference.search.astar import Found, Scored, search
from causal_ppl.inference.search.scoring import MARGIN, Scorer, shape_of
from causal_ppl.models.grammar import Grammar
from causal_ppl.models.program import Program
from causal_ppl.runtime import note

MAX_EXPANSIONS = {"default": 12, "paper": 4}
FAR_AHEAD = 15.0  # nats
MAX_BEST_MODELS = 4
MIN_WEIGHT = 0.08
TEMPER = 2.2
# Over doses or several arms no one base model is likely to be right, so more of them get a say.
CURVED_TEMPER = 3.0


# A program, perhaps with holes, and the fit of it with networks in those holes.
Node = tuple[Program, Fit]


def opening(scorer: Scorer, rounds: int) -> Fit:
    """Affine plus rules: the reference model, whose rules the other programs are offered."""
    plain = Grammar(without=scorer.grammar.without if scorer.grammar.has("terms") else ("terms",))
    base_model = plain.start(scorer.setting)[0].base_model
    return replace(scorer, grammar=plain).train(base_model, rounds=rounds)


def expand_grammar(
    scorer: Scorer, max_expansions: int, margin: float, bar: tqdm | None = None
) -> Found[Node]:
    """A* from the grammar's start. Programs of one shape are trained once."""
    assert scorer.reference is not None
    trained = {shape_of(scorer.reference.program.base_model): scorer.reference}

    def visit(programs: list[Program], parent: Fit | None) -> Iterator[Scored[Node]]:
        for program in programs:
            if (shape := shape_of(program.base_model)) not in trained:
                fit = trained[shape] = scorer.complete(program.base_model, parent)
                yield Scored((fit.program, fit), fit.score, complete=True)
                if bar is not None:
                    bar.update()
            if program.holes:
                fit = trained[shape]
                yield Scored((program, fit), scorer.bound(program, fit), complete=False)

    def expand(node: Node) -> Iterator[Scored[Node]]:
        return visit(scorer.grammar.children(node[0], scorer.setting), node[1])

    return search(visit(scorer.grammar.start(scorer.setting), None), expand, max_expansions, margin)


def explore(scorer: Scorer, first: Fit, bar: tqdm | None) -> list[Fit]:
    """The complete programs that the search meets."""
    setting = replace(scorer.setting, screened=column_selection.predictors(first, scorer.setting))
    scorer = replace(scorer, setting=setting, reference=first)
    found = expand_grammar(scorer, MAX_EXPANSIONS[scorer.grammar.name], MARGIN, bar)
    if found.capped:
        note("The search stopped at its cap on expansions; a better program may exist.")
    fits = [scored.node[1] for scored in found.complete]
    if scorer.grammar.name == "paper":
        return fits
    return [first, *fits, *_focused(scorer, first, min(fit.score for fit in (first, *fits)))]


def _focused(scorer: Scorer, first: Fit, best_score: float) -> list[Fit]:
    """Effects in few modifiers. One that far outdoes the opening fit gets to choose them again."""
    few = column_selection.modifiers(first, scorer.rules)
    programs = scorer.grammar.focused(scorer.setting, few)
    fits = [scorer.refocus(program.base_model, first, best_score) for program in programs]
    scores = [fit.score for fit in fits]
    if min(scores, default=np.inf) < first.score - FAR_AHEAD:
        best = int(np.argmin(scores))
        if (again := column_selection.modifiers(fits[best], scorer.rules)) not in (few, ()):
            program = scorer.grammar.focused(scorer.setting, again)[best]
            fits.append(scorer.refocus(program.base_model, fits[best], min(best_score, *scores)))
    return fits


def best_models(fits: list[Fit], scorer: Scorer, few: bool) -> list[tuple[Fit, float]]:
    """The best fits with weights by score, tempered by the sampling error of each gap.

    `few` is for when time matters more than the width of intervals.
    """
    likelihood, two_arms = scorer.rules.likelihood, scorer.setting.action == (TREATED,)
    most, temper = (2, 0.6) if few else (MAX_BEST_MODELS, TEMPER if two_arms else CURVED_TEMPER)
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


def continued(scorer: Scorer, programs: list[tuple[Program, Start]]) -> list[Fit]:
    """Train programs further on the scorer's rows. Linear ones go first, to find rules cheaply."""
    fits: list[Fit] = []
    for program, start in sorted(programs, key=lambda pair: not pair[0].is_linear):
        own = replace(scorer, reference=fits[0] if fits else None)
        fits.append(own.charged(own.train(program, start, 8 if program.is_linear else 1, 15)))
    return fits
