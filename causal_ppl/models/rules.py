"""Rules on named columns: sums of products of thresholds, hinges and category tests."""

from collections.abc import Sequence

import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs
from causal_ppl.models.factors import Factor, Rule
from causal_ppl.models.primitive import Linear, View
from causal_ppl.models.priors import Params, Prior
from causal_ppl.models.terms import Term, Terms

USUAL_SCALE = 0.5  # of a rule's weight, in standard units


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


class Rules(Linear):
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
        acted = inputs.of_actions(lambda own: self.on_action(own).movedim(0, -1) * params["weight"])
        return torch.einsum("k...,...k->...", self.on_subject(inputs.x), acted)

    @property
    def reads_action(self) -> bool:
        return bool(self.on_action.used)

    def parts(self, view: View, scale: float) -> Terms:
        weights = view.values[self]["weight"].tolist()
        return tuple(Term(scale * w, rule) for rule, w in zip(self.rules, weights, strict=True))
