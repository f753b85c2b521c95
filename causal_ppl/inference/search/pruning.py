"""Shortening the best program to the parts that pay for themselves."""

import numpy as np

from causal_ppl.inference.fitting.gauss_newton import BRIEF_STEPS, WARM_STEPS, Fit, fit_program
from causal_ppl.inference.search.outliers import gain_from_outliers
from causal_ppl.inference.search.rule_search import RuleSearch, rule_weights, with_rules
from causal_ppl.models.operators import Add, Exp, IfThenElse, Multiply
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.program import Program
from causal_ppl.models.readable import Treated


def pruned(fit: Fit, search: RuleSearch, rng: np.random.Generator) -> Fit:
    """Straighten idle links, and drop each idle part of the effect so that "no effect" can win."""

    def better(fit: Fit, base_model: Program, steps: int) -> Fit:
        program, start = with_rules(fit, rule_weights(fit), base_model=base_model)
        trial = search.scored(fit_program(program, search.likelihood, rng, start, steps))
        return (
            trial
            if trial.score < fit.score + gain_from_outliers(fit, trial, search.likelihood)
            else fit
        )

    if any(isinstance(node, Exp) for node in fit.program.nodes):
        fit = better(fit, fit.program.base_model.rewritten(_straightened), BRIEF_STEPS)
    # Parts that mix baseline and effect go first, since they can hide behind a constant.
    for node in reversed(fit.program.base_model.addends):
        rest = [other for other in fit.program.base_model.addends if other is not node]
        if not node.reads_action or not rest:
            continue
        untreated = Program(node).rewritten(_as_if_untreated)
        if untreated.size and not untreated.root.reads_action:
            fit = better(fit, Program(Add(*rest, untreated.root)), WARM_STEPS)
        else:
            fit = better(fit, Program(Add(*rest)), BRIEF_STEPS)
    return fit


def _straightened(node: Primitive) -> Primitive:
    return node.operands[0] if isinstance(node, Exp) else node


def _as_if_untreated(node: Primitive) -> Primitive:
    if isinstance(node, Multiply | IfThenElse) and isinstance(node.operands[0], Treated):
        return Add(*node.operands[2:])
    return node
