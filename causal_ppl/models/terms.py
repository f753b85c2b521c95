"""A program's formula as a sum of terms, and the algebra that shortens it exactly."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from scipy.special import expit

from causal_ppl.frames.features import TREATED, Names
from causal_ppl.models.factors import ABOVE, BELOW, FALL, RISE, Factor, Rule, make_rule

type Terms = tuple[Term, ...]

FUNCTIONS: dict[str, Callable[[float], float]] = {
    "exp": math.exp,
    "expm1": math.expm1,
    "sigmoid": expit,
}


class Call(NamedTuple):
    """A factor that no rule can express: text, with sums set into it."""

    pieces: tuple[str | Terms, ...]
    name: str = ""
    node: int = 0  # which primitive's it is, since two may read alike
    hides_action: bool = False  # it reads the action in a way that its pieces do not show
    note: str = ""

    @classmethod
    def of(cls, name: str, argument: Terms, node: int = 0, note: str = "") -> Call:
        return cls((f"{name}(", argument, ")"), name, node, note=note)

    @property
    def sums(self) -> list[Terms]:
        return [piece for piece in self.pieces if not isinstance(piece, str)]

    def mapped(self, change: Callable[[Terms], Terms]) -> Call:
        return self._replace(
            pieces=tuple(p if isinstance(p, str) else change(p) for p in self.pieces)
        )


class Term(NamedTuple):
    """A weight times factors on encoded columns, times calls."""

    weight: float
    rule: Rule = ()
    calls: tuple[Call, ...] = ()

    @property
    def is_constant(self) -> bool:
        return not (self.rule or self.calls)


def scaled(terms: Terms, scale: float) -> Terms:
    return tuple(term._replace(weight=scale * term.weight) for term in terms)


def times(left: Terms, right: Terms) -> Terms:
    """Multiplied out where that repeats nothing but tests, and else in brackets."""
    for one, other in ((left, right), (right, left)):
        if len(one) == 1 and not one[0].calls and all(f.is_test for f in one[0].rule):
            return tuple(_product(one[0], term) for term in other)
    sides = (s[0] if len(s) == 1 else Term(1.0, (), (Call(("(", s, ")")),)) for s in (left, right))
    return (_product(*sides),)


def _product(left: Term, right: Term) -> Term:
    rule = make_rule(left.rule + right.rule)
    return Term(left.weight * right.weight, rule, left.calls + right.calls)


def every_term(terms: Terms) -> Iterator[Term]:
    for term in terms:
        yield term
        for inner in (own for call in term.calls for own in call.sums):
            yield from every_term(inner)


def given(terms: Terms, action: Mapping[int, float], label: str) -> Terms:
    """At one action. Its columns that are left out are zero."""

    def fixed(call: Call) -> Call:
        call = call.mapped(lambda inner: given(inner, action, label))
        return call._replace(pieces=(*call.pieces, f"[{label}]")) if call.hides_action else call

    def at_action(term: Term) -> Term:
        values = (f.at(action.get(f.column, 0)) for f in term.rule if f.column < 0)
        rule = tuple(factor for factor in term.rule if factor.column >= 0)
        return Term(term.weight * math.prod(values), rule, tuple(map(fixed, term.calls)))

    return tuple(map(at_action, terms))


def simplified(terms: Terms, names: Names) -> Terms:
    """The same function on the fitted ranges, with like terms collected."""
    weights: dict[tuple, float] = defaultdict(float)
    for term in terms:
        weight, calls = _evaluated(term, names)
        for choice in product(*(_expanded(factor, names) for factor in term.rule)):
            rule = make_rule(factor for part in choice for factor in part.rule)
            weights[rule, calls] += weight * math.prod(part.weight for part in choice)
    for rule, calls in list(weights):
        for test in (factor for factor in rule if factor.kind == BELOW):
            rest = tuple(factor for factor in rule if factor != test)
            mirror = make_rule((*rest, test._replace(kind=ABOVE)))
            if (mirror, calls) in weights or (not rest and names[test.column].kind == "flag"):
                weight = weights.pop((rule, calls))
                weights[rest, calls] += weight
                weights[mirror, calls] -= weight
                break
    largest = max((abs(term.weight) for term in terms), default=0.0)
    kept = [Term(weight, *key) for key, weight in weights.items() if abs(weight) > 1e-12 * largest]
    return _with_exponentials_paired(kept, names)


def _evaluated(term: Term, names: Names) -> tuple[float, tuple[Call, ...]]:
    """Its weight and calls, with functions of a constant worked out."""
    weight, calls = term.weight, []
    for call in (own.mapped(lambda inner: simplified(inner, names)) for own in term.calls):
        if call.name in FUNCTIONS and all(inner.is_constant for inner in call.sums[0]):
            weight *= float(FUNCTIONS[call.name](sum(inner.weight for inner in call.sums[0])))
        else:
            calls.append(call)
    return weight, tuple(calls)


def _expanded(factor: Factor, names: Names) -> list[Term]:
    """A factor that takes only two values, as a test."""
    feature, whole = names[factor.column], [Term(1.0, (factor,))]
    if factor.column == TREATED and feature.source is None:  # with no control, all are treated
        return [Term(factor.at(1))]
    if feature.kind == "flag":
        test = factor._replace(knot=0.5 - feature.center)
        if factor.is_test:
            return [Term(1.0, (test,))]
        off, on = factor.at(-feature.center), factor.at(1 - feature.center)
        return [Term(off), Term(on - off, (test._replace(kind=ABOVE),))]
    if feature.kind == "whole" and factor.kind in (RISE, FALL):
        last = float(feature.span[factor.kind == RISE])
        end = (last - feature.center) / feature.scale
        if last.is_integer() and 0 < factor.at(end) * feature.scale < 1:
            test = factor._replace(kind=ABOVE if factor.kind == RISE else BELOW)
            return [Term(factor.at(end), (test,))]
    return whole


def _with_exponentials_paired(terms: list[Term], names: Names) -> Terms:
    """`expm1(u + v) - expm1(u)` is `exp(u) * expm1(v)`."""
    links = [term for term in terms if [call.name for call in term.calls] == ["expm1"]]
    for more, less in product(links, links):
        (call,), (other,) = more.calls, less.calls
        is_pair = (more.rule, call.node, more.weight) == (less.rule, other.node, -less.weight)
        if is_pair and terms.index(more) < terms.index(less):
            gap = call.sums[0] + scaled(other.sums[0], -1)
            note = f"exp(u) * expm1(v) stands for exp(u + v) - exp(u). {call.note}"
            calls = Call.of("exp", other.sums[0], note=note), Call.of("expm1", gap)
            rest = (term for term in terms if term not in (more, less))
            return simplified((more._replace(calls=calls), *rest), names)
    return tuple(terms)
