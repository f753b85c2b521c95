"""Terms as text in the data's own units: the largest first, and slight slopes summed up."""

import math
from collections import defaultdict

import numpy as np
from scipy.special import ndtri

from causal_ppl.frames.features import Names
from causal_ppl.models.expressions import Part, Sum, bracketed, number
from causal_ppl.models.factors import ABOVE, LINE, Factor, Rule, rule_pieces
from causal_ppl.models.terms import Call, Term, Terms, simplified

MOST_SLOPES, SLIGHT = 8, 0.1  # a slope under this share of the largest part is left out
_NORMAL = ndtri((np.arange(50) + 0.5) / 50).tolist()


def printed(terms: Terms, names: Names, unit: float = math.inf) -> Sum:
    """The constant, then the parts that ignore the action, then those that read it.

    A constant of many times the `unit` gets more digits, to be as exact as the other parts.
    """
    groups: dict[Rule, list[Term]] = defaultdict(list, {(): []})
    for term in simplified(terms, names):
        groups[tuple(f for f in term.rule if f.column < 0 and f.is_test)].append(term)
    parts = (_group(own, tests, names, unit) for tests, own in groups.items())
    return Sum(tuple(part for own in parts for part in own))


def _group(terms: list[Term], tests: Rule, names: Names, unit: float) -> list[Part]:
    """Of terms that share their `tests` on the action."""
    terms = sorted(terms, key=lambda term: -_size(term, tests, names))
    level = [term for term in terms if term.rule == tests and not term.calls]
    terms = [term for term in terms if term not in level]
    slopes = [term for term in terms if _is_slope(term, tests, names)]
    adjusting = [term for term in slopes if term.rule[-1].column >= len(names.covariates)]
    slopes = [term for term in slopes if term not in adjusting]
    least = SLIGHT * max((_size(t, tests, names) for t in terms if t not in adjusting), default=0)
    small = [t for k, t in enumerate(slopes) if k >= MOST_SLOPES or _size(t, tests, names) < least]
    slight = dict.fromkeys(small if small[1:] else ())
    means = (t.weight * names[t.rule[-1].column].center for t in slight if t.rule[-1].is_test)
    constant = sum(term.weight for term in level) + sum(means)
    shown = [Term(constant, tests)] * bool(constant) + [
        term for term in terms if term not in slight and term not in adjusting
    ]
    omitted = []
    if slight:
        bound = _rounded_up(sum(_size(term, tests, names) for term in slight))
        omitted.append(f"({len(slight)} smaller slopes, with sd under {bound})")
    if adjusting:
        omitted.append(f"(propensity adjustment{_range_of(adjusting, names)})")
    shown += [Term(1.0, tests, (Call((text,)),)) for text in omitted]
    return [_part(term, names, unit) for term in shown]


def _is_slope(term: Term, tests: Rule, names: Names) -> bool:
    own = [factor for factor in term.rule if factor not in tests]
    if term.calls or len(own) != 1 or own[0].column < 0:
        return False
    return own[0].kind == (ABOVE if names[own[0].column].kind == "flag" else LINE)


def _size(term: Term, tests: Rule, names: Names) -> float:
    """Its standard deviation, were its columns independent, and Normal or flags."""

    def moments(factor: Factor) -> tuple[float, float]:
        feature = names[factor.column]
        if feature.kind == "flag":
            share = feature.center or 0.5
            return (share if factor.kind == ABOVE else 1 - share,) * 2
        if factor.kind == LINE:
            return -factor.knot, 1 + factor.knot**2
        values = np.array([*map(factor.at, _NORMAL)], float)
        return values.mean(), (values**2).mean()

    pairs = [moments(factor) for factor in term.rule if factor not in tests]
    mean, square = (math.prod(pair[power] for pair in pairs) for power in (0, 1))
    return abs(term.weight) * math.sqrt(max(square - mean**2 * (not term.calls), 0))


def _range_of(adjusting: list[Term], names: Names) -> str:
    if names.propensities is None:
        return ""
    columns = [term.rule[-1].column - len(names.covariates) for term in adjusting]
    values = names.propensities[:, columns] @ [term.weight for term in adjusting]
    return f", within ±{_rounded_up(np.abs(values).max())}"


def _rounded_up(bound: float) -> str:
    step = 10.0 ** (math.floor(math.log10(bound or 1)) - 1)
    return number(math.ceil(bound / step) * step)


def _part(term: Term, names: Names, unit: float) -> Part:
    if term.is_constant:
        is_large = abs(term.weight) >= 10 * unit
        return Part((f"{term.weight:.12g}" if is_large else number(term.weight),))
    tests, slopes = rule_pieces(term.rule, names)
    first = term.rule[0] if len(term.rule) == 1 and not term.calls else None
    if first and first.kind == ABOVE and names[first.column].kind == "flag":
        tests, slopes = "", [bracketed(first.text(names))]
    weight = term.weight / math.prod(names[f.column].scale for f in term.rule if not f.is_test)
    factors: list[tuple[str | Sum, ...]] = [(text,) for text in slopes]
    for call in term.calls:
        if call.name == "levels":  # its weight is its spread
            factors.append((f"({call.pieces[0]}, with sd {number(abs(weight))})",))
            weight = 1.0
        else:
            factors.append(
                tuple(p if isinstance(p, str) else printed(p, names) for p in call.pieces)
            )
    factors = [(number(weight),)] * (weight != 1 or not term.calls) + factors
    pieces = [piece for factor in factors for piece in (" * ", *factor)][1:]
    return Part((*[f"{tests}: "] * bool(tests), *pieces), bool(tests))
