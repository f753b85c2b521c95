"""The prior over sets of rules, whose negative log is their structural cost.

Factors come from nested Pólya urns, so a column or a threshold that is already in use is cheaper
to use again. Baseline rules and effect rules each have a rate that grows with their number.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from causal_ppl.frames.features import TREATED
from causal_ppl.models.factors import IF_CONTROL, LINE, Factor, Rule, is_effect

CONCENTRATION = 5.0  # each urn's weight on what is not yet in use
BIT = math.log(2)


class RulePrior:
    """The cost of adding each rule of a pool to those counted so far."""

    def __init__(self, pool: Sequence[Rule], knots: Mapping[int, np.ndarray]) -> None:
        bodies = [[_urn_key(f) for f in rule if f.column != TREATED] for rule in pool]
        factors = list(dict.fromkeys(factor for body in bodies for factor in body))
        place = {factor: position for position, factor in enumerate(factors)}
        depth = max(map(len, bodies), default=0)
        padded = [
            [place[f] for f in body] + [len(factors)] * (depth - len(body)) for body in bodies
        ]
        self.slots = np.array(padded, dtype=int).reshape(len(pool), depth).T.copy()
        self.bodies = [[place[factor] for factor in body] for body in bodies]
        self.column = np.unique([factor.column for factor in factors], return_inverse=True)[1]
        self.column_base = CONCENTRATION / max(len(knots), 1)
        self.form = CONCENTRATION * np.array(
            [_form_chance(f, len(knots[f.column])) for f in factors]
        )
        self.effect = np.array([is_effect(rule) for rule in pool], dtype=int)
        self.fixed = np.array([_own_cost(rule) for rule in pool])
        self.uses, self.column_uses = np.zeros(len(factors)), np.zeros(len(factors))
        self.rules = np.zeros(2)
        self.total = self.distinct = 0
        self._logs = np.zeros(len(factors) + 1)

    def count(self, rule: int, change: int) -> None:
        self.rules[self.effect[rule]] += change
        for factor in self.bodies[rule]:
            # As in a Chinese restaurant franchise, only a new factor draws on its column's urn.
            if self.uses[factor] == (change < 0):
                self.column_uses[self.column[factor]] += change
                self.distinct += change
            self.uses[factor] += change
            self.total += change

    def costs(self) -> np.ndarray:
        column = (self.column_uses[self.column] + self.column_base) / (
            self.distinct + CONCENTRATION
        )
        np.log((self.uses + self.form * column) / (self.total + CONCENTRATION), out=self._logs[:-1])
        return self.fixed - np.log1p(self.rules)[self.effect] - self._logs[self.slots].sum(0)


def _own_cost(rule: Rule) -> float:
    """A bit for the rule, for each factor and for each side of a knot; their order is free.

    An effect rule has fewer rows to prove itself on, and gets one bit back.
    """
    body = [factor for factor in rule if factor.column != TREATED]
    bits = 1 + len(body) + sum(f.kind != LINE for f in body) + (IF_CONTROL in rule)
    return BIT * (bits - is_effect(rule)) - math.lgamma(len(body) + 1)


def _urn_key(factor: Factor) -> Factor:
    """The two sides of one knot count as the same factor."""
    return factor._replace(kind=(factor.kind + 1) // 2)


def _form_chance(factor: Factor, knots: int) -> float:
    """A line, a hinge and a step are equally likely. Neighbouring knots count as one."""
    if knots == 1:
        return 1.0
    return 1 / 3 / (1 if factor.kind == LINE else (knots + 1) // 2)


def cost_of(rules: Sequence[Rule], knots: Mapping[int, np.ndarray]) -> float:
    prior, cost = RulePrior(rules, knots), 0.0
    for rule in range(len(rules)):
        cost += prior.costs()[rule]
        prior.count(rule, 1)
    return float(cost)
