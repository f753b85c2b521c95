"""Which rules to try next: screened extensions of parents, and variations of rules in use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.features import TREATED
from causal_ppl.inference.search.rule_screening import Screen
from causal_ppl.models.factors import (
    ABOVE,
    IF_TREATED,
    LINE,
    MIRROR,
    RISE,
    Factor,
    Rule,
    is_effect,
    make_rule,
)
from causal_ppl.models.rules import Rules

PROPOSALS = 48  # of parents, of extensions and of variations, in one round
ONE_SIDED = 0.02  # of a rule's variance in one arm, below which the other arm has not seen it


@dataclass(frozen=True)
class Proposer:
    screen: Screen
    gates: tuple[Rule, ...]  # no gate, then the arms' if there is a control
    max_depth: int

    def propose(
        self, active: list[Rule], score: Tensor, information: Tensor, rng: np.random.Generator
    ) -> list[Rule]:
        if not self.screen.knots:
            return []
        parents = self._parents(active, rng)
        known = {*active, *self.gates}
        in_model = [parent in known for parent in parents]
        found = self.screen.extensions(parents, in_model, score, information, PROPOSALS, rng)
        in_use = list(dict.fromkeys(factor for rule in active for factor in rule))
        proposals = []
        for parent, factor in found:
            factor = self._reused(factor, in_use)
            proposals += [(*parent, factor), (*parent, _mirrored(factor))]
        variations = list(dict.fromkeys(v for rule in active for v in self._variations(rule, rng)))
        proposals += _some(variations, PROPOSALS, rng)
        return self._identified([rule for rule in map(self._valid, proposals) if rule])

    def _identified(self, rules: list[Rule]) -> list[Rule]:
        """Take the gate off rules that do not vary in the other arm.

        The rows cannot tell such a rule from its twin in the baseline, so they show no effect.
        """
        gated = [rule for rule in rules if is_effect(rule) and not is_effect(_body(rule))]
        if not gated:
            return rules
        inputs = self.screen.inputs
        values, treated = Rules(rules=[*map(_body, gated)]).features(inputs), inputs.action[:, 0]
        arms = torch.stack([1 - treated, treated], 1)
        arms = arms / arms.sum(0)
        variances = (values.square() @ arms - (values @ arms).square()).tolist()
        ungated = {
            rule: _body(rule)
            for rule, by_arm in zip(gated, variances, strict=True)
            if by_arm[IF_TREATED not in rule] < ONE_SIDED * by_arm[IF_TREATED in rule]
        }
        return [ungated.get(rule, rule) for rule in rules]

    def _parents(self, active: list[Rule], rng: np.random.Generator) -> list[Rule]:
        """The gates, rules in use, those less a factor or regated, and some single columns."""
        bodies = [_body(rule) for rule in active]
        shorter = [(*rule[:i], *rule[i + 1 :]) for rule in active for i in range(len(rule))]
        regated = [make_rule((*gate, *body)) for body in bodies for gate in self.gates]
        singles = [
            make_rule(
                (
                    *gate,
                    Factor(c, ABOVE, float(cuts[0])) if len(cuts) == 1 else Factor(c, LINE, 0.0),
                )
            )
            for c, cuts in self.screen.knots.items()
            for gate in self.gates
        ]
        related = [
            t for t in dict.fromkeys(active + shorter + regated) if _depth(t) <= self.max_depth
        ]
        parents = [*self.gates, *_some(related, PROPOSALS, rng)]
        if self.max_depth > 1:
            parents += _some(singles, PROPOSALS - len(parents) // 2, rng)
        return list(dict.fromkeys(parents))

    def _reused(self, factor: Factor, in_use: list[Factor]) -> Factor:
        """A screened knot is coarse: prefer one in use that lies in the same gap."""
        if factor.kind == LINE:
            return factor
        cuts = self.screen.knots[factor.column]
        place = int(np.searchsorted(cuts, factor.knot))
        low = cuts[place - 1] if place else -np.inf
        high = cuts[place + 1] if place + 1 < len(cuts) else np.inf
        near = [
            f.knot
            for f in in_use
            if f.column == factor.column and f.kind != LINE and f.is_test == factor.is_test
        ]
        near = [knot for knot in near if low < knot < high]
        return (
            factor._replace(knot=min(near, key=lambda k: abs(k - factor.knot))) if near else factor
        )

    def _variations(self, rule: Rule, rng: np.random.Generator) -> list[Rule]:
        body = _body(rule)
        found = [make_rule((*gate, *body)) for gate in self.gates]
        for position, factor in enumerate(rule):
            if factor.column == TREATED:
                continue
            rest, cuts = (*rule[:position], *rule[position + 1 :]), self.screen.knots[factor.column]
            changed = [_mirrored(factor)]
            if len(cuts) > 1:
                place = np.searchsorted(cuts, factor.knot) + rng.integers(-2, 2)
                knot = float(
                    rng.choice(cuts) if factor.kind == LINE else cuts[place.clip(0, len(cuts) - 1)]
                )
                changed += [
                    Factor(factor.column, LINE, 0.0),
                    Factor(factor.column, RISE + int(rng.integers(2)), knot),
                ]
            found += [rest, *(make_rule((*rest, new)) for new in changed)]
        return [variation for variation in found if variation != rule]

    def _valid(self, factors: Sequence[Factor]) -> Rule | None:
        body = _body(make_rule(factors))
        if not body or _depth(body) > self.max_depth or len(body) > self.max_depth + 3:
            return None
        if is_effect(body) and len(self.gates) > 1:
            return make_rule((IF_TREATED, *body))
        return make_rule(factors)


def _body(rule: Rule) -> Rule:
    return tuple(factor for factor in rule if factor.column != TREATED)


def _depth(rule: Rule) -> int:
    """How many of a rule's factors are on covariates."""
    return sum(factor.column >= 0 for factor in rule)


def _mirrored(factor: Factor) -> Factor:
    return factor._replace(kind=MIRROR[factor.kind])


def _some(rules: list[Rule], count: int, rng: np.random.Generator) -> list[Rule]:
    return [rules[position] for position in rng.permutation(len(rules))[:count]]
