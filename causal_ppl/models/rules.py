"""Rules on named columns: sums of products of thresholds, hinges and category tests."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from causal_ppl.frames.features import DOSE, TREATED, Names
from causal_ppl.frames.log import Inputs
from causal_ppl.models.expressions import Part, Sum, bracketed, number
from causal_ppl.models.primitive import Linear, Readable, View
from causal_ppl.models.priors import Params, Prior

LINE, RISE, FALL, ABOVE, BELOW = range(5)
MIRROR = {LINE: LINE, RISE: FALL, FALL: RISE, ABOVE: BELOW, BELOW: ABOVE}
USUAL_SCALE = 0.5  # of a rule's weight, in standard units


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


def rule_text(rule: Rule, names: Names, weight: float | None = None) -> str:
    """`if age > 54 and smoker: 2.1 * max(dose - 3, 0)`; without a weight, the shape alone."""
    ordered = sorted(rule, key=lambda factor: (factor.column >= 0, abs(factor.column)))
    names_option = any(
        f.column < DOSE and f.kind == ABOVE and names[f.column].center == 0 for f in rule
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
    """The products of each rule's factors on one table, evaluating a shared factor once."""

    def __init__(self, rules: Sequence[Sequence[Factor]]) -> None:
        factors = sorted({factor for rule in rules for factor in rule}, key=lambda f: (f.kind, f))
        place = {factor: position for position, factor in enumerate(factors)}
        self.used = sorted({f.column if f.column >= 0 else -1 - f.column for f in factors})
        among_used = {column: position for position, column in enumerate(self.used)}
        self.columns = torch.tensor(
            [among_used[f.column if f.column >= 0 else -1 - f.column] for f in factors]
        )
        self.knots = torch.tensor([factor.knot for factor in factors], dtype=torch.float64)
        self.counts = [sum(factor.kind == kind for factor in factors) for kind in range(5)]
        depth = max(map(len, rules), default=0)
        padded = [[place[f] for f in rule] + [len(factors)] * (depth - len(rule)) for rule in rules]
        self.slots = torch.tensor(padded, dtype=torch.long).T.contiguous()
        self.size = len(rules)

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


class Rules(Readable, Linear):
    """A weighted sum of rules, each a product of factors. Their cost is set by the search."""

    cost = 0.0

    def __init__(self, *, rules: Sequence[Rule], scale: float = USUAL_SCALE) -> None:
        super().__init__(rules=tuple(rules), scale=scale)
        self.rules: tuple[Rule, ...] = self.settings["rules"]
        self.on_subject = _Products([[f for f in rule if f.column >= 0] for rule in rules])
        self.on_action = _Products([[f for f in rule if f.column < 0] for rule in rules])

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((len(self.rules),), self.settings["scale"])}

    def features(self, inputs: Inputs) -> Tensor:
        subject = self.on_subject(inputs.x)
        return subject * self.on_action(inputs.action) if self.reads_action else subject

    def compute(self, params: Params, inputs: Inputs, *operands: Tensor) -> Tensor:
        if inputs.x.shape[:-1] == inputs.action.shape[:-1] or not self.reads_action:
            return super().compute(params, inputs)
        # Subjects crossed with actions: one matrix product instead of a table per rule.
        acted = self.on_action(inputs.action).movedim(0, -1) * params["weight"]
        return torch.einsum("k...,...k->...", self.on_subject(inputs.x), acted)

    @property
    def reads_action(self) -> bool:
        return bool(self.on_action.used)

    def parts(self, view: View, scale: float) -> Sum:
        """With an arm assumed, the rules that apply to it."""
        parts, other_arm = [], {True: IF_CONTROL, False: IF_TREATED, None: None}[view.treated]
        for rule, weight in zip(self.rules, view.values[self]["weight"].tolist(), strict=True):
            if other_arm not in rule:
                shown = tuple(f for f in rule if view.treated is None or f.column != TREATED)
                text = rule_text(shown, view.names, scale * weight)
                parts.append(Part((text,), conditional=any(f.is_test for f in shown)))
        return Sum(0.0, tuple(parts))
