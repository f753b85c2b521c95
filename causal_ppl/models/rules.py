"""Rules on named columns: sums of products of thresholds, hinges and category tests."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from causal_ppl.frames.features import DOSE, TREATED, Names
from causal_ppl.frames.log import Inputs
from causal_ppl.models.primitive import Linear, Params, Prior, View, bracketed, number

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

    def text(self, names: Names) -> str:
        feature = names[self.column]
        if self.is_test:
            return feature.test_text(self.knot, self.kind == ABOVE)
        if self.kind == FALL:
            return f"max({feature.value_text(self.knot)} - {feature.name}, 0)"
        offset = feature.offset_text(self.knot)
        return f"max({offset}, 0)" if self.kind == RISE else bracketed(offset)


Term = tuple[Factor, ...]
IF_TREATED = Factor(TREATED, ABOVE, 0.5)
IF_CONTROL = Factor(TREATED, BELOW, 0.5)


def make_term(factors: Iterable[Factor]) -> Term:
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


def is_effect(term: Term) -> bool:
    return bool(term) and term[0].column < 0


def term_text(term: Term, names: Names, weight: float | None = None) -> str:
    """`if age > 54 and smoker: 2.1 * max(dose - 3, 0)`; without a weight, the shape alone."""
    ordered = sorted(term, key=lambda factor: (factor.column >= 0, abs(factor.column)))
    names_option = any(
        f.column < DOSE and f.kind == ABOVE and names[f.column].center == 0 for f in term
    )
    tests = [f.text(names) for f in ordered if f.is_test and not (f == IF_TREATED and names_option)]
    slopes = [factor for factor in ordered if not factor.is_test]
    value = [factor.text(names) for factor in slopes]
    if weight is not None:
        for factor in slopes:
            weight /= names[factor.column].scale
        value.insert(0, number(weight))
    body = " * ".join(value)
    return f"if {' and '.join(tests)}{': ' * bool(body)}{body}" if tests else body


class _Products:
    """The products of each term's factors on one table, evaluating a shared factor once."""

    def __init__(self, terms: Sequence[Sequence[Factor]]) -> None:
        factors = sorted({factor for term in terms for factor in term}, key=lambda f: (f.kind, f))
        place = {factor: position for position, factor in enumerate(factors)}
        self.used = sorted({f.column if f.column >= 0 else -1 - f.column for f in factors})
        among_used = {column: position for position, column in enumerate(self.used)}
        self.columns = torch.tensor(
            [among_used[f.column if f.column >= 0 else -1 - f.column] for f in factors]
        )
        self.knots = torch.tensor([factor.knot for factor in factors], dtype=torch.float64)
        self.counts = [sum(factor.kind == kind for factor in factors) for kind in range(5)]
        depth = max(map(len, terms), default=0)
        padded = [[place[f] for f in term] + [len(factors)] * (depth - len(term)) for term in terms]
        self.slots = torch.tensor(padded, dtype=torch.long).T.contiguous()
        self.size = len(terms)

    def __call__(self, table: Tensor) -> Tensor:
        shape = table.shape[:-1]
        if not self.used:
            return table.new_ones(()).expand(self.size, *shape)
        source = table.reshape(-1, table.shape[-1]).T[self.used].contiguous()
        offsets = (
            source.index_select(0, self.columns.to(table.device)) - self.knots.to(table)[:, None]
        )
        line, rise, fall, above, below = offsets.split(self.counts)
        parts = [
            line,
            rise.relu(),
            (-fall).relu(),
            above > 0,
            below <= 0,
            torch.ones_like(source[:1]),
        ]
        values = torch.cat([part.to(table.dtype) for part in parts])
        first, *rest = self.slots.to(table.device)
        product = values.index_select(0, first)
        for slot in rest:
            product *= values.index_select(0, slot)
        return product.reshape(self.size, *shape)


class Terms(Linear):
    """A weighted sum of terms, each a product of factors. Their cost is set by the search."""

    cost = 0.0

    def __init__(self, *, terms: Sequence[Term], scale: float = 0.5) -> None:
        super().__init__(terms=tuple(terms), scale=scale)
        self.terms: tuple[Term, ...] = self.settings["terms"]
        self.on_subject = _Products([[f for f in term if f.column >= 0] for term in terms])
        self.on_action = _Products([[f for f in term if f.column < 0] for term in terms])

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((len(self.terms),), self.settings["scale"])}

    def features(self, inputs: Inputs) -> Tensor:
        subject = self.on_subject(inputs.x)
        return subject * self.on_action(inputs.action) if self.reads_action else subject

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        if inputs.x.shape[:-1] == inputs.action.shape[:-1] or not self.reads_action:
            return super().compute(params, inputs)
        # Subjects crossed with actions: one matrix product instead of a table per term.
        acted = self.on_action(inputs.action).movedim(0, -1) * params["weight"]
        return torch.einsum("k...,...k->...", self.on_subject(inputs.x), acted)

    @property
    def reads_action(self) -> bool:
        return bool(self.on_action.used)

    def lines(self, view: View, scale: float) -> list[str]:
        """A line per term. With the treated arm assumed, each term's part in the effect."""
        lines = []
        for term, weight in zip(self.terms, view.values[self]["weight"].tolist(), strict=True):
            sign = -1 if view.treated and IF_CONTROL in term else 1
            shown = tuple(f for f in term if not (view.treated and f.column == TREATED))
            lines.append(term_text(shown, view.names, sign * scale * weight))
        return lines

    def describe(self, view: View, scale: float) -> str:
        return " + ".join(f"({line})" for line in self.lines(view, scale))
