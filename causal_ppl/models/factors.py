"""What a rule is made of: thresholds, hinges and lines on single columns."""

from collections.abc import Iterable
from typing import NamedTuple

from causal_ppl.frames.features import DOSE, TREATED, Names
from causal_ppl.models.expressions import bracketed, with_powers

LINE, RISE, FALL, ABOVE, BELOW = range(5)
MIRROR = {LINE: LINE, RISE: FALL, FALL: RISE, ABOVE: BELOW, BELOW: ABOVE}


class Factor(NamedTuple):
    """`x - knot`, a hinge on either side of the knot, or a test against it."""

    column: int
    kind: int
    knot: float

    @property
    def is_test(self) -> bool:
        return self.kind >= ABOVE

    def at(self, value: float) -> float:
        offset = value - self.knot
        return (offset, max(offset, 0), max(-offset, 0), offset > 0, offset <= 0)[self.kind]

    def text(self, names: Names) -> str:
        feature = names[self.column]
        if self.is_test:
            return feature.test_text(self.knot, self.kind == ABOVE)
        if self.kind == FALL:
            return f"max({feature.value_text(self.knot)} - {feature.symbol}, 0)"
        offset = feature.offset_text(self.knot)
        return f"max({offset}, 0)" if self.kind == RISE else bracketed(offset)


Rule = tuple[Factor, ...]
IF_TREATED = Factor(TREATED, ABOVE, 0.5)
IF_CONTROL = Factor(TREATED, BELOW, 0.5)


def make_rule(factors: Iterable[Factor]) -> Rule:
    """Factors in a fixed order, keeping only the tighter of two like tests on a column."""
    tests: dict[tuple[int, int], Factor] = {}
    others = []
    for factor in factors:
        if factor.is_test:
            rival = tests.get(factor[:2], factor)
            tests[factor[:2]] = max(factor, rival) if factor.kind == ABOVE else min(factor, rival)
        else:
            others.append(factor)
    return tuple(sorted([*tests.values(), *others]))


def is_effect(rule: Rule) -> bool:
    return bool(rule) and rule[0].column < 0


def rule_pieces(rule: Rule, names: Names) -> tuple[str, list[str]]:
    """Its tests, as `if age > 54 and smoker`, and its other factors."""
    ordered = sorted(rule, key=lambda factor: (factor.column >= 0, abs(factor.column)))
    names_option = any(
        f.column < DOSE and f.kind == ABOVE and names[f.column].center == 0 for f in rule
    )
    tests = [f.text(names) for f in ordered if f.is_test and not (f == IF_TREATED and names_option)]
    slopes = with_powers(factor.text(names) for factor in ordered if not factor.is_test)
    return f"if {' and '.join(tests)}" * bool(tests), slopes


def rule_text(rule: Rule, names: Names) -> str:
    """`if age > 54 and smoker: max(dose - 3, 0)`."""
    tests, slopes = rule_pieces(rule, names)
    return ": ".join(filter(None, [tests, " * ".join(slopes)]))
